"""Decoding a whole row of ids with numpy. It gives what `Stream` gives one id at a time."""

import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.core.decoding import Ids, Piece

IdArray = NDArray[np.integer[Any]]
_NO_PIECE, _SILENT, _REOPENS, _ORDINARY = range(4)
_IDS_AT_ONCE = 1 << 14  # gathering takes 16 bytes of memory for each byte of text


class PieceTable:
    """Every piece of a vocabulary, back to back in one buffer.

    Entry `i` is what the id `i` adds inside a text, and entry `vocab_size + i` at its start.
    Its methods give None for a row that they cannot take, so that `Stream` can say what is wrong.
    """

    def __init__(
        self, piece_of: Callable[[int], Piece | None], vocab_size: int, special_ids: Iterable[int]
    ) -> None:
        kinds = [_NO_PIECE] * vocab_size
        inside, opening = [b""] * vocab_size, [b""] * vocab_size
        for token_id in range(vocab_size):
            with suppress(KeyError, TokenizationError):
                if piece := piece_of(token_id):
                    inside[token_id], opening[token_id] = piece.inside, piece.opening
                    kinds[token_id] = _REOPENS if piece.reopens else _ORDINARY
                else:
                    kinds[token_id] = _SILENT
        self._kinds = np.array(kinds, np.uint8)
        self._any_reopens = _REOPENS in kinds
        self._kinds_without_special = self._kinds.copy()
        self._kinds_without_special[list(special_ids)] = _SILENT
        self._nothing = 2 * vocab_size  # the last entry
        entries = [*inside, *opening, b""]
        self._content = np.frombuffer(b"".join(entries), np.uint8)
        self._lengths = np.fromiter(map(len, entries), np.int32, len(entries))
        self._ends = self._lengths.cumsum(dtype=np.int32)

    def text(self, ids: IdArray, *, skip_special: bool) -> str | None:
        entries = self._entries(ids, skip_special)
        return None if entries is None else self._joined(entries).decode(errors="replace")

    def texts(self, ids: IdArray, bounds: IdArray) -> list[str] | None:
        """Of rows that lie back to back, each from one of the `bounds` to the next."""
        entries = self._entries(ids, False, bounds[:-1][np.diff(bounds) > 0])
        if entries is None:
            return None
        content, ends = self._joined(entries), self._lengths.take(entries).cumsum(dtype=np.int64)
        edges = np.where(bounds > 0, ends[bounds - 1], 0).tolist()
        return [content[start:stop].decode(errors="replace") for start, stop in pairwise(edges)]

    def size(self, ids: IdArray) -> int:
        """How many bytes these ids of the vocabulary spell inside a text."""
        return int(self._lengths.take(ids).sum(dtype=np.int64))

    def starts(
        self, ids: IdArray, text: str, *, skip_special: bool, may_stop_early: bool
    ) -> list[int] | None:
        """The character of `text` where each id starts. None unless the ids spell that text."""
        entries = self._entries(ids, skip_special)
        if entries is None:
            return None
        spelled, content = self._joined(entries), text.encode(errors="surrogatepass")
        if not (content.startswith(spelled) if may_stop_early else content == spelled):
            return None
        lengths = self._lengths.take(entries)
        starts = lengths.cumsum() - lengths
        if not text.isascii():
            continuations = np.flatnonzero(np.frombuffer(content, np.uint8) & 0xC0 == 0x80)
            starts -= continuations.searchsorted(starts, "right")
        as_list: list[int] = starts.tolist()
        return as_list

    def _entries(
        self, ids: IdArray, skip_special: bool, firsts: IdArray | int = 0
    ) -> NDArray[np.int64] | None:
        """`firsts` are the places at which a text starts."""
        entries, vocab_size = ids.astype(np.int64), len(self._kinds)
        if entries.view(np.uint64).max() >= vocab_size:  # which catches negative ids too
            return None
        kinds = (self._kinds_without_special if skip_special else self._kinds).take(entries)
        lowest = kinds.min()
        if lowest == _NO_PIECE:
            return None
        if lowest == _ORDINARY:
            entries[firsts] += vocab_size
            return entries
        shown = np.flatnonzero(kinds != _SILENT)
        is_opening = np.zeros(len(shown) + 1, bool)
        is_opening[shown.searchsorted(firsts)] = True
        if self._any_reopens:
            is_opening[1:] |= kinds[shown] == _REOPENS
        entries[shown[is_opening[:-1]]] += vocab_size
        entries[kinds == _SILENT] = self._nothing
        return entries

    def _joined(self, entries: NDArray[np.int64]) -> bytes:
        parts = []
        for first in range(0, len(entries), _IDS_AT_ONCE):
            some = entries[first : first + _IDS_AT_ONCE]
            lengths = self._lengths.take(some)
            # For each byte of the result: how far it is moved, and from that where it comes from.
            sources = (self._ends.take(some) - lengths.cumsum()).repeat(lengths)
            sources += np.arange(len(sources))
            parts.append(self._content.take(sources).tobytes())
        return b"".join(parts)


def as_id_array(ids: Ids) -> IdArray | None:
    """A list, array or tensor as an array. None if it is not one flat row of integers."""
    try:
        if isinstance(ids, Sequence):  # several times as fast as numpy, and refuses floats
            return np.frombuffer(struct.Struct(f"{len(ids)}q").pack(*ids), np.int64)
        row = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
    except (struct.error, TypeError, RuntimeError):
        return None
    is_row = row.ndim == 1 and np.can_cast(row.dtype, np.int64) and row.dtype.kind in "iu"
    return row if is_row else None
