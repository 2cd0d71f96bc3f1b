"""The tokenizers that gigatoken can stand in for, and how each is put to it.

Only its encoder is used. Its file readers stop at a bad line and report success.
"""

import unicodedata
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import xxhash

from megatok.errors import FileError
from megatok.files import cache_folder, write_atomically
from megatok.tokenizer.core.description import RankTable, SentencePieceModel
from megatok.tokenizer.engines.route import Encoded, Engine, NoRouteError, Route, temporary_file
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.rank_files import write_rank_lines
from megatok.tokenizer.formats.sentencepiece_file import BPE, Kind, parse_model
from megatok.tokenizer.formats.tokenizer_json import Definition, stages
from megatok.tokenizer.tiktoken import PATTERNS

QWEN2_PATTERN = PATTERNS["llama3"].replace("{1,3}", "")
_SPLIT_PATTERNS = (PATTERNS["v2"], PATTERNS["llama3"], QWEN2_PATTERN)
_LONG_RUN = 250_000
_ALPHABET = tokenizer_json.spell_bytes(bytes(range(256)))


def for_ranks(table: RankTable) -> Route:
    if table.pattern == PATTERNS["v2"]:
        load = partial(_load_ranks, table)
    elif table.pattern in _SPLIT_PATTERNS:
        load = partial(_load_ranks_as_merges, table)
    else:
        raise NoRouteError("gigatoken does not have this split pattern")
    return Route(name="gigatoken", load=load, suspects=["unsettled"], is_suspect=_has_long_blank)


def _has_long_blank(text: str) -> bool:
    """tiktoken fails on a million spaces, and whether a text is bad must not depend on engines."""
    return len(text) > _LONG_RUN and any(
        text[start : start + _LONG_RUN].isspace() for start in range(0, len(text), _LONG_RUN)
    )


def for_sentencepiece(model: SentencePieceModel) -> Route:
    proto = parse_model(model.proto)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type != BPE or not trainer.byte_fallback:
        raise NoRouteError("only BPE models with byte fallback have an engine")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise NoRouteError("no engine is known to normalise text exactly as this model does")
    if any(piece.type == Kind.UNUSED for piece in proto.pieces):
        raise NoRouteError("the model has unused pieces, which gigatoken would use")
    # gigatoken cuts the text at these, where sentencepiece does not, or does it otherwise.
    cut_at = (Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN)
    return Route(
        name="gigatoken",
        load=lambda: _engine(_library().from_sentencepiece(model.proto)),
        spellings=frozenset(piece.piece for piece in proto.pieces if piece.type in cut_at),
    )


def for_byte_level_bpe(definition: Definition) -> Route:
    model, steps = definition["model"], list(stages(definition.get("pre_tokenizer")))
    affixes = ("continuing_subword_prefix", "end_of_word_suffix")
    if any(model.get(name) for name in ("dropout", "byte_fallback", *affixes)):
        raise NoRouteError("this BPE model is not of the plain byte-level kind")
    normalizers = [step["type"] for step in stages(definition.get("normalizer"))]
    if normalizers not in ([], ["NFC"]):
        raise NoRouteError("no engine is known to agree on this normalizer")
    splits_digits = steps[:1] == [{"type": "Digits", "individual_digits": True}]
    steps = steps[splits_digits:]
    if not _is_known_split(steps) or (splits_digits and len(steps) > 1):
        raise NoRouteError("no engine is known to agree on this pre-tokenizer")

    # The reference drops a byte that has no token. The engine needs all 256.
    vocab = model["vocab"]
    size = max(vocab.values()) + 1
    missing = [letter for letter in _ALPHABET if letter not in vocab]
    model["vocab"] = vocab | {letter: size + place for place, letter in enumerate(missing)}
    # It has no Digits step, but an added token cuts the text in just the same way.
    digits = {digit: model["vocab"][digit] for digit in "0123456789" if splits_digits}
    last = steps[-1] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
    plain = tokenizer_json.define(model, specials=digits, pre_tokenizer=last)
    return Route(
        name="gigatoken",
        load=partial(_load_definition, msgspec.json.encode(plain)),
        suspects=["unsettled", *(["numeric"] if splits_digits else [])],
        is_suspect=_is_not_nfc if normalizers else None,
        distrusted_ids=range(size, size + len(missing)),
    )


def _is_not_nfc(text: str) -> bool:
    return not unicodedata.is_normalized("NFC", text)


def _is_known_split(steps: list[Definition]) -> bool:
    *splits, last = steps or [{}]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return False
    if last.get("use_regex", True):
        return not splits
    return any(splits == [tokenizer_json.split_on(pattern)] for pattern in _SPLIT_PATTERNS)


def _library() -> Any:
    import gigatoken

    return gigatoken.Tokenizer


def _engine(tokenizer: Any, first_id: int = 0) -> Engine:
    def encode(texts: list[str]) -> Encoded:
        layout = tokenizer.encode_batch(texts, parallel=False).layout
        ids = layout.content.data
        if first_id:
            ids += first_id
        return Encoded(ids, np.diff(layout.offsets.data))

    return encode


def _load_definition(definition: bytes, first_id: int = 0) -> Engine:
    return _engine(_library().from_json(definition), first_id)


def _load_ranks(table: RankTable) -> Engine:
    with temporary_file(write_rank_lines(table.tokens)) as path:
        return _engine(_library().from_tiktoken(path, "nemotron"), table.first_id)


def _load_ranks_as_merges(table: RankTable) -> Engine:
    """For ranks that are no consistent merge list, such as Llama 3's: gigatoken panics on them."""
    key = xxhash.xxh3_128_hexdigest(table.pattern.encode() + write_rank_lines(table.tokens))
    path = cache_folder() / "merges-v1" / f"{key}.json"
    if path.exists():
        return _load_definition(path.read_bytes(), table.first_id)
    ranks = {token: rank for rank, token in enumerate(table.tokens)}
    converted = msgspec.json.encode(
        tokenizer_json.from_ranks(ranks, pattern=table.pattern, specials={})
    )
    with suppress(FileError), write_atomically(path) as file:  # a read-only cache only costs time
        file.write(converted)
    return _load_definition(converted, table.first_id)
