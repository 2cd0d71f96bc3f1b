"""Random access to one pair among thousands, with no file descriptor held.

A local pair is mapped at its first use, and a process keeps a bounded number mapped. Of a pair at
a URL, only the pages of the index that are asked for are fetched, and a bounded number are kept.
"""

import weakref
from bisect import bisect_right
from collections import deque
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from megatok.data.store.indexed import Section
from megatok.data.store.pairs import Pair
from megatok.errors import FileError
from megatok.io.urls import is_remote, without_secrets

MAPPED_PAIRS = 16_384  # two mappings each: half of the 65,530 that Linux allows a process
_PAGE_ITEMS, _KEPT_PAGES = 512, 4096  # 16 MiB

_mapped: deque[weakref.ref["OpenPair"]] = deque()
"""Oldest first. A training job reads at random, so the least recently used is no better choice."""


class _Unmapped:
    """The few operations of an array that a pair needs, on a section that stays in its file."""

    def __init__(self, section: Section) -> None:
        self._section = section

    def __getitem__(self, items: slice) -> NDArray[Any]:
        return self._section.read(items.start, items.stop)

    def item(self, number: int) -> int:
        page, within = divmod(number, _PAGE_ITEMS)
        return int(_page(self, page)[within])

    def read_page(self, page: int) -> NDArray[Any]:
        first = page * _PAGE_ITEMS
        return self[first : min(first + _PAGE_ITEMS, self._section.size)]


_page = lru_cache(_KEPT_PAGES)(_Unmapped.read_page)


class _Arrays:
    def __init__(self, pair: Pair, *, mmap: bool) -> None:
        def opened(section: Section, *, mapped: bool) -> NDArray[Any] | _Unmapped:
            return section.whole() if mapped else _Unmapped(section)

        sections, is_local = pair.sections, not is_remote(pair.prefix)
        self.tokens = opened(sections.tokens, mapped=is_local and mmap)
        self.lengths = opened(sections.lengths, mapped=is_local)
        self.offsets = opened(sections.offsets, mapped=is_local)
        self.document_index = opened(sections.document_index, mapped=is_local)
        self.dtype, self.token_count = sections.tokens.dtype, sections.tokens.size


class OpenPair:
    """Sequences, documents and tokens are numbered within the pair."""

    def __init__(self, pair: Pair, *, mmap: bool) -> None:
        self._pair, self._mmap = pair, mmap
        self._arrays: _Arrays | None = None

    def bounds(self, sequence: int) -> tuple[int, int]:
        """Where a sequence starts and stops among the tokens."""
        arrays = self._arrays or self.open()
        start, misaligned = divmod(arrays.offsets.item(sequence), arrays.dtype.itemsize)
        stop = start + arrays.lengths.item(sequence)
        if misaligned or not 0 <= start <= stop <= arrays.token_count:
            raise self._outside(f"Sequence {sequence}", ".bin")
        return start, stop

    def sequence(self, number: int, offset: int = 0, length: int | None = None) -> NDArray[Any]:
        start, end = self.bounds(number)
        first = start + int(offset)
        stop = end if length is None else first + int(length)
        if not start <= first <= stop <= end:
            raise IndexError(f"A sequence of {end - start} tokens has no {length} from {offset}.")
        return (self._arrays or self.open()).tokens[first:stop]

    def sequences_of(self, document: int) -> range:
        boundaries = (self._arrays or self.open()).document_index
        first, stop = boundaries.item(document), boundaries.item(document + 1)
        if not 0 <= first <= stop <= self._pair.sequences:
            raise self._outside(f"Document {document}", ".idx")
        return range(first, stop)

    def document_of(self, sequence: int) -> int:
        boundaries = (self._arrays or self.open()).document_index
        return bisect_right(range(self._pair.documents), sequence, key=boundaries.item) - 1

    def sequence_at(self, token: int) -> int:
        arrays = self._arrays or self.open()
        byte = token * arrays.dtype.itemsize
        return bisect_right(range(self._pair.sequences), byte, key=arrays.offsets.item) - 1

    def whole(self, name: str) -> NDArray[Any]:
        """One of its `Sections`."""
        array: NDArray[Any] | _Unmapped = getattr(self._arrays or self.open(), name)
        return array[0 : getattr(self._pair.sections, name).size]

    def open(self) -> _Arrays:
        while len(_mapped) >= MAPPED_PAIRS:
            if oldest := _mapped.popleft()():
                oldest._arrays = None  # its mappings go with the last array that was given out
        self._arrays = arrays = _Arrays(self._pair, mmap=self._mmap)
        _mapped.append(weakref.ref(self))
        return arrays

    def _outside(self, what: str, suffix: str) -> FileError:
        file = without_secrets(self._pair.prefix) + suffix
        return FileError(f"{what} lies outside {file}. Make it again.")
