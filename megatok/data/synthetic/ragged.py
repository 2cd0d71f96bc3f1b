"""Samples of different lengths laid end to end, so that one numpy call serves them all."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]


class Ragged:
    """Where each sample lies in a flat array. No sample is empty."""

    def __init__(self, lengths: Ints) -> None:
        self.lengths = lengths
        self.ends = lengths.cumsum()
        self.starts = self.ends - lengths
        self.size = int(self.ends[-1])

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """One value for each sample, repeated for each of its tokens."""
        return values.repeat(self.lengths)

    @cached_property
    def indices(self) -> Ints:
        return np.arange(self.size)

    def cells(self, firsts: Ints) -> Ints:
        """Each token's index in another array, where the samples start at `firsts`."""
        cells: Ints = self.spread(firsts - self.starts)
        cells += self.indices
        return cells

    def held(self, values: Ints, at: Ints) -> Ints:
        """For each token, the value at the latest of the sorted indices `at`, which start at 0."""
        return values.repeat(np.diff(at, append=self.size))


def grouped(keys: Ints, *, bound: int) -> Ints:
    """The indices in the order of their keys, and rising among equal keys."""
    # numpy sorts integers of up to 16 bits in linear time.
    return keys.astype(np.min_scalar_type(bound)).argsort(kind="stable")


def previous_occurrences(keys: Ints, *, bound: int) -> Ints:
    """For each key, the latest earlier index that holds the same, or -1."""
    order = grouped(keys, bound=bound)
    in_order = keys.take(order)
    previous = np.empty_like(order)
    previous[order[1:]] = order[:-1]
    previous[order[np.flatnonzero(in_order[1:] != in_order[:-1]) + 1]] = -1
    previous[order[0]] = -1
    return previous


def latest_matches(keys: Ints, queries: Ints, *, bound: int) -> Ints:
    """For each query, the latest earlier index whose key equals it, or -1."""
    # Sorted as one series of events, query i and then key i, each query follows its matches.
    events = np.stack([queries, keys], axis=1).ravel()
    order = grouped(events, bound=bound)
    latest = order.take(np.maximum.accumulate((order & 1) * np.arange(len(order))))
    found = np.empty_like(order)
    found[order] = latest
    found = found[::2]
    matches: Ints = np.where((found & 1 == 1) & (events.take(found) == queries), found >> 1, -1)
    return matches
