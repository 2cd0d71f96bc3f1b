"""The tokenizers that tokie can stand in for: those of BERT's kind, and of T5's and XLM-R's."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.tokenizer.engines.route import Encoded, Engine, NoRouteError, Route, temporary_file
from megatok.tokenizer.formats import tokenizer_json, unigram_scores, wordpiece
from megatok.tokenizer.formats.tokenizer_json import Definition, stages

# From 64 KiB on, tokie cuts a BERT text among threads, and within a word if no space is near.
_PART_CHARACTERS = 16_000
_SPACE = "\u2581"
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}
# SentencePiece's default normalisation, nmt_nfkc, as T5 and XLM-R carry it.
_SWEPT_CHARSMAP = "ce10d747170c5e102c99b841d1cdea976d54405ebc44791f9c3636741a894d8f"


def for_definition(definition: Definition) -> Route:
    if any(token["normalized"] for token in definition["added_tokens"]):
        raise NoRouteError("it has added tokens that are matched only after normalising")
    match definition["model"].get("type"):
        case "WordPiece":
            return _for_wordpiece(definition)
        case "Unigram":
            return _for_unigram(definition)
    raise NoRouteError("no engine is known to agree on this model")


def bert_variant(*, lower_case: bool, original: bool) -> str:
    """The name of the variant's code points in suspects.json."""
    return f"{'original' if original else 'standard'}-bert-{'un' * lower_case}cased"


def bert_engine(model: Definition, *, lower_case: bool) -> Engine:
    steps = wordpiece.standard_stages(lower_case=lower_case)
    encode = _load(tokenizer_json.encode(tokenizer_json.define(model, specials={}, **steps)))

    def in_parts(text: str) -> NDArray[np.uint32]:
        if len(text) <= _PART_CHARACTERS:
            return encode(text)
        return np.concatenate(list(map(encode, _parts(text))))

    return lambda texts: _joined(list(map(in_parts, texts)))


def _parts(text: str) -> Iterator[str]:
    """Cut at whitespace, across which BERT never looks."""
    start = 0
    while len(text) - start > _PART_CHARACTERS:
        end = _after_last_gap(text, start, start + _PART_CHARACTERS) or len(text)
        yield text[start:end]
        start = end
    yield text[start:]


def _after_last_gap(text: str, start: int, stop: int) -> int:
    return max(text.rfind(" ", start, stop), text.rfind("\n", start, stop)) + 1


def _cannot_be_cut(text: str) -> bool:
    """A part without whitespace would cover one of these windows."""
    step = _PART_CHARACTERS // 2
    return len(text) > _PART_CHARACTERS and not all(
        _after_last_gap(text, stop - step, stop) for stop in range(step, len(text) + 1, step)
    )


def _for_wordpiece(definition: Definition) -> Route:
    model = definition["model"]
    if (model["continuing_subword_prefix"], model["unk_token"]) != ("##", "[UNK]"):
        raise NoRouteError("this WordPiece model spells its tokens in another way than BERT")
    for original, stages_of in enumerate((wordpiece.standard_stages, wordpiece.original_stages)):
        for lower_case in (False, True):
            if stages_of(lower_case=lower_case).items() <= definition.items():
                return Route(
                    name="tokie",
                    load=partial(bert_engine, model, lower_case=lower_case),
                    suspects=[
                        "unsettled",
                        bert_variant(lower_case=lower_case, original=bool(original)),
                    ],
                    is_suspect=_cannot_be_cut,
                )
    raise NoRouteError("no engine is known to agree on this normalizer and pre-tokenizer")


def _for_unigram(definition: Definition) -> Route:
    model, normalizers = definition["model"], list(stages(definition["normalizer"]))
    charsmap = normalizers[0].get("precompiled_charsmap", "") if len(normalizers) == 1 else ""
    if (
        hashlib.sha256(charsmap.encode()).hexdigest() != _SWEPT_CHARSMAP
        or list(stages(definition["pre_tokenizer"])) != [{"type": "WhitespaceSplit"}, _METASPACE]
        or model.get("byte_fallback")
    ):
        raise NoRouteError("no engine is known to agree on this normalizer and pre-tokenizer")
    vocab, survives = model["vocab"], cache(unigram_scores.survives_json)
    spaces = [token_id for token_id, (token, _) in enumerate(vocab) if token == _SPACE]
    controls = {token["id"] for token in definition["added_tokens"]} - {model["unk_id"]}
    inexact = (token_id for token_id, (_, score) in enumerate(vocab) if not survives(score))
    content = tokenizer_json.encode(definition | {"added_tokens": [], "post_processor": None})

    def load() -> Engine:
        encode = _load(content)

        def marked(text: str) -> NDArray[np.uint32]:
            """For a text that normalises to nothing, tokie gives a lone space."""
            ids = encode(text)
            if len(ids) == 1 and ids[0] in spaces:
                ids[0] = len(vocab)
            return ids

        return lambda texts: _joined(list(map(marked, texts)))

    return Route(
        name="tokie",
        load=load,
        suspects=["unsettled"],
        spellings=frozenset(token["content"] for token in definition["added_tokens"]),
        distrusted_ids=[len(vocab), *controls, *inexact],
    )


def _load(definition: bytes) -> Callable[[str], NDArray[np.uint32]]:
    import tokie

    with temporary_file(definition) as path:
        tokenizer: Any = tokie.Tokenizer.from_json(path)  # its stubs lack the method below
    # Only this call gives an array. With several texts, it would start a thread for every core.
    return lambda text: tokenizer.encode_batch_flat([text], False)[0]


def _joined(rows: list[NDArray[np.uint32]]) -> Encoded:
    return Encoded(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))
