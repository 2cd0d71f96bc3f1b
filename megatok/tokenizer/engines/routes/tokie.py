"""The tokenizers that tokie can run: those of BERT's kind, and of T5's and XLM-R's."""

import hashlib
from functools import cache
from itertools import chain

import numpy as np

from megatok.tokenizer.engines.libraries import DOUBT, TOKIE, Unigram, WordPiece
from megatok.tokenizer.engines.route import (
    DISTRUSTED,
    MOST_UNBROKEN_FOR_TOKENIZERS,
    NoRouteError,
    Route,
    with_fillers,
)
from megatok.tokenizer.formats import tokenizer_json, unigram_scores, wordpiece
from megatok.tokenizer.formats.tokenizer_json import SPACE_MARK, Definition, stages

_CUTS = r"[ \n](?<=\S[ \n])"  # neither kind ever looks across whitespace
# From 64 KiB on, tokie cuts a BERT text among threads, and within a word if no space is near.
_LONGEST_FOR_BERT = 16_000
_METASPACE = {
    "type": "Metaspace",
    "replacement": SPACE_MARK,
    "prepend_scheme": "always",
    "split": True,
}
# SentencePiece's default normalisation, nmt_nfkc, as T5 and XLM-R carry it.
_SWEPT_CHARSMAP = "ce10d747170c5e102c99b841d1cdea976d54405ebc44791f9c3636741a894d8f"
_UNKNOWN_PENALTY = 10  # below the lowest score: what tokenizers gives an unknown character
_LIKELY_CHARACTERS = (range(0x21, 0xD800), range(0x1F000, 0x1FB00))


def for_definition(definition: Definition) -> Route:
    if any(token["normalized"] for token in definition.get("added_tokens", ())):
        raise NoRouteError("it has added tokens that are matched only after normalising")
    match definition["model"].get("type"):
        case "WordPiece":
            return _for_wordpiece(definition)
        case "Unigram":
            return _for_unigram(definition)
    raise NoRouteError("no engine is known to agree on this model")


def bert_variant(*, lower_case: bool, original: bool) -> str:
    """The name of the variant's code points in suspects.json."""
    return f"{'original' if original else 'standard'}-bert-{'uncased' if lower_case else 'cased'}"


def _for_wordpiece(definition: Definition) -> Route:
    model = definition["model"]
    is_bert = (model["continuing_subword_prefix"], model["unk_token"]) == ("##", "[UNK]")
    if not is_bert or "[UNK]" not in model["vocab"]:
        raise NoRouteError("this WordPiece model spells its tokens in another way than BERT")
    for original, stages_of in (
        (False, wordpiece.standard_stages),
        (True, wordpiece.original_stages),
    ):
        for lower_case in (False, True):
            if stages_of(lower_case=lower_case).items() <= definition.items():
                return _bert_route(model, lower_case=lower_case, original=original)
    raise NoRouteError("no engine is known to agree on this normalizer and pre-tokenizer")


def _bert_route(model: Definition, *, lower_case: bool, original: bool) -> Route:
    own = {token: each for token, each in model["vocab"].items() if token}
    # tokie drops the end of a word if that is the beginning of a token, but holds no whole one.
    beginnings = {token[:3] for token in [*own, "##a"] if token.startswith("##")}
    vocab, model_ids = with_fillers(own, beginnings - own.keys() - {"##"})
    # It numbers tokens by their position, whatever their ids.
    in_order = sorted(vocab, key=vocab.__getitem__)
    dense = model | {"vocab": {token: place for place, token in enumerate(in_order)}}
    steps = wordpiece.standard_stages(lower_case=lower_case)
    content = tokenizer_json.encode(tokenizer_json.define(dense, specials={}, **steps))
    return Route(
        name=TOKIE,
        load=WordPiece(content),
        model_ids=[model_ids[vocab[token]] for token in in_order],
        cuts=_CUTS,
        most_unbroken=MOST_UNBROKEN_FOR_TOKENIZERS,
        longest=_LONGEST_FOR_BERT,
        suspect_sets=["unsettled", bert_variant(lower_case=lower_case, original=original)],
    )


def _for_unigram(definition: Definition) -> Route:
    model, normalizers = definition["model"], list(stages(definition.get("normalizer")))
    splits = list(stages(definition.get("pre_tokenizer")))
    charsmap = normalizers[0].get("precompiled_charsmap", "") if len(normalizers) == 1 else ""
    if (
        hashlib.sha256(charsmap.encode()).hexdigest() != _SWEPT_CHARSMAP
        or splits != [{"type": "WhitespaceSplit"}, _METASPACE]
        or model.get("byte_fallback")
        or model.get("unk_id") is None
    ):
        raise NoRouteError("no engine is known to agree on this normalizer and pre-tokenizer")
    vocab, model_ids = _unigram_vocabulary(model)
    is_unknown = np.array(model_ids) == model["unk_id"]
    added = {token["id"]: token["content"] for token in definition.get("added_tokens", ())}
    survives = cache(unigram_scores.survives_json)
    for place, (token, score) in enumerate(vocab):
        is_control = model_ids[place] in added and (len(token) > 1 or not is_unknown[place])
        if is_control or not survives(score):
            model_ids[place], is_unknown[place] = DISTRUSTED, False
    plain: Definition = {"added_tokens": [], "post_processor": None}
    plain |= {"truncation": None, "padding": None}
    content = tokenizer_json.encode(
        definition | plain | {"model": model | {"vocab": vocab, "unk_id": DOUBT}}
    )
    space = [token for token, _ in vocab].index(SPACE_MARK)
    return Route(
        name=TOKIE,
        load=Unigram(content, is_unknown.tobytes(), space),
        model_ids=model_ids,
        cuts=_CUTS,
        most_unbroken=MOST_UNBROKEN_FOR_TOKENIZERS,
        suspect_sets=["unsettled"],
        suspect_spellings=list(added.values()),
    )


def _unigram_vocabulary(model: Definition) -> tuple[list[tuple[str, float]], list[int]]:
    """Tokens with which tokie finds the reference's best path, and the model's id of each.

    tokie gives an unknown character another score than the reference, which breaks ties another
    way. So each likely one gets a token with the right score, and tokie's own is distrusted.
    """
    # Of a repeated token the last counts, and none can reach across the start of a word.
    ids = {token: each for each, (token, _) in enumerate(model["vocab"]) if token}
    ids = {token: each for token, each in ids.items() if SPACE_MARK not in token[1:]}
    if SPACE_MARK not in ids or any(len(token) == 6 and token[:3] == "<0x" for token in ids):
        raise NoRouteError("it lacks a token for the space, or has one that looks like a byte")
    unknown = sorted({*map(chr, chain(*_LIKELY_CHARACTERS)), *"".join(ids)} - ids.keys())
    unknown_score = min(score for _, score in model["vocab"]) - _UNKNOWN_PENALTY
    vocab = [
        (" doubt", 0.0),  # no word holds a space
        *((token, model["vocab"][each][1]) for token, each in ids.items()),
        *((character, unknown_score) for character in unknown),
    ]
    return vocab, [DISTRUSTED, *ids.values(), *[model["unk_id"]] * len(unknown)]
