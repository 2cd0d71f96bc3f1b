"""Telling what an open file holds, and handing it to the reader of that format."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from megatok.data.reading import streams
from megatok.data.reading.batches import Segment
from megatok.data.reading.file_names import COMPRESSED_SUFFIXES, stem_and_format
from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.json_records import cut_lines, cut_values
from megatok.data.reading.options import Reading
from megatok.data.reading.spreadsheets import cut_rows
from megatok.data.reading.tar_files import members
from megatok.data.reading.texts import Text, cut_text

logger = logging.getLogger("megatok")

_STARTS_AS_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_PRETTY_PRINTED = re.compile(rb'\s*\{[ \t]*[\r\n]+\s*"')
_ARROW_FILE, _ARROW_STREAM, _PARQUET = b"ARROW1\0\0", b"\xff\xff\xff\xff", b"PAR1\x15"


@dataclass
class _StoredChunks:
    """Counts what is read. Within `Content` that would make a cycle, which keeps a chunk alive."""

    file: InputFile
    raw: BinaryIO
    consumed: int = 0

    def __iter__(self) -> streams.Chunks:
        for chunk in streams.read_chunks(self.raw):
            self.consumed += len(chunk)
            yield chunk
        self.file.check_size(self.consumed)


class Content:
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
        named = stem_and_format(file.name)[1]
        if named == "tar" or (head.startswith(b"ustar", 257) and b"\0" in head[:257]):
            self.format, self.is_divisible = "tar", False
            return
        if reading.input_format != "auto":
            named = None
        elif named is None and reading.separator:
            named = "text"
        if table_format := _table_format(head, named or reading.input_format):
            self.format = table_format
            self.is_divisible &= table_format == "parquet"
            return
        encoding = streams.encoding_of(head, reading.encoding, str(file))
        head, self.chunks = streams.peek(streams.as_utf8(self.chunks, encoding, str(file)))
        # A browser may unpack a download and keep its name. Anything else is a damaged archive.
        is_json = _is_json(head, is_named_as_text=named == "text")
        if is_named_as_compressed(file) and not decompress and not is_json:
            raise ValueError(f"{file.name} is named as an archive, but does not start as one")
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
            case "tar":
                yield from self._member_segments()
            case _:
                yield from self._table_segments()

    def _member_segments(self) -> Iterator[Segment]:
        for file, raw, fields in members(self._file, self.chunks, self._reading):
            for segment in Content(file, raw, self._reading).segments():
                segment.member = segment.member or file  # archives may be nested
                if isinstance(segment, Text):
                    segment.fields = segment.fields or fields
                yield segment

    def _table_segments(self) -> Iterator[Segment]:
        from megatok.data.reading.arrow import tables  # pyarrow takes long to import

        if self.format == "arrow stream":
            yield from tables.cut_arrow_streams(self.chunks, self._file, self._reading)
            return
        with tables.seekable(self._raw, self.chunks, as_it_is=self.can_seek) as table:
            if self.format == "arrow file":
                yield from tables.cut_arrow_file(table, self._file, self._reading)
            else:
                groups = tables.cut_parquet(table, Share.whole(self._file), self._reading)
                yield from (segment for segment, _ in groups)


def is_named_as_compressed(file: InputFile) -> bool:
    return file.name.lower().endswith(COMPRESSED_SUFFIXES)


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


def _is_json(head: bytes, *, is_named_as_text: bool) -> bool:
    """Among a million web pages some start as JSON does, but those seldom go on or end as it."""
    if not _STARTS_AS_JSON.match(head):
        return False
    goes_on = len(head) == streams.HEAD_BYTES or b'\n{"' in head.lstrip()
    return not is_named_as_text or goes_on or head.rstrip().endswith((b"}", b"]"))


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
