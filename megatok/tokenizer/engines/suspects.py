"""Finding the texts that hold a code point which an engine may get wrong.

suspects.json has the sets as ranges. `python -m scripts.suspects` writes it.
"""

import sys
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import filterfalse

import msgspec
import numpy as np
from numpy.typing import NDArray


class CodePoints:
    """The union of some of the sets in suspects.json."""

    def __init__(self, names: Sequence[str]) -> None:
        content = files(__package__).joinpath("suspects.json").read_bytes()
        sets = msgspec.json.decode(content, type=dict[str, str])
        self.table = np.zeros(sys.maxunicode + 1, bool)
        for name in names:
            for span in sets[name].split():
                first, _, last = span.partition("-")
                self.table[int(first, 16) : int(last or first, 16) + 1] = True
        self._ascii = [chr(code) for code in np.flatnonzero(self.table[:128])]
        self._is_empty = not self.table.any()
        self._lowest_wide = 128 + int(self.table[128:].argmax())

    def texts_with_any(self, texts: list[str]) -> set[int]:
        """The indices of the texts that hold one of these code points."""
        if self._is_empty:
            return set()
        if self._ascii:
            joined = "".join(texts)
            if any(character in joined for character in self._ascii):
                return self._find(texts)
        codes = _codes(filterfalse(str.isascii, texts))
        # Comparing is several times as fast as looking up, and leaves little to look up.
        return self._find(texts) if self.table[codes[codes >= self._lowest_wide]].any() else set()

    def _find(self, texts: list[str]) -> set[int]:
        ends = np.cumsum(list(map(len, texts)))
        positions = np.flatnonzero(self.table.take(_codes(texts)))
        return set(np.searchsorted(ends, positions, "right").tolist())


def _codes(texts: Iterable[str]) -> NDArray[np.uint32]:
    return np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
