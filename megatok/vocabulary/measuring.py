"""What a batch of texts shows about a tokenizer, with no Python for each token or word."""

from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.huggingface import BYTE_TOKEN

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

    def count_changed(self, texts: Texts, encoded: Encoded) -> int:
        """How many of `texts` do not come back from their ids."""
        bounds, entries = encoded.bounds(), encoded.ids.astype(np.int32)
        entries[bounds[:-1][encoded.lengths > 0]] += self._tokenizer.vocab_size
        _, offsets, content = pc.take(self._pieces, entries, boundscheck=False).buffers()
        decoded = _binary_array(content, np.frombuffer(offsets, np.int64)[bounds])
        is_same = pc.equal(decoded, _binary_array(texts.utf8, texts.offsets))
        return sum(
            self._tokenizer.detokenize(encoded.ids[bounds[index] : bounds[index + 1]])
            != texts[index]
            for index in np.flatnonzero(~is_same.to_numpy(zero_copy_only=False)).tolist()
        )


def _binary_array(content: object, offsets: NDArray[np.int64]) -> object:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def count_spaced_words(texts: Texts) -> int:
    """How many words `str.split` would find."""
    content = np.frombuffer(texts.utf8, np.uint8)
    is_space = ((content >= 9) & (content <= 13)) | ((content >= 28) & (content <= 32))
    if content.max(initial=0) >= 0x80:
        _mark_wide_spaces(content, is_space)
    follows_space = np.append(True, is_space)
    follows_space[texts.offsets] = True
    return int(np.count_nonzero(follows_space[:-1] > is_space))


def _mark_wide_spaces(content: NDArray[np.uint8], is_space: NDArray[np.bool_]) -> None:
    for first, spaces in _wide_spaces().items():
        at, size = np.flatnonzero(content == first), len(spaces[0])
        codes = np.zeros(len(at), np.int32)
        for place in range(size):
            codes = codes << 8 | content[at + place]
        at = at[np.isin(codes, list(map(int.from_bytes, spaces)))]
        is_space[np.add.outer(at, range(size))] = True


@cache
def _wide_spaces() -> dict[int, list[bytes]]:
    """The white space beyond ASCII, by its first byte. The last is the ideographic space."""
    spaces: dict[int, list[bytes]] = {}
    for space in map(str.encode, filter(str.isspace, map(chr, range(0x80, 0x3001)))):
        spaces.setdefault(space[0], []).append(space)
    return spaces
