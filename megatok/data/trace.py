"""Which documents a Megatron job's samples held, from the index cache that the job left.

For each GPTDataset, the cache has a description and three arrays:

    document_index   the data's sequences in the order of training, epoch after epoch
    sample_index     where each sample starts: a place in document_index, and an offset in tokens
    shuffle_index    the order in which the samples are given out

For the packed rows of an --sft job, `sequence_index` has the data's sequences row after row, and
`row_index` where each row starts in that.

For a blend, it has a description that holds those of its datasets, and two arrays that give each
of its samples a dataset and a sample of that.
"""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.store.reader import IndexedReader
from megatok.errors import ConfigError, FileError, MismatchError, library_failure
from megatok.io.files import parse_json, read_bytes

logger = logging.getLogger("megatok")

SPLITS = ("train", "valid", "test")
_DESCRIPTION = re.compile(r"(?P<stem>[0-9a-f]{32}-\w+-(?P<split>\w+))-description\.txt")
_DEFAULT_CACHE = "cache/GPTDataset_indices"  # under a dataset's prefix, without --data-cache-path
_OPEN_DATASETS = 32  # each holds up to seven file descriptors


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


@dataclass(frozen=True)
class _Entry:
    """A dataset or a blend in the cache."""

    stem: Path
    """How the names of its files begin."""
    description: dict[str, Any]

    def array(self, name: str) -> NDArray[Any]:
        file = f"{self.stem}-{name}.npy"
        with library_failure(FileError, f"Cannot read {file}", "Give the job's whole cache."):
            array: NDArray[Any] = np.load(file, mmap_mode="r", allow_pickle=False)
        return array

    def members(self) -> list["_Entry"]:
        """A blend's datasets. Megatron names their files by the MD5 of their descriptions."""
        members = []
        for description in self.description.get("datasets", ()):
            text = json.dumps(description, indent=4).encode()
            digest = hashlib.md5(text, usedforsecurity=False).hexdigest()
            name = f"{digest}-{description['class']}-{description['index_split']}"
            members.append(_Entry(self.stem.with_name(name), description))
        return members

    def __str__(self) -> str:
        file = Path(f"{self.stem}-description.txt")
        first, *others = (each.description for each in self.members() or [self])
        more = f" and {len(others)} more" if others else ""
        return (
            f"{file} (made {datetime.fromtimestamp(file.stat().st_mtime):%Y-%m-%d %H:%M}; "
            f"{first.get('dataset_path')}{more}; seed {first.get('random_seed')}, "
            f"sequence length {first.get('sequence_length')}, "
            f"{self.description.get('size') or first.get('num_samples')} samples)"
        )


class JobSamples:
    """The samples of one split of a job, in the order in which its data loader takes them.

    `cache` is the job's `--data-cache-path`, or a description file in it if jobs have shared it.
    """

    def __init__(self, cache: Path, *, split: str = "train") -> None:
        with library_failure(FileError, f"Cannot read the cache {cache}", "Check the path."):
            top = _top_entry(cache, split)
            members = top.members() or [top]
            kinds = list(map(_kind_of, members))
        self._dataset = lru_cache(_OPEN_DATASETS)(lambda n: kinds[n](members[n]))
        self._blend = None
        if "datasets" in top.description:
            self._blend = (top.array("dataset_index"), top.array("dataset_sample_index"))

    def __len__(self) -> int:
        return len(self._blend[0] if self._blend else self._dataset(0))

    def __getitem__(self, sample: int) -> TracedSample:
        if self._blend is None:
            return self._dataset(0)[sample]
        datasets, samples = self._blend
        return self._dataset(int(datasets[sample]))[int(samples[sample])]


