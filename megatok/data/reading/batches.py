"""Batches of records, each of which knows the file and the line or row that it came from."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress
from operator import not_
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.options import Reading
from megatok.errors import RecordError
from megatok.tokenizer.engines.texts import Texts

Record = dict[str, Any]
Result = TypeVar("Result")

_NO_FIELDS: Record = {}


class Extent(NamedTuple):
    """Consecutive lines or rows of one share."""

    share: Share
    unit: str
    before: int
    count: int  # type: ignore[assignment]
    counted_from: int = 0
    """The byte from which `before` counts. Only reading up to it tells how many lines precede."""


class BadRecord(NamedTuple):
    share: Share
    unit: str
    number: int
    counted_from: int
    cause: str

    def in_whole_file(self, lines_before: int) -> "BadRecord":
        return self._replace(number=self.number + lines_before, counted_from=0)

    def __str__(self) -> str:
        after = f" after byte {self.counted_from:,}" if self.counted_from else ""
        return f"{self.share.file}, {self.unit} {self.number}{after}: {self.cause.rstrip('.')}."


@dataclass(kw_only=True)
class Segment(ABC):
    """Consecutive lines or rows of a file, read but not yet parsed. It pickles."""

    unit: ClassVar[str] = "line"
    size: int
    """In bytes, after decompression."""
    before: int | None = None
    """The number of rows before it, where a file's footer tells."""
    member: InputFile | None = None
    """The file in an archive that it is from."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def parse_into(self, batch: "Batch", first: int, reading: Reading) -> None:
        """Add its records, good or bad, at the positions from `first` on."""

    def fields_of(self, index: int) -> list[str] | None:
        """All fields of one record, if parsing leaves out those that no option names."""
        return None

    @property
    def ends_overlong(self) -> bool:
        """Whether reading broke off in a record that is over the limit."""
        return False


@dataclass
class Batch:
    """A position counts the lines or rows of all its extents, from 0."""

    extents: list[Extent]
    segments: Sequence[Segment] = ()
    size: int = 0
    stored_bytes: int = 0
    """How much of the input, as it is stored, it stands for."""
    records: list[Record] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    texts_apart: dict[int, dict[str, Texts]] = field(default_factory=dict)
    """By the position at which they start, runs of texts that were left out of their records."""
    bad: dict[int, str] = field(default_factory=dict)
    """Why the record at a position was left out."""
    filtered: int = 0
    notes: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.starts = [0, *accumulate(extent.count for extent in self.extents)]

    @property
    def records_read(self) -> int:
        return len(self.records) + len(self.bad) + self.filtered

    def add(self, position: int, record: Record) -> None:
        self.positions.append(position)
        self.records.append(record)

    def add_all(self, first: int, records: list[Record]) -> None:
        """The records of consecutive positions."""
        self.positions += range(first, first + len(records))
        self.records += records

    def add_texts(self, first: int, texts: dict[str, Texts], records: list[Record] | None) -> None:
        """The same, with texts apart by field. `records` has the other fields, if any is used."""
        self.texts_apart[first] = texts
        self.add_all(first, records or [_NO_FIELDS] * len(next(iter(texts.values()))))

    def split_off(self, is_taken: Sequence[bool]) -> "Batch":
        """Move some records into a new batch."""
        taken = Batch(self.extents, self.segments, texts_apart=self.texts_apart)
        taken.records = list(compress(self.records, is_taken))
        taken.positions = list(compress(self.positions, is_taken))
        if taken.records:
            stays = list(map(not_, is_taken))
            self.records = list(compress(self.records, stays))
            self.positions = list(compress(self.positions, stays))
        return taken

    def reject(self, causes: Mapping[int, str]) -> None:
        """The records with these indices become bad ones."""
        if causes:
            self.bad.update({self.positions[index]: cause for index, cause in causes.items()})
            self.split_off([index in causes for index in range(len(self.records))])

    def map(
        self, function: Callable[[Any], Result], values: Sequence[Any] | None = None
    ) -> list[Result]:
        """Its result for each record, or for each one's entry in `values`.

        A record for which it raises RecordError becomes a bad one, and has no result.
        """
        results, causes = [], {}
        for index, value in enumerate(self.records if values is None else values):
            try:
                results.append(function(value))
            except RecordError as error:
                causes[index] = str(error)
        self.reject(causes)
        return results

    def origins(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each record, the index of its extent, and its line or row, counted from 1."""
        starts, is_whole = np.array(self.starts, np.int64), len(self.positions) == self.starts[-1]
        positions = np.arange(starts[-1]) if is_whole else np.array(self.positions, np.int64)
        which = np.searchsorted(starts, positions, side="right").astype(np.int64) - 1
        before = np.array([extent.before for extent in self.extents], np.int64)
        return which, positions - starts[which] + before[which] + 1

    def bad_records(self) -> list[BadRecord]:
        found = []
        for position, cause in sorted(self.bad.items()):
            which, index = self._locate(position)
            share, unit, before, _, counted_from = self.extents[which]
            found.append(BadRecord(share, unit, before + index + 1, counted_from, cause))
        return found

    def fields_at(self, position: int) -> list[str] | None:
        which, index = self._locate(position)
        return self.segments[which].fields_of(index)

    def _locate(self, position: int) -> tuple[int, int]:
        which = bisect_right(self.starts, position) - 1
        return which, position - self.starts[which]


def too_long(reading: Reading) -> str:
    return (
        f"the record is over {reading.max_document_bytes:,} bytes. "
        "Split it, as --separator does a text file, or raise --max-document-bytes"
    )


def not_utf8(
    error: UnicodeDecodeError,
    remedy: str = "If the file is in another encoding, name it, as in --encoding cp1252",
) -> str:
    return f"the byte 0x{error.object[error.start]:02X} is not UTF-8. {remedy}"
