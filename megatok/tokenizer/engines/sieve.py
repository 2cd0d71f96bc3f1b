"""Ruling out, on their bytes and at the speed of memory, the texts that hold none of many strings.

Each string belongs to one of eight classes, by its first byte. A table for each of the first few
places tells which classes allow a byte there, as bits. Where the bits of all places have one in
common, a string may start. That takes the same few passes whatever script the text is in.
"""

import os
from collections.abc import Iterable

import numpy as np
import stringzilla

from megatok.tokenizer.engines.encoded import Array
from megatok.tokenizer.engines.texts import Texts

_PLACES = 4
_CLASSES = 8
_BLOCK_BYTES = 1 << 18  # few enough to stay in the processor's cache


class Sieve:
    def __init__(self, strings: Iterable[bytes]) -> None:
        beginnings = {string[:_PLACES] for string in strings}
        self._initials = bytes(sorted({beginning[0] for beginning in beginnings}))
        self._shared_start = os.path.commonprefix(list(beginnings)) or b""  # noqa: RUF071 - no paths
        tables = np.zeros((_PLACES, 256), np.uint8)
        for beginning in beginnings:
            bit = 1 << self._initials.index(beginning[0]) % _CLASSES
            for place, byte in enumerate(beginning):
                tables[place, byte] |= bit
            tables[len(beginning) :] |= bit  # anything may follow a short string
        self._tables = [table.tobytes() for table in tables]

    def candidates(self, texts: Texts) -> list[int]:
        """The indices, in order, of all texts that hold one of the strings, and of a few others."""
        is_candidate = np.zeros(len(texts), bool)
        for start in range(0, len(texts.utf8) if self._initials else 0, _BLOCK_BYTES):
            # The blocks overlap, so that each byte is once seen with those that follow it.
            positions = self._starts_in(texts.utf8[start : start + _BLOCK_BYTES + _PLACES])
            if positions is not None and len(positions):
                first, last = texts.indices_at(start + positions[[0, -1]])
                before = positions.searchsorted(texts.offsets[first : last + 2] - start)
                is_candidate[first : last + 1] |= before[1:] > before[:-1]
        indices: list[int] = is_candidate.nonzero()[0].tolist()
        return indices

    def _starts_in(self, block: memoryview) -> Array | None:
        if not self._may_hold_any(block):
            return None
        classes = self._classes_at(0, block).copy()
        for place in range(1, _PLACES):
            classes[:-place] &= self._classes_at(place, block[place:])
            if not classes.max():
                return None
        return np.flatnonzero(classes[:_BLOCK_BYTES] != 0)

    def _may_hold_any(self, block: memoryview) -> bool:
        """One pass, which most blocks fail: "<" is common, but "<|" is not."""
        if self._shared_start:
            return bool(stringzilla.contains(block, self._shared_start))
        return bool(stringzilla.find_first_of(block, self._initials) >= 0)

    def _classes_at(self, place: int, block: memoryview) -> Array:
        return np.frombuffer(stringzilla.translate(block, self._tables[place]), np.uint8)
