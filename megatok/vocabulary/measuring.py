"""What a batch of texts shows about a tokenizer, with no Python for each token or word."""

from contextlib import suppress
from functools import cache

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.description import RankTable, TokenizersModel
from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import Definition, stages
from megatok.tokenizer.huggingface import BYTE_TOKEN
from megatok.vocabulary.words.splitting import Splitting

_NO_TEXT = b"\xff"  # it occurs in no UTF-8


class Decoder:
    """Knows what each of a tokenizer's ids spells."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        inside, opening = [_NO_TEXT] * tokenizer.vocab_size, [_NO_TEXT] * tokenizer.vocab_size
        self.byte_ids: list[int] = []
        """Those of single bytes that a model falls back to, and of broken characters."""
        for token, token_id in tokenizer.vocab.items():
            with suppress(TokenizationError):
                piece = tokenizer.piece(token_id)
                if piece is None or piece.reopens:  # such texts are left to `detokenize`
                    continue
                inside[token_id], opening[token_id] = piece.inside, piece.opening
                is_fallback = isinstance(token, str) and BYTE_TOKEN.fullmatch(token)
                if is_fallback or piece.inside.decode(errors="ignore").encode() != piece.inside:
                    self.byte_ids.append(token_id)
        self._pieces = pa.array([*inside, *opening], pa.large_binary())
        self._sizes = np.fromiter(map(len, inside), np.int32) if _only_drops(tokenizer) else None

    def count_changed(self, texts: Texts, encoded: Encoded) -> int:
        """How many of `texts` do not come back from their ids."""
        if self._sizes is not None and self._sizes.take(encoded.ids).sum() == len(texts.utf8):
            return 0
        bounds, entries = encoded.bounds(), encoded.ids.astype(np.int32)
        entries[bounds[:-1][encoded.lengths > 0]] += self._tokenizer.vocab_size
        _, offsets, content = pc.take(self._pieces, entries).buffers()
        decoded = _binary_array(content, np.frombuffer(offsets, np.int64)[bounds])
        is_same = pc.equal(decoded, _binary_array(texts.utf8, texts.offsets))
        return sum(
            self._tokenizer.detokenize(encoded.ids[bounds[index] : bounds[index + 1]])
            != texts[index]
            for index in np.flatnonzero(~is_same.to_numpy(zero_copy_only=False)).tolist()
        )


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


def _binary_array(content: object, offsets: NDArray[np.int64]) -> object:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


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
