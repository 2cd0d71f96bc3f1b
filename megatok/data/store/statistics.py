"""What a dataset holds: how long its documents are, and how they begin and end."""

from dataclasses import dataclass, field

import numpy as np

from megatok.data.store.indexed import CHUNK_ITEMS, IndexedReader


@dataclass
class Statistics:
    empty_documents: int = 0
    longest: int = 0
    histogram: dict[int, int] = field(default_factory=dict)
    """Documents by length: the key is a power of two, and counts from itself up to the next."""
    bos_rate: float | None = None
    eod_rate: float | None = None


def statistics_of(reader: IndexedReader, *, bos: int | None, eod: int | None) -> Statistics:
    """The rates are shares of the documents that are not empty."""
    found, buckets = Statistics(), np.zeros(64, np.int64)
    with_bos = with_eod = 0
    for first in range(0, len(reader.document_index) - 1, CHUNK_ITEMS):
        boundaries = reader.document_index[first : first + CHUNK_ITEMS + 1]
        starts = np.full(len(boundaries), len(reader.tokens))
        inside = boundaries < len(reader)
        starts[inside] = reader.offsets[boundaries[inside]] // reader.dtype.itemsize
        lengths = np.diff(starts)
        filled = lengths > 0
        found.empty_documents += int(np.count_nonzero(~filled))
        found.longest = max(found.longest, int(lengths.max()))
        buckets += np.bincount(np.frexp(lengths[filled])[1] - 1, minlength=len(buckets))
        with_bos += int(np.count_nonzero(reader.tokens[starts[:-1][filled]] == bos))
        with_eod += int(np.count_nonzero(reader.tokens[starts[1:][filled] - 1] == eod))
    if total := int(buckets.sum()):
        used = np.flatnonzero(buckets).tolist()
        found.histogram = {2**power: int(buckets[power]) for power in range(used[0], used[-1] + 1)}
        found.bos_rate = None if bos is None else with_bos / total
        found.eod_rate = None if eod is None else with_eod / total
    return found
