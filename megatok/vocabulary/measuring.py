"""What a batch of texts shows about a tokenizer, with no Python for each token or word."""

import operator
from contextlib import suppress
from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.description import RankTable, TokenizersModel
from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import Definition, stages
from megatok.tokenizer.huggingface import BYTE_TOKEN
from megatok.vocabulary.words.splitting import Splitting


class RoundTrip:
    """Tells which texts come back from a tokenizer's ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table = tokenizer.piece_table  # built once, before the workers are forked
        self._only_drops = _only_drops(tokenizer)

    def count_changed(self, texts: Texts, encoded: Encoded) -> int:
        if self._only_drops and self._table.size(encoded.ids) == len(texts.utf8):
            return 0
        decoded = self._tokenizer.decode_rows(encoded.ids, encoded.bounds())
        return sum(map(operator.ne, decoded, texts))


def count_byte_tokens(tokenizer: Tokenizer, counts: NDArray[np.int64]) -> int:
    """Given each id's count: the single bytes that a model fell back to, and broken characters."""
    total = 0
    for token_id in np.flatnonzero(counts).tolist():
        with suppress(TokenizationError):
            piece, token = tokenizer.piece(token_id), tokenizer.inv_vocab[token_id]
            is_fallback = isinstance(token, str) and BYTE_TOKEN.fullmatch(token)
            content = piece.inside if piece else b""
            if is_fallback or content.decode(errors="ignore").encode() != content:
                total += int(counts[token_id])
    return total


class _Model(msgspec.Struct):
    unk_token: str | None = None


class _Stages(msgspec.Struct):
    model: _Model
    normalizer: Definition | None = None
    pre_tokenizer: Definition | None = None
    decoder: Definition | None = None


def _only_drops(tokenizer: Tokenizer) -> bool:
    """Whether its tokens are a text's own bytes. Then a text that keeps its size is unchanged."""
    description = tokenizer.describe()
    if description is None or description.id_map is not None:
        return False
    if not isinstance(description.model, TokenizersModel):
        return isinstance(description.model, RankTable)
    found = msgspec.json.decode(description.model.definition, type=_Stages)
    splitting = Splitting(steps=list(stages(found.pre_tokenizer)))
    decodes_bytes = [step["type"] for step in stages(found.decoder)] == ["ByteLevel"]
    changes_text = any(stages(found.normalizer)) or found.model.unk_token
    return decodes_bytes and splitting.family is not None and not changes_text


def count_spaced_words(texts: Texts) -> int:
    """How many words `str.split` would find."""
    content = np.frombuffer(texts.utf8, np.uint8)
    is_space = (content - 9 < 5) | (content - 28 < 5)  # bytes wrap around: 9 to 13, and 28 to 32
    # The others are of two bytes that start with C2, or of three that start with E1 to E3.
    at = np.flatnonzero((content == 0xC2) | (content - 0xE1 < 3))
    first, second, third = (content.take(at + each, mode="clip").astype(int) for each in range(3))
    is_short = first == 0xC2
    codes = np.where(is_short, second, (first & 15) << 12 | (second & 63) << 6 | third & 63)
    found = _is_space_by_code()[codes]
    is_space[at[found]] = is_space[at[found] + 1] = is_space[at[found & ~is_short] + 2] = True

    follows_space = np.append(True, is_space)
    follows_space[texts.offsets] = True
    return int(np.count_nonzero(follows_space[:-1] > is_space))


@cache
def _is_space_by_code() -> NDArray[np.bool_]:
    return np.array([chr(code).isspace() for code in range(0x4000)])
