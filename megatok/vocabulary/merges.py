"""Learning byte-pair merges from counted words, in numpy.

The merges are those of tokenizers' BpeTrainer, but counts have 64 bits: the commonest pair goes
first, and among equals the one with the lowest (left, right). Two facts make numpy fast enough:

- A pair of symbols appears only when the newer of the two is made. So its places are known once
  and for all, and are one slice of an array. They never have to be searched for.
- A pair that a merge makes never outranks the pair that it replaces. So the best pairs, up to the
  first that could overlap an earlier one, can all merge in one step.
"""

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]

_WALL = -1  # the symbol between two words
_NO_PAIR = 0  # the number of every pair with a wall in it
_LOW_BITS = 31  # two numbers, such as two symbols, are packed into one of 64 bits
_LOW_MASK = (1 << _LOW_BITS) - 1
_BLOCK = 1 << 16  # places: few enough to stay in the processor's cache
_PLACES_IN_STEP = 1 << 18  # a step's own memory follows its places
_PAIRS_AT_ONCE = 1 << 22  # distinct ones: Arrow's hash table takes over 100 bytes for each
_MOST_IN_HEAP = 1 << 17  # at a time: millions of rare pairs may be tied


class Merge(NamedTuple):
    left: int
    right: int
    occurrences: int


class Words(NamedTuple):
    """The symbols of distinct words back to back, and each word's length and count."""

    symbols: Array
    lengths: Array
    counts: NDArray[np.int64]


def learn_merges(
    words: Words,
    tokens: Sequence[bytes],
    most: int,
    allowed: Callable[[bytes], bool] = lambda token: True,
    *,
    apart: Collection[int] = (),
) -> list[Merge]:
    """The first `most` merges, or all that the words give. Each makes the next symbol.

    Args:
        tokens: What each symbol so far spells.
        allowed: Whether a token may be made.
        apart: Symbols that never merge.
    """
    spellings = list(tokens)
    text = _Text(words, symbols=len(spellings) + most)
    queue = _Queue(text.pairs)
    merges: list[Merge] = []
    while len(merges) < most and queue.refresh():
        step: list[int] = []
        lefts, rights = set(), set()
        room = _PLACES_IN_STEP
        while len(merges) < most and room > 0 and (pair := queue.best()):
            merge = text.pairs.as_merge(pair)
            token = spellings[merge.left] + spellings[merge.right]
            is_twin = merge.left == merge.right  # it overlaps itself, and so goes alone
            if step and (is_twin or merge.left in rights or merge.right in lefts):
                break
            text.pairs.counts[pair] = 0  # which takes it out of the queue
            if merge.left not in apart and merge.right not in apart and allowed(token):
                step.append(pair)
                room -= len(text.pairs.places(pair))
                lefts.add(merge.left)
                rights.add(merge.right)
                merges.append(merge)
                spellings.append(token)
                if is_twin:
                    break
        if step:
            text.merge(np.array(step), first_new=len(spellings) - len(step))
    return merges


def _packed(high: Array, low: Array) -> Array:
    both = high.astype(np.int64)
    both <<= _LOW_BITS
    both |= low
    return both


class _Pairs:
    """Each pair that has ever occurred: its two symbols, its count and the places where it did."""

    def __init__(self, places: int) -> None:
        # Each merge takes a place away and makes two pairs at most. Unused pages cost no memory.
        most = 3 * places + 2
        self.size = 0
        self.keys = np.zeros(most, np.int64)
        self.counts = np.zeros(most, np.int64)
        self._starts = np.zeros(most, np.uint32)
        self._places = np.empty(most, np.int32)

    def add(self, keys: Array, places: Array) -> Array:
        """Take in pairs that are new, and return the number of the pair at each of `places`."""
        distinct = pa.array(keys).dictionary_encode()
        del keys  # the first call's are large
        numbers: Array = distinct.indices.to_numpy()
        first, self.size = self.size, self.size + len(distinct.dictionary)
        self.keys[first : self.size] = distinct.dictionary.to_numpy()

        # Sorting one number is several times as fast as sorting places by a key.
        ordered, used = _packed(numbers, places), int(self._starts[first])
        ordered.sort()
        ends = ordered.searchsorted(np.arange(1, self.size - first + 1) << _LOW_BITS)
        self._starts[first + 1 : self.size + 1] = used + ends
        ordered &= _LOW_MASK
        self._places[used : used + len(places)] = ordered
        return numbers + first

    def places(self, pair: int) -> Array:
        return self._places[self._starts[pair] : self._starts[pair + 1]]

    def as_merge(self, pair: int) -> Merge:
        key = self.keys.item(pair)
        return Merge(key >> _LOW_BITS, key & _LOW_MASK, self.counts.item(pair))


