"""The X.sources beside a pair: each document's file, its line or row, and its kept fields.

The file is a series of blocks and then a table, and `zstd -dc` turns it into JSON Lines:

    block   a zstd frame that holds one JSON line, a list of `_StoredRun`s
    table   a skippable zstd frame: for each block its documents and its bytes, as uint64;
            then the number of blocks as uint64, the format as uint32, and "MTSOURCE"

A block of no bytes stands for documents whose source is unknown. Joining two files copies their
blocks as they are, and a look-up decompresses one block.
"""

import bisect
import json
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatok.data.store.manifest import LineRange
from megatok.errors import FileError
from megatok.io import storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1
OUTLINE_FIELD = "megatok_outline"  # ours, stored among a document's kept fields
TABLE_ROW = struct.Struct("<QQ")
_SKIPPABLE_FRAME, _SKIPPABLE_MAGIC = struct.Struct("<II"), 0x184D2A50
_FOOTER, _MAGIC = struct.Struct("<QI8s"), b"MTSOURCE"
_MAX_BLOCK_BYTES = 1 << 30


class SourceRun(NamedTuple):
    """Consecutive documents from one file."""

    file: str
    unit: str | None
    numbers: Sequence[int] | NDArray[np.int64]
    """Each document's line, row or other `unit`, from 1."""
    fields: list[dict[str, Any]] | None = None
    start: int = 0
    """The byte from which lines are counted. A worker does not read what comes before its range."""
    file_bytes: int | None = None


@dataclass(frozen=True)
class Source:
    """Where a document came from."""

    file: str
    unit: str | None
    """"line", "row" or "record"."""
    number: int
    """From 1."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Those that `--keep-fields` named."""
    after_byte: int = 0
    """If not 0, lines count from this byte, as the dataset with those before is not at hand."""

    def __str__(self) -> str:
        if self.unit is None:
            return self.file
        after = f" after byte {self.after_byte}" if self.after_byte else ""
        return f"{self.file}, {self.unit} {self.number}{after}"


class _StoredRun(msgspec.Struct, omit_defaults=True):
    file: str
    steps: list[int]
    """The first number, then each one's distance from the last. Nearly all are 1, and compress."""
    unit: str | None = None
    fields: list[dict[str, Any]] | None = None
    start: int = 0
    file_bytes: int | None = None


def encode_block(runs: Sequence[SourceRun]) -> bytes:
    stored = [
        _StoredRun(
            run.file,
            np.diff(run.numbers, prepend=0).tolist(),
            run.unit,
            _spelled(run.fields) if run.fields else None,
            run.start,
            run.file_bytes if run.start else None,
        )
        for run in runs
        if len(run.numbers)
    ]
    line = msgspec.json.encode(stored) + b"\n"
    return zstd.compress(line, options={zstd.CompressionParameter.checksum_flag: 1})


def _spelled(fields: list[dict[str, Any]]) -> Any:
    try:
        return msgspec.Raw(msgspec.json.encode(fields))
    except UnicodeEncodeError:  # a lone surrogate, which only the slower encoder keeps
        return msgspec.Raw(json.dumps(fields, separators=(",", ":")))


def encode_table(rows: Iterable[bytes], blocks: int) -> Iterator[bytes]:
    yield _SKIPPABLE_FRAME.pack(_SKIPPABLE_MAGIC, blocks * TABLE_ROW.size + _FOOTER.size)
    yield from rows
    yield _FOOTER.pack(blocks, FORMAT, _MAGIC)


class LineCounter:
    """Adds up the lines of a file's ranges, to count a line from the top of its file."""

    def __init__(self) -> None:
        self._ending_at: dict[tuple[str, int | None, int], LineRange | None] = {}
        self._known: dict[tuple[str, int | None, int], int] = {}

    def add(self, ranges: Iterable[LineRange]) -> None:
        for each in ranges:
            end = (each.file, each.file_bytes, each.stop)
            if each.start == each.stop:
                continue
            known = self._ending_at.setdefault(end, each)
            if known and known.start == each.start and known.lines != each.lines:
                self._ending_at[end] = None  # two versions of the file, so neither can be trusted

    def lines_before(
        self,
        file: str,
        file_bytes: int | None,
        byte: int,
        count: Callable[[str, int], int] | None = None,
    ) -> int | None:
        """None if no known range holds some of them, unless `count` can read the file for those."""
        lines, reached = 0, byte
        while reached and (file, file_bytes, reached) not in self._known:
            if earlier := self._ending_at.get((file, file_bytes, reached)):
                lines, reached = lines + earlier.lines, earlier.start
            elif count:
                self._known[file, file_bytes, reached] = count(file, reached)
            else:
                return None
        lines += self._known.get((file, file_bytes, reached), 0)
        self._known[file, file_bytes, byte] = lines
        return lines