class _Samples(ABC):
    """The samples of one dataset."""

    def __init__(self, entry: _Entry) -> None:
        self._entry, self._shuffle = entry, entry.array("shuffle_index")
        self._length: int = entry.description["sequence_length"]
        prefix = entry.description["dataset_path"]
        try:
            self._reader = IndexedReader(prefix)
        except FileError as error:
            raise FileError(
                f"The job read {prefix}, which does not open here: {error} If that path is "
                "relative, run this in the folder where the job ran."
            ) from error

    def __len__(self) -> int:
        return len(self._shuffle)

    def __getitem__(self, sample: int) -> TracedSample:
        with suppress(IndexError):
            place = int(self._shuffle[sample])
            excerpts = [each for each in self._excerpts(place) if len(each.ids)]
            if self._can_hold(place, sum(len(each.ids) for each in excerpts)):
                return TracedSample(self._reader, excerpts)
        raise MismatchError(
            f"{self._reader.prefix} does not fit the index in {self._entry.stem.parent}: the data "
            "has changed since that was built. Put back the data that the job read."
        )

    @abstractmethod
    def _excerpts(self, place: int) -> Iterator[Excerpt]:
        """Those of a sample, by its number before shuffling."""

    @abstractmethod
    def _can_hold(self, place: int, tokens: int) -> bool: ...

    def _excerpt(self, sequence: int, start: int = 0, stop: int | None = None) -> Excerpt:
        reader = self._reader
        document = reader.document_of(sequence)
        before = reader.offsets[sequence] - reader.offsets[reader.document_index[document]]
        position = int(before) // reader.dtype.itemsize + start
        return Excerpt(document, position, reader[sequence][start:stop])


class _GPTSamples(_Samples):
    def __init__(self, entry: _Entry) -> None:
        super().__init__(entry)
        self._sequences, self._starts = entry.array("document_index"), entry.array("sample_index")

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
    def __init__(self, entry: _Entry) -> None:
        super().__init__(entry)
        self._sequences, self._starts = entry.array("sequence_index"), entry.array("row_index")

    def _excerpts(self, place: int) -> Iterator[Excerpt]:
        masks = self._reader.mask
        for sequence in self._sequences[self._starts[place] : self._starts[place + 1]].tolist():
            yield self._excerpt(sequence)._replace(mask=masks[sequence] if masks else None)

    def _can_hold(self, place: int, tokens: int) -> bool:
        return tokens <= self._length


_KINDS: dict[str, Callable[[_Entry], _Samples]] = {
    "GPTDataset": _GPTSamples,
    "PackedSFTDataset": _PackedSamples,
}


def _top_entry(cache: Path, split: str) -> _Entry:
    """The one dataset or blend of this split that is not itself in a blend."""
    if cache.is_file():
        return _entry(cache)
    if (cache / _DEFAULT_CACHE).is_dir():
        cache /= _DEFAULT_CACHE
    if cache.absolute().match(_DEFAULT_CACHE):
        logger.warning(
            "This is the index of a job without --data-cache-path. It gives the job's order only "
            "if that had this one dataset, and no weight: the order of a blend was not saved."
        )
    named = filter(None, (_DESCRIPTION.fullmatch(path.name) for path in cache.iterdir()))
    entries = [_entry(cache / name[0]) for name in named if name["split"] == split]
    blended = {member.stem for entry in entries for member in entry.members()}
    tops = [entry for entry in entries if entry.stem not in blended]
    if not tops:
        raise FileError(
            f"{cache} holds no index of a {split} split. Give the job's --data-cache-path."
        )
    if len(tops) > 1:
        listed = "".join(f"\n  {line}" for line in sorted(map(str, tops)))
        raise ConfigError(
            f"{cache} holds the indexes of {len(tops)} jobs. Give the file of yours:{listed}"
        )
    return tops[0]


def _entry(file: Path) -> _Entry:
    name = _DESCRIPTION.fullmatch(file.name)
    if name is None:
        raise FileError(f"{file} is no description. Give the job's --data-cache-path.")
    description = parse_json(read_bytes(file), dict[str, Any], source=str(file))
    return _Entry(file.with_name(name["stem"]), description)


def _kind_of(entry: _Entry) -> Callable[[_Entry], _Samples]:
    kind = entry.description["class"]
    if kind not in _KINDS or not entry.description["dataset_path"]:
        raise ConfigError(
            f"This job's samples come from a {kind}. Only those of a {' or a '.join(_KINDS)}, "
            "alone or in a blend, can be traced."
        )
    return _KINDS[kind]
