"""The ids of many texts in flat arrays, so that no Python runs for each token."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SpansRow = tuple[Array, Array, Array]
"""One text's ids, and where each starts and ends."""
SPARE = -1
_LONG_TEXT_IDS = 500


class Room(NamedTuple):
    """How many places before and after each text's ids are left SPARE, for the caller to fill."""

    before: int = 0
    after: int = 0

    def around(self, ids: Array) -> Array:
        return np.pad(ids, self, constant_values=SPARE) if any(self) else ids

    def within(self, row: Array) -> Array:
        return row[self.before : len(row) - self.after]


NO_ROOM = Room()


class Encoded(NamedTuple):
    """The ids of several texts, back to back, and how many each text has."""

    ids: Array
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[Array]) -> "Encoded":
        return cls(joined(rows), lengths_of(rows))

    def row(self, index: int) -> Array:
        start = self.lengths[:index].sum()
        return self.ids[start : start + self.lengths[index]]

    def split(self) -> list[Array]:
        """A view for each text."""
        return [self.ids[start:end] for start, end in pairwise(self.bounds().tolist())]

    def with_room(self, room: Room) -> "Encoded":
        if not any(room):
            return self
        bounds = self.bounds()
        places = np.column_stack([bounds[:-1], bounds[1:]]).repeat(room, axis=1).ravel()
        return Encoded(inserted(self.ids, places, SPARE), self.lengths + sum(room))

    def rows(self, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> list[list[int]]:
        """A list for each text, with these ids around it."""
        ids = _python_ints(int(self.ids.max(initial=0)).bit_length()).take(self.ids)
        rows = [ids[start:end].tolist() for start, end in pairwise(self.bounds().tolist())]
        return [[*prefix, *row, *suffix] for row in rows] if prefix or suffix else rows

    def bounds(self) -> NDArray[np.int64]:
        """Where each text's ids start, and where the last one's end."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def texts_at(self, positions: Array) -> list[int]:
        """The indices of the texts to which these positions in `ids` belong."""
        indices: list[int] = np.unique(self.bounds().searchsorted(positions, "right") - 1).tolist()
        return indices

    def replace_rows(self, rows: Mapping[int, Array]) -> "Encoded":
        """A copy in which the texts with these indices have other ids."""
        if not rows:
            return self
        bounds, lengths = self.bounds(), self.lengths.copy()
        parts, position = [], 0
        for index in sorted(rows):
            parts += [self.ids[position : bounds[index]], rows[index]]
            lengths[index], position = len(rows[index]), bounds[index + 1]
        return Encoded(joined([*parts, self.ids[position:]]), lengths)


class EncodedSpans(NamedTuple):
    """The same, with the characters of its own text that each id covers."""

    ids: Array
    lengths: NDArray[np.int64]
    starts: Array
    ends: Array

    @classmethod
    def of(cls, rows: Sequence[SpansRow]) -> "EncodedSpans":
        ids, starts, ends = (Encoded.of([row[place] for row in rows]) for place in range(3))
        return cls(ids.ids, ids.lengths, starts.ids, ends.ids)

    def row(self, index: int) -> SpansRow:
        ids, starts, ends = (column.row(index) for column in self._columns())
        return ids, starts, ends

    def split(self) -> list[SpansRow]:
        """Views of the ids, starts and ends of each text."""
        return list(zip(*(column.split() for column in self._columns()), strict=True))

    def replace_rows(self, rows: Mapping[int, SpansRow]) -> "EncodedSpans":
        ids, starts, ends = (
            column.replace_rows({index: row[place] for index, row in rows.items()})
            for place, column in enumerate(self._columns())
        )
        return EncodedSpans(ids.ids, ids.lengths, starts.ids, ends.ids)

    def _columns(self) -> list[Encoded]:
        return [Encoded(column, self.lengths) for column in (self.ids, self.starts, self.ends)]


@cache
def _python_ints(bits: int) -> Array:
    """Looking one up is faster than making it, and the lists then take a fifth of the memory."""
    return np.arange(1 << bits).astype(object)


def lengths_of(rows: Sequence[Any]) -> NDArray[np.int64]:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def joined(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if arrays else np.empty(0, np.int32)


def inserted(ids: Array, places: Array, added: int) -> Array:
    """`np.insert` at sorted places. Where those are far apart, slices are twice as fast."""
    if len(places) * _LONG_TEXT_IDS > len(ids):
        return np.insert(ids, places, added)
    whole, bounds = ids.data, pairwise([0, *places.tolist(), len(ids)])
    content = bytearray(ids.dtype.type(added).data).join([whole[a:b] for a, b in bounds])
    return np.frombuffer(content, ids.dtype)


def deleted(ids: Array, places: Array) -> Array:
    """`np.delete`, likewise."""
    if len(places) * _LONG_TEXT_IDS > len(ids):
        return np.delete(ids, places)
    if not len(places):
        return ids
    whole, bounds = ids.data, pairwise([-1, *places.tolist(), len(ids)])
    return np.frombuffer(bytearray().join([whole[a + 1 : b] for a, b in bounds]), ids.dtype)


def batches(lengths: Array, size: int) -> list[slice]:
    """Consecutive groups of texts of these lengths. Those of each add up to about `size`."""
    if 0 < lengths.sum() <= size:
        return [slice(0, len(lengths))]
    before = lengths.cumsum() - lengths
    firsts = np.flatnonzero(np.diff(before // size, prepend=-1)).tolist()
    return [slice(first, last) for first, last in pairwise([*firsts, len(lengths)])]
