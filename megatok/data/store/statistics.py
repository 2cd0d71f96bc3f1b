"""What a dataset holds: how long its documents are, how they end, and how much is trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.store.datasets import Dataset
from megatok.data.store.pairs import Pair
from megatok.io.urls import is_remote

_DOCUMENTS_AT_ONCE, _SAMPLES_AT_ONCE = 1 << 17, 1 << 8


@dataclass
class Statistics:
    empty_documents: int = 0
    longest: int = 0
    histogram: dict[int, int] = field(default_factory=dict)
    """Documents by length: the key is a power of two, and counts from itself up to the next."""
    bos_rate: float | None = None
    eod_rate: float | None = None


class Trained(NamedTuple):
    tokens: int
    untrained_samples: int


def statistics_of(dataset: Dataset, *, bos: int | None, eod: int | None) -> Statistics:
    """The rates are shares of the documents that are not empty.

    At a URL there are none, since they would take a download of the whole dataset.
    """
    if is_remote(dataset.name):
        bos = eod = None
    found, buckets = Statistics(), np.zeros(64, np.int64)
    with_bos = with_eod = 0
    for pair in dataset.pairs:
        pair.sections.check()
        for starts in _document_starts(pair):
            lengths = np.diff(starts)
            filled = lengths > 0
            found.empty_documents += int(np.count_nonzero(~filled))
            found.longest = max(found.longest, int(lengths.max()))
            buckets += np.bincount(np.frexp(lengths[filled])[1] - 1, minlength=len(buckets))
            with_bos += _count(pair, starts[:-1][filled], bos)
            with_eod += _count(pair, starts[1:][filled] - 1, eod)
    if total := int(buckets.sum()):
        used = np.flatnonzero(buckets).tolist()
        found.histogram = {2**power: int(buckets[power]) for power in range(used[0], used[-1] + 1)}
        found.bos_rate = None if bos is None else with_bos / total
        found.eod_rate = None if eod is None else with_eod / total
    return found


def trained_in(masks: Sequence[Pair]) -> Trained:
    """A sample's first token does not count: nothing comes before it to predict it from."""
    tokens = untrained_samples = 0
    for pair in masks:
        mask, all_lengths, done = pair.sections.tokens, pair.sections.lengths.whole(), 0
        for first in range(0, pair.sequences, _SAMPLES_AT_ONCE):
            lengths = all_lengths[first : first + _SAMPLES_AT_ONCE].astype(np.int64)
            lengths = lengths[lengths > 0]
            starts = np.cumsum(lengths) - lengths
            is_trained = mask.read(done, done + int(lengths.sum())) != 0
            is_trained[starts] = False
            tokens += int(np.count_nonzero(is_trained))
            untrained_samples += int(np.count_nonzero(~np.logical_or.reduceat(is_trained, starts)))
            done += len(is_trained)
    return Trained(tokens, untrained_samples)


def _document_starts(pair: Pair) -> Iterator[NDArray[np.int64]]:
    """For some documents at a time: the first token of each, and then the end of the last."""
    sections = pair.sections
    offsets, document_index = sections.offsets.whole(), sections.document_index.whole()
    for first in range(0, pair.documents, _DOCUMENTS_AT_ONCE):
        boundaries = document_index[first : first + _DOCUMENTS_AT_ONCE + 1]
        starts = np.full(len(boundaries), pair.tokens)
        inside = boundaries < pair.sequences
        starts[inside] = offsets[boundaries[inside]] // sections.tokens.dtype.itemsize
        yield starts


def _count(pair: Pair, positions: NDArray[np.int64], token: int | None) -> int:
    if token is None:
        return 0
    return int(np.count_nonzero(pair.sections.tokens.whole()[positions] == token))
