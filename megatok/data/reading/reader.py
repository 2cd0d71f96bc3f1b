"""From shares of input files to batches of records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from megatok.data.reading import selection, streams
from megatok.data.reading.batches import BadRecord, Batch, Extent, Segment, too_long
from megatok.data.reading.content import Content, is_named_as_compressed
from megatok.data.reading.input_files import Bundle, InputFile, Share
from megatok.data.reading.json_records import (
    Lines,
    cut_lines,
    line_range,
    with_blocks_joined,
)
from megatok.data.reading.options import Reading
from megatok.data.reading.stored.documents import cut_documents
from megatok.data.reading.stored.files import StoredFile
from megatok.data.reading.texts import read_bundle
from megatok.errors import ConfigError, RecordError

_MAX_BATCH_SEGMENTS = 1 << 12


def check_shard(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise ConfigError(f"There is no shard {index}/{count}. Give I/N with I from 0 to N - 1.")


def shares_of(files: Sequence[InputFile], shard: tuple[int, int] | None = None) -> list[Share]:
    """Shard I of N takes the I-th N-th of all bytes, as nearly as the formats allow."""
    index, count = shard or (0, 1)
    check_shard(index, count)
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
    if len(whole) <= part_bytes or isinstance(file, Bundle) or is_named_as_compressed(file):
        return [share]
    count = -(-len(whole) // part_bytes)
    if isinstance(file, StoredFile):
        return _cut_at(share, _even_cuts(whole, count))
    with file.open() as raw:
        content = Content(file, raw, reading)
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
        source = Share.whole(segment.member) if segment.member else share
        follows = extent.before + extent.count if extent and extent.share.file is source.file else 0
        before = follows if segment.before is None else segment.before
        extent = Extent(source, segment.unit, before, len(segment), counted_from)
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
        content = Content(file, raw, reading)
        if content.format == "parquet" and content.is_divisible:
            from megatok.data.reading.arrow import tables

            with tables.seekable(raw, content.chunks, as_it_is=content.can_seek) as table:
                for segment, reached in tables.cut_parquet(table, share, reading):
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
