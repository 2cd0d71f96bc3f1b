"""From shares of input files to batches of records."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import BinaryIO

import msgspec

from megatok.data.reading import selection, streams
from megatok.data.reading.batches import BadRecord, Batch, Extent, Segment, too_long
from megatok.data.reading.data_files import ARCHIVE_SUFFIXES, format_by_name
from megatok.data.reading.input_files import Bundle, InputFile, Share
from megatok.data.reading.json_records import (
    Lines,
    cut_lines,
    cut_values,
    line_range,
    with_blocks_joined,
)
from megatok.data.reading.options import Reading
from megatok.data.reading.spreadsheets import cut_rows
from megatok.data.reading.stored.documents import cut_documents
from megatok.data.reading.stored.files import StoredFile
from megatok.data.reading.texts import cut_text, read_bundle
from megatok.errors import ConfigError, RecordError

logger = logging.getLogger("megatok")

_STARTS_AS_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_PRETTY_PRINTED = re.compile(rb'\s*\{[ \t]*[\r\n]+\s*"')
_ARROW_FILE, _ARROW_STREAM, _PARQUET = b"ARROW1\0\0", b"\xff\xff\xff\xff", b"PAR1\x15"
_MAX_BATCH_SEGMENTS = 1 << 12


def shares_of(files: Sequence[InputFile], shard: tuple[int, int] | None = None) -> list[Share]:
    """Shard I of N takes the I-th N-th of all bytes, as nearly as the formats allow."""
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise ConfigError(f"There is no shard {index}/{count}. Give I/N with I from 0 to N - 1.")
    if shard and any(file.size is None for file in files):
        raise ConfigError("A pipe cannot be divided into shards. Name files, or drop --shard.")
    sizes = [len(Share.whole(file).bytes) for file in files]
    first, stop = (sum(sizes) * part // count for part in (index, index + 1))
    found, start = [], 0
    for file, size in zip(files, sizes, strict=True):
        if share := range(max(first - start, 0), min(stop - start, size)):
            found.append(Share(file, share))
        start += size
    return found


def divide(share: Share, part_bytes: int, reading: Reading) -> list[Share]:
    """The share in ranges of about `part_bytes`, if its file can be read from the middle."""
    file, whole = share
    if len(whole) <= part_bytes or isinstance(file, Bundle) or _is_named_as_archive(file):
        return [share]
    count = -(-len(whole) // part_bytes)
    if isinstance(file, StoredFile):
        return _cut_at(share, _even_cuts(whole, count))
    with file.open() as raw:
        content = _Content(file, raw, reading)
        if not (content.is_divisible and file.has_ranges):
            return [share]
        cuts = _even_cuts(whole, count)
        if content.format == "parquet":
            from megatok.data.reading.arrow import tables

            groups = tables.row_groups(tables.open_parquet(raw), share)
            slots = [(group.middle - whole.start) * count // len(whole) for group in groups]
            cuts = [
                groups[at].bytes.start for at in range(1, len(groups)) if slots[at] > slots[at - 1]
            ]
    return _cut_at(share, cuts)


def _even_cuts(whole: range, count: int) -> list[int]:
    return [whole.start + len(whole) * number // count for number in range(1, count)]


def _cut_at(share: Share, cuts: Sequence[int]) -> list[Share]:
    edges = sorted({share.bytes.start, *cuts, share.bytes.stop})
    return [Share(share.file, range(start, stop)) for start, stop in pairwise(edges)]


@dataclass
class RawBatch:
    """What has been read of a batch, and can be sent to another process to be parsed."""

    extents: list[Extent] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    stored_bytes: int = 0

    def parse(self, reading: Reading) -> Batch:
        batch = Batch(self.extents, self.segments, self.size, self.stored_bytes)
        first = 0
        for segment in with_blocks_joined(self.segments):
            segment.parse_into(batch, first, reading)
            first += len(segment)
        if reading.rename:
            selection.rename(batch, reading.rename)
        if reading.conditions:
            selection.apply_conditions(batch, reading.conditions)
        return batch


def read_batches(shares: Iterable[Share], reading: Reading) -> Iterator[Batch]:
    return (raw.parse(reading) for raw in cut(shares, reading))


def cut(shares: Iterable[Share], reading: Reading) -> Iterator[RawBatch]:
    """About `batch_bytes` at a time, be that a part of one file or many small ones."""
    raw = RawBatch()
    for share in shares:
        done = share.bytes.start
        for extent, segment, reached in _numbered_segments(share, reading):
            if raw.size >= reading.batch_bytes or len(raw.segments) >= _MAX_BATCH_SEGMENTS:
                yield raw
                raw = RawBatch()
            reached = max(done, min(reached, share.bytes.stop) if share.file.size else reached)
            raw.extents.append(extent)
            raw.segments.append(segment)
            raw.size += segment.size
            raw.stored_bytes += reached - done
            done = reached
            if segment.ends_overlong and reading.on_bad_record == "error":
                yield raw  # it may hold an earlier bad record
                raise _refusal(extent, reading)
        raw.stored_bytes += max(share.bytes.stop - done, 0)
    if raw.segments:
        yield raw


def lines_before(share: Share, reading: Reading) -> int:
    """The lines that start before a share of JSON Lines. It takes reading them all."""
    if not share.bytes.start:
        return 0
    with share.file.open() as raw:
        return sum(map(len, cut_lines(line_range(raw, range(share.bytes.start)), reading)))


def _refusal(extent: Extent, reading: Reading) -> RecordError:
    """Whoever reads ahead of the parsing would otherwise read a huge record to its end."""
    number = extent.before + extent.count
    if extent.counted_from:
        number += lines_before(extent.share, reading)
    return RecordError(str(BadRecord(extent.share, extent.unit, number, 0, too_long(reading))))


def _numbered_segments(share: Share, reading: Reading) -> Iterator[tuple[Extent, Segment, int]]:
    """At least one. Each comes with the byte of the file that the work has then reached."""
    extent = None
    for segment, counted_from, reached in _segments(share, reading):
        follows = extent.before + extent.count if extent else 0
        before = follows if segment.before is None else segment.before
        extent = Extent(share, segment.unit, before, len(segment), counted_from)
        yield extent, segment, reached
    if extent is None:
        yield Extent(share, Lines.unit, 0, 0), Lines(values=[], size=0), share.bytes.start


def _segments(share: Share, reading: Reading) -> Iterator[tuple[Segment, int, int]]:
    file, part = share
    if isinstance(file, StoredFile):
        for documents, reached in cut_documents(file, part, reading):
            yield documents, 0, reached
        return
    if isinstance(file, Bundle):
        if share.holds_middle:
            yield read_bundle(file, reading), 0, part.stop
        return
    with file.open() as raw:
        content = _Content(file, raw, reading)
        if content.format == "parquet" and (content.is_divisible or share.holds_middle):
            from megatok.data.reading.arrow import tables

            rows = share if content.is_divisible else Share.whole(file)
            with tables.seekable(raw, content.chunks, as_it_is=content.can_seek) as table:
                for segment, reached in tables.cut_parquet(table, rows, reading):
                    yield segment, 0, reached
        elif content.is_divisible and share != Share.whole(file):
            chunks = line_range(raw, part)
            if not part.start:
                chunks = streams.as_utf8(chunks, "utf-8", str(file))
            reached = part.start
            for lines in cut_lines(chunks, reading):
                reached += lines.size
                yield lines, part.start, reached
        elif share.holds_middle:
            for each in content.segments():
                yield each, 0, content.stored.consumed


@dataclass
class _StoredChunks:
    """Counts what is read. Within `_Content` that would make a cycle, which keeps a chunk alive."""

    file: InputFile
    raw: BinaryIO
    consumed: int = 0

    def __iter__(self) -> streams.Chunks:
        for chunk in streams.read_chunks(self.raw):
            self.consumed += len(chunk)
            yield chunk
        self.file.check_size(self.consumed)


class _Content:
    """An open file, unpacked, with its format told by its first bytes and else by its name."""

    def __init__(self, file: InputFile, raw: BinaryIO, reading: Reading) -> None:
        self._file, self._raw, self._reading = file, raw, reading
        self.stored = _StoredChunks(file, raw)
        if file.size is None and raw.isatty():
            logger.info("Reading from the terminal; Ctrl-D ends the input.")
        head, self.chunks = streams.peek(iter(self.stored))
        if decompress := streams.decompressor(head):
            head, self.chunks = streams.peek(decompress(self.chunks))
        self.can_seek = file.has_ranges and not decompress
        self.is_divisible = bool(file.size) and not decompress
        named = format_by_name(file.name) if reading.input_format == "auto" else None
        if table_format := _table_format(head, named or reading.input_format):
            self.format = table_format
            self.is_divisible &= table_format == "parquet"
            return
        encoding = streams.encoding_of(head, reading.encoding, str(file))
        head, self.chunks = streams.peek(streams.as_utf8(self.chunks, encoding, str(file)))
        # A browser may unpack a download and keep its name. Anything else is a damaged archive.
        is_json = _STARTS_AS_JSON.match(head) is not None
        if _is_named_as_archive(file) and not decompress and not is_json:
            raise ValueError("it is named as an archive, but does not start as one")
        self.format = reading.input_format if is_json else named or reading.input_format
        if self.format in ("auto", "jsonl"):
            self.format = _json_format(head)
        self.is_divisible &= self.format == "lines" and encoding == "utf-8"

    def segments(self) -> Iterator[Segment]:
        """Of the whole file."""
        chunks, reading, name = self.chunks, self._reading, str(self._file)
        match self.format:
            case "lines":
                yield from cut_lines(chunks, reading)
            case "lines ended by CR":
                yield from cut_lines((chunk.replace(b"\r", b"\n") for chunk in chunks), reading)
            case "values":
                yield from cut_values(chunks, reading, name)
            case "text":
                yield from cut_text(chunks, reading)
            case "csv" | "tsv" | "tsv-unquoted":
                yield from cut_rows(chunks, reading, self.format, name)
            case _:
                yield from self._arrow_segments()

    def _arrow_segments(self) -> Iterator[Segment]:
        from megatok.data.reading.arrow import tables  # pyarrow takes long to import

        if self.format == "arrow stream":
            yield from tables.cut_arrow_streams(self.chunks, self._file, self._reading)
        else:
            with tables.seekable(self._raw, self.chunks, as_it_is=self.can_seek) as table:
                yield from tables.cut_arrow_file(table, self._file, self._reading)


def _is_named_as_archive(file: InputFile) -> bool:
    return file.name.lower().endswith(ARCHIVE_SUFFIXES)


def _table_format(head: bytes, said: str) -> str | None:
    if head.startswith(_ARROW_FILE):
        return "arrow file"
    if head.startswith(_ARROW_STREAM):
        return "arrow stream"
    if head.startswith(streams.LFS_POINTER):
        return None
    if head.startswith(_PARQUET) or said == "parquet":
        return "parquet"
    return "arrow stream" if said == "arrow" else None


def _json_format(head: bytes) -> str:
    if _PRETTY_PRINTED.match(head) or _is_array(head):
        return "values"
    return "lines ended by CR" if b"\r" in head and b"\n" not in head else "lines"


def _is_array(head: bytes) -> bool:
    """As against JSON Lines whose first record is, wrongly, an array."""
    first, _, rest = head.strip().partition(b"\n")
    if not first.startswith(b"["):
        return False
    try:
        msgspec.json.decode(first)
    except (ValueError, RecursionError):
        return True
    return not rest.lstrip().startswith(b"{")