class SourcesFile:
    """An X.sources, open for look-ups. `table` is a row of documents and bytes for each block."""

    def __init__(self, file: str, documents: int) -> None:
        self.file = file
        size = storage.size(file) or 0
        if size < _SKIPPABLE_FRAME.size + _FOOTER.size:
            raise self._damaged("it is missing or cut short")
        table_end = size - _FOOTER.size
        blocks, version, magic = _FOOTER.unpack(storage.read(file, table_end, size))
        if magic == _MAGIC and version > FORMAT:
            raise FileError(
                f"{file} has format version {version}, and this megatok reads versions 1 to "
                f"{FORMAT}. Upgrade megatok."
            )
        table_start = table_end - blocks * TABLE_ROW.size
        self.block_bytes: int = table_start - _SKIPPABLE_FRAME.size
        if magic != _MAGIC or self.block_bytes < 0:
            raise self._damaged("it does not end in its table")
        content = storage.read(file, table_start, table_end)
        self.table = np.frombuffer(content, "<i8").reshape(-1, 2)
        self._starts = np.vstack([[0, 0], self.table.cumsum(axis=0)])
        if np.any(self.table < 0) or self._starts[-1].tolist() != [documents, self.block_bytes]:
            raise self._damaged(f"its table is not one of {documents:,} documents")
        self._open_block: tuple[int, list[SourceRun], list[int]] = (-1, [], [])

    def source(self, document: int, lines_before: Callable[..., int | None]) -> Source | None:
        """`lines_before` takes the arguments of `LineCounter`'s."""
        (run,) = self.runs(document, document + 1, lines_before)
        if isinstance(run, int):
            return None
        stored = run.fields[0] if run.fields else {}
        fields = {name: value for name, value in stored.items() if name != OUTLINE_FIELD}
        return Source(run.file, run.unit, int(run.numbers[0]), fields, after_byte=run.start)

    def runs(
        self, first: int, stop: int, lines_before: Callable[..., int | None]
    ) -> Iterator[SourceRun | int]:
        """Of those documents, with lines counted from the top where `lines_before` can tell.

        A number stands for so many documents without a source.
        """
        while first < stop:
            block = int(np.searchsorted(self._starts[:, 0], first, side="right")) - 1
            if not self.table[block, 1]:
                count = min(stop, int(self._starts[block + 1, 0])) - first
                yield count
            else:
                run, start = self._run_at(block, first)
                part = slice(first - start, stop - start)
                run = run._replace(
                    numbers=run.numbers[part], fields=run.fields and run.fields[part]
                )
                before = lines_before(run.file, run.file_bytes, run.start) if run.start else None
                if before is not None:
                    run = run._replace(numbers=np.add(run.numbers, before), start=0)
                count = len(run.numbers)
                yield run
            first += count

    def _run_at(self, block: int, document: int) -> tuple[SourceRun, int]:
        """The run that holds a document, and the number of that run's first one."""
        if self._open_block[0] != block:
            runs, first = self._decode(block), int(self._starts[block, 0])
            starts = accumulate((len(run.numbers) for run in runs), initial=first)
            self._open_block = (block, runs, list(starts))
        _, runs, firsts = self._open_block
        place = bisect.bisect_right(firsts, document) - 1
        return runs[place], firsts[place]

    def _decode(self, block: int) -> list[SourceRun]:
        frame = storage.read(self.file, *self._starts[block : block + 2, 1].tolist())
        try:
            line = zstd.ZstdDecompressor().decompress(frame, max_length=_MAX_BLOCK_BYTES)
            runs = msgspec.convert(json.loads(line), list[_StoredRun])
        except (zstd.ZstdError, ValueError, RecursionError) as error:
            raise self._damaged(f"its block {block} cannot be read") from error
        if sum(len(run.steps) for run in runs) != self.table[block, 0] or any(
            run.fields and len(run.fields) != len(run.steps) for run in runs
        ):
            raise self._damaged(f"its block {block} has the wrong number of documents")
        return [
            SourceRun(
                run.file, run.unit, np.cumsum(run.steps), run.fields, run.start, run.file_bytes
            )
            for run in runs
        ]

    def _damaged(self, what: str) -> FileError:
        return FileError(f"{self.file} is damaged: {what}. Copy it again, or delete it.")
