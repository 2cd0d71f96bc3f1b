"""Cutting the sources into pieces. The cuts depend on the input and the options alone."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from megatok.data.reading import streams
from megatok.data.reading.json_values import split_values
from megatok.data.reading.options import Reading
from megatok.data.reading.pieces import LineRange, Lines, Piece, Text, Values
from megatok.data.reading.sources import ARCHIVE_SUFFIXES, TEXT_SUFFIXES, Source, data_suffix
from megatok.data.reading.streams import Chunks
from megatok.errors import ConfigError

logger = logging.getLogger("megatok")

_STARTS_AS_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_PRETTY_PRINTED = re.compile(rb'\s*\{[ \t]*[\r\n]+\s*"')


class Share(NamedTuple):
    """The part of a source that one run reads, as a range of its bytes."""

    source: Source
    bytes: range


def shares(sources: Sequence[Source], shard: tuple[int, int] | None) -> list[Share]:
    """Shard I of N takes the I-th N-th of all bytes, as nearly as the formats allow."""
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise ConfigError(f"There is no shard {index}/{count}. Give I/N with I from 0 to N - 1.")
    if shard and any(source.size is None for source in sources):
        raise ConfigError("A pipe cannot be divided into shards. Name files, or drop --shard.")
    sizes = [source.size or 1 for source in sources]  # an empty text file is a document too
    first, stop = (sum(sizes) * part // count for part in (index, index + 1))
    found, start = [], 0
    for source, size in zip(sources, sizes, strict=True):
        if share := range(max(first - start, 0), min(stop - start, size)):
            found.append(Share(source, share))
        start += size
    return found


def plan(share: Share, reading: Reading) -> Iterator[Piece]:
    source = share.source
    with source.open() as file:
        consumed = 0

        def counted() -> Chunks:
            nonlocal consumed
            for chunk in streams.read_chunks(file):
                consumed += len(chunk)
                yield chunk
            source.check_size(consumed)

        if file.isatty():
            logger.info("Reading from the terminal; Ctrl-D ends the input.")
        head, chunks = streams.peek(counted())
        named_parquet = (
            data_suffix(source.location) == ".parquet" and reading.input_format == "auto"
        )
        if head.startswith(b"PAR1\x15") or named_parquet or reading.input_format == "parquet":
            from megatok.data.reading.parquet import plan_parquet

            yield from plan_parquet(source, file, share.bytes, reading)
            return
        if decompress := streams.decompressor(head):
            head, chunks = streams.peek(decompress(chunks))
        encoding = streams.encoding_of(head, reading.encoding, str(source))
        head, chunks = streams.peek(streams.as_utf8(chunks, encoding, str(source)))
        # A browser may unpack a download and keep its name. Anything else is a damaged archive.
        named_archive = source.location.lower().endswith(ARCHIVE_SUFFIXES)
        if named_archive and not decompress and not _STARTS_AS_JSON.match(head):
            raise ValueError("it is named as an archive, but does not start as one")
        cut = _cutter(head, source, reading)
        if cut is _cut_lines and source.size and encoding == "utf-8" and not decompress:
            for start in share.bytes[:: reading.piece_bytes]:
                yield LineRange(source, min(start + reading.piece_bytes, share.bytes.stop), start)
        elif (source.size or 0) // 2 in share.bytes:  # it cannot be divided
            yield from cut(chunks, source, reading, lambda: consumed)


Cutter = Callable[[Chunks, Source, Reading, Callable[[], int]], Iterator[Piece]]


def _cutter(head: bytes, source: Source, reading: Reading) -> Cutter:
    named_text = data_suffix(source.location) in TEXT_SUFFIXES and reading.input_format == "auto"
    if reading.input_format == "text" or (named_text and not _STARTS_AS_JSON.match(head)):
        return _cut_text
    if _PRETTY_PRINTED.match(head) or _is_array(head):
        return _cut_values
    return _cut_carriage_returns if b"\r" in head and b"\n" not in head else _cut_lines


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


def _cut_text(
    chunks: Chunks, source: Source, reading: Reading, consumed: Callable[[], int]
) -> Iterator[Piece]:
    content, size = bytearray(), 0
    for chunk in chunks:  # to the end, where an archive's checksum is
        size += len(chunk)
        if size <= reading.max_document_bytes:
            content += chunk
    yield Text(source, consumed(), bytes(content) if size == len(content) else None)


def _cut_values(
    chunks: Chunks, source: Source, reading: Reading, consumed: Callable[[], int]
) -> Iterator[Piece]:
    head, chunks = streams.peek(chunks)
    in_array, limit = head.lstrip().startswith(b"["), reading.max_document_bytes
    values, size = [], 0
    for value in split_values(chunks, in_array=in_array, max_bytes=limit, name=str(source)):
        values.append(value)
        size += len(value or b" ")
        if size >= reading.piece_bytes:
            yield Values(source, consumed(), values)
            values, size = [], 0
    yield Values(source, consumed(), values)


def _cut_carriage_returns(
    chunks: Chunks, source: Source, reading: Reading, consumed: Callable[[], int]
) -> Iterator[Piece]:
    return _cut_lines((chunk.replace(b"\r", b"\n") for chunk in chunks), source, reading, consumed)


def _cut_lines(
    chunks: Chunks, source: Source, reading: Reading, consumed: Callable[[], int]
) -> Iterator[Piece]:
    pending, whole, skipping = bytearray(), 0, False  # pending[:whole] is complete lines
    for chunk in chunks:
        if skipping:
            _, newline, chunk = chunk.partition(b"\n")
            skipping = not newline
        if (last := chunk.rfind(b"\n")) >= 0:
            whole = len(pending) + last + 1
        pending += chunk
        while whole > reading.piece_bytes:
            end = pending.index(b"\n", reading.piece_bytes) + 1
            yield Lines(source, consumed(), bytes(memoryview(pending)[:end]))
            del pending[:end]
            whole -= end
        if len(pending) - whole > reading.max_document_bytes + len(b"\r"):
            yield Lines(source, consumed(), bytes(pending[:whole]), overlong=True)
            pending, whole, skipping = bytearray(), 0, True
    yield Lines(source, consumed(), bytes(pending))