class _Queue:
    """Finds the best pair. Only those near the top are in a heap, where they may be out of date."""

    def __init__(self, pairs: _Pairs) -> None:
        self._pairs = pairs
        self._heap: list[tuple[int, int, int]] = []
        self._floor = (-1, 0)  # the negated count and the key of the worst pair for the heap
        self._seen = pairs.size

    def refresh(self) -> bool:
        """Take in new pairs, and lower the floor if none is above it. False if none is left."""
        for entry in self._entries(self._seen):
            heapq.heappush(self._heap, entry)
        self._seen = self._pairs.size
        if self.best() is None:
            self._floor = self._next_floor()
            self._heap = sorted(self._entries(1))
        return bool(self._heap)

    def best(self) -> int | None:
        """The best pair, unless none is above the floor."""
        while self._heap:
            negated_count, key, pair = self._heap[0]
            count = self._pairs.counts.item(pair)
            if count == -negated_count:
                return pair
            if (-count, key) <= self._floor:
                heapq.heapreplace(self._heap, (-count, key, pair))
            else:
                heapq.heappop(self._heap)
        return None

    def _next_floor(self) -> tuple[int, int]:
        keys, counts = (
            each[1 : self._pairs.size] for each in (self._pairs.keys, self._pairs.counts)
        )
        highest = int(counts.max(initial=0))
        least = max(1, highest - highest // 3)
        high = counts[counts >= least]
        if len(high) <= _MOST_IN_HEAP:
            return -least, np.iinfo(np.int64).max
        high.partition(-_MOST_IN_HEAP)
        least = high.item(-_MOST_IN_HEAP)
        tied, last = keys[counts == least], _MOST_IN_HEAP - 1 - np.count_nonzero(high > least)
        tied.partition(last)
        return -least, tied.item(last)

    def _entries(self, first: int) -> Iterator[tuple[int, int, int]]:
        keys, counts = self._pairs.keys, self._pairs.counts
        new, least, last_key = slice(first, self._pairs.size), -self._floor[0], self._floor[1]
        is_high = (counts[new] > least) | ((counts[new] == least) & (keys[new] <= last_key))
        high = np.flatnonzero(is_high) + first
        return zip((-counts[high]).tolist(), keys[high].tolist(), high.tolist(), strict=True)


class _Text:
    """All words in a row, with walls around each.

    A merged symbol covers the places of its parts, and is written at the first and the last of
    them. So its width leads to either neighbour.
    """

    def __init__(self, words: Words, *, symbols: int) -> None:
        walls = np.append(0, np.cumsum(words.lengths))
        row = np.insert(words.symbols.astype(np.int32), walls, _WALL)
        self.pairs = _Pairs(len(row))
        pairs = self._first_pairs(row)
        # Words have few distinct counts, and a short list of them stays in the processor's cache.
        self._counts, count_of_word = np.unique(words.counts, return_inverse=True)
        self._counts = np.append(self._counts, 0)
        spans = np.append(words.lengths + 1, 1)
        count_at = np.append(count_of_word, -1).astype(np.int32).repeat(spans)
        for start in range(0, len(row), _BLOCK):
            block = slice(start, start + _BLOCK)
            np.add.at(self.pairs.counts, pairs[block], self._counts[count_at[block]])

        # As the columns of one table, so that one read from memory brings all about a place.
        self._symbol, self._pair, self._count = np.column_stack([row, pairs, count_at]).T
        self._widths = np.ones(symbols + 1, np.intp)  # the last is the wall's

    def _first_pairs(self, row: Array) -> Array:
        """The number of the pair at each place. If many may be distinct, a group at a time."""
        groups = 1 + min(len(row), (int(row.max()) + 1) ** 2) // _PAIRS_AT_ONCE
        if groups == 1:
            return self.pairs.add(_keys(row, np.roll(row, -1)), np.arange(len(row), dtype=np.int32))
        keys, pairs = _keys(row, np.roll(row, -1)), np.empty(len(row), np.int32)
        group_at = (keys - _WALL) % groups  # so that the walls come first
        for group in range(groups):
            if len(places := np.flatnonzero(group_at == group)):
                pairs[places] = self.pairs.add(keys[places], places)
        return pairs

    def merge(self, pairs: Array, *, first_new: int) -> None:
        """Make a new symbol of each of `pairs`, of which no two can overlap."""
        keys = self.pairs.keys[pairs]
        lefts, rights = keys >> _LOW_BITS, keys & _LOW_MASK
        left_widths = self._widths[lefts]
        self._widths[first_new : first_new + len(pairs)] = left_widths + self._widths[rights]

        places = list(map(self.pairs.places, pairs.tolist()))
        at = np.concatenate(places, dtype=np.intp)
        which = np.arange(len(pairs)).repeat(list(map(len, places)))
        intact = np.flatnonzero(self._pair[at] == pairs[which])  # other merges took the rest
        if lefts[0] == rights[0]:
            intact = intact[_every_other(at[intact], left_widths[0])]
        at, which = at[intact], which[intact]

        counts = self._counts[self._count[at]]
        self._pair[at] = _NO_PAIR
        for broken in (at + left_widths[which], at - self._widths[self._symbol[at - 1]]):
            np.subtract.at(self.pairs.counts, self._pair[broken], counts)
            self._pair[broken] = _NO_PAIR

        new = which + first_new
        after = at + self._widths[new]
        self._symbol[at] = self._symbol[after - 1] = new
        preceding, following = self._symbol[at - 1], self._symbol[after]
        # A pair of two new symbols is found from the left one.
        ahead = np.flatnonzero(following != _WALL)
        behind = np.flatnonzero((preceding != _WALL) & (preceding < first_new))
        following, preceding = following[ahead], preceding[behind]
        keys = np.append(_packed(new[ahead], following), _packed(preceding, new[behind]))
        at = np.append(at[ahead], at[behind] - self._widths[preceding])
        self._pair[at] = made = self.pairs.add(keys, at)
        np.add.at(self.pairs.counts, made, np.append(counts[ahead], counts[behind]))


def _keys(lefts: Array, rights: Array) -> Array:
    """The pairs with a wall in them share a key. It comes first, and so is numbered `_NO_PAIR`."""
    keys = _packed(lefts, rights)
    keys[lefts == _WALL] = keys[rights == _WALL] = _WALL
    return keys


def _every_other(at: Array, width: int) -> Array:
    """Which of a twin's sorted places merge: in a run such as aaaaa, the first and the third."""
    index = np.arange(len(at))
    starts_run = np.append(True, np.diff(at) != width)
    merging: Array = (index - np.maximum.accumulate(index * starts_run)) % 2 == 0
    return merging
