"""The documents in each sample of a run."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from numpy.typing import NDArray

from megatok.data.blends.snapshot import Snapshot
from megatok.data.store.datasets import Dataset, open_dataset
from megatok.data.store.reader import IndexedReader
from megatok.data.trace.index_cache import CachedIndex
from megatok.data.trace.runs import Found
from megatok.errors import ConfigError, FileError, MismatchError, library_failure

SPLITS = ("train", "valid", "test")
_OPEN_DATASETS = 128  # each maps its index and lists its parts


class Excerpt(NamedTuple):
    """The tokens that a sample takes from one sequence of a document."""

    document: int
    start: int
    """Their position in the document."""
    ids: NDArray[Any]
    mask: NDArray[Any] | None = None


class TracedSample(NamedTuple):
    reader: IndexedReader
    excerpts: list[Excerpt]
    """Laid end to end: the sample's tokens and its last label, or a packed row's real tokens."""


class RunSamples:
    """The samples of a run, by their numbers in the whole job."""

    def __init__(self, found: Found) -> None:
        top, self._start = found.open_index(), found.run.index_start
        remedy = "Give the job's --data-cache-path."
        with library_failure(FileError, f"Cannot read {top.description_file}", remedy):
            members = top.members()
            kinds = list(map(_kind_of, members))
        self._dataset = lru_cache(_OPEN_DATASETS)(lambda n: kinds[n](members[n], found))
        self._blend = None
        if top.is_blend:
            self._blend = (top.array("dataset_index"), top.array("dataset_sample_index"))

    def __getitem__(self, sample: int) -> TracedSample:
        sample -= self._start
        size = len(self._blend[0] if self._blend else self._dataset(0))
        if sample >= size:
            raise ConfigError(
                f"This asks for sample {sample:,}, but the job had {size:,}, counted from 0. Check "
                "the iteration and the global batch size."
            )
        if self._blend is None:
            return self._dataset(0)[sample]
        datasets, samples = self._blend
        return self._dataset(int(datasets[sample]))[int(samples[sample])]


class _DataToday:
    """The dataset that a job read some or all parts of, with today's numbers of its documents."""

    def __init__(self, named: str, found: Found) -> None:
        then = found.snapshot(named) if found.run.data else None
        dataset = _opened(then.name if then else named)
        self.reader = IndexedReader(dataset)
        self._firsts_then, self._firsts_today = [0], [0]
        if then is None:
            return
        today = Snapshot.of(dataset)
        try:
            parts = [part for part in then.within(today).parts if part.ids.sequences]
        except MismatchError as error:
            raise MismatchError(
                f"The data has changed since the job ran: {error}. Put back the data that it read."
            ) from error
        firsts = accumulate((part.ids.sequences for part in today.parts), initial=0)
        first_of = {part.name: first for part, first in zip(today.parts, firsts, strict=False)}
        self._firsts_then = list(accumulate((part.ids.sequences for part in parts), initial=0))
        self._firsts_today = [first_of[part.name] for part in parts]

    def sequence(self, in_job: int) -> int:
        part = bisect_right(self._firsts_then, in_job) - 1
        return self._firsts_today[part] + in_job - self._firsts_then[part]


def _opened(name: str) -> Dataset:
    try:
        return open_dataset(name)
    except FileError as error:
        raise FileError(
            f"The job read {name}, which does not open here: {error} If that path is relative, "
            "run this in the folder where the job ran."
        ) from error


class _Samples(ABC):
    """The samples of one dataset."""

    def __init__(self, index: CachedIndex, found: Found) -> None:
        self._index, self._shuffle = index, index.array("shuffle_index")
        self._length: int = index.description["sequence_length"]
        self._data = _DataToday(index.description["dataset_path"], found)
        self._reader = self._data.reader

    def __len__(self) -> int:
        return len(self._shuffle)

    def __getitem__(self, sample: int) -> TracedSample:
        with suppress(IndexError):
            place = int(self._shuffle[sample])
            excerpts = [each for each in self._excerpts(place) if len(each.ids)]
            if self._can_hold(place, sum(len(each.ids) for each in excerpts)):
                return TracedSample(self._reader, excerpts)
        raise MismatchError(
            f"{self._reader.prefix} does not fit the index in {self._index.stem.parent}: the data "
            "has changed since that was built. Put back the data that the job read."
        )

    @abstractmethod
    def _excerpts(self, place: int) -> Iterator[Excerpt]:
        """Those of a sample, by its number before shuffling."""

    @abstractmethod
    def _can_hold(self, place: int, tokens: int) -> bool: ...

    def _excerpt(self, in_job: int, start: int = 0, stop: int | None = None) -> Excerpt:
        sequence = self._data.sequence(in_job)
        document, position = self._reader.place_of(sequence)
        return Excerpt(document, position + start, self._reader[sequence][start:stop])


class _GPTSamples(_Samples):
    def __init__(self, index: CachedIndex, found: Found) -> None:
        super().__init__(index, found)
        self._sequences, self._starts = index.array("document_index"), index.array("sample_index")

    def _excerpts(self, place: int) -> Iterator[Excerpt]:
        (first, first_offset), (last, last_offset) = self._starts[[place, place + 1]].tolist()
        for position in range(first, last + 1):
            start = first_offset if position == first else 0
            stop = last_offset + 1 if position == last else None
            yield self._excerpt(int(self._sequences[position]), start, stop)

    def _can_hold(self, place: int, tokens: int) -> bool:
        """Megatron can be told to leave out the last label, and to keep a short last sample."""
        is_last = place + 2 == len(self._starts)
        return tokens <= self._length + 1 and (tokens >= self._length or is_last)


class _PackedSamples(_Samples):
    def __init__(self, index: CachedIndex, found: Found) -> None:
        super().__init__(index, found)
        self._sequences, self._starts = index.array("sequence_index"), index.array("row_index")

    def _excerpts(self, place: int) -> Iterator[Excerpt]:
        masks = self._reader.mask
        for in_job in self._sequences[self._starts[place] : self._starts[place + 1]].tolist():
            mask = masks[self._data.sequence(in_job)] if masks else None
            yield self._excerpt(in_job)._replace(mask=mask)

    def _can_hold(self, place: int, tokens: int) -> bool:
        return tokens <= self._length


_Kind = Callable[[CachedIndex, Found], _Samples]
_KINDS: dict[str, _Kind] = {
    "GPTDataset": _GPTSamples,
    "GPTFIMDataset": _GPTSamples,  # it takes the same tokens, and then rearranges some
    "PackedSFTDataset": _PackedSamples,
}


def _kind_of(index: CachedIndex) -> _Kind:
    kind = index.description["class"]
    if kind not in _KINDS or not index.description["dataset_path"]:
        raise ConfigError(
            f"This job's samples come from a {kind}. Only those of a {' or a '.join(_KINDS)}, "
            "alone or in a blend, can be traced."
        )
    return _KINDS[kind]
