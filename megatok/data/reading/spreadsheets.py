"""CSV and TSV as spreadsheets save them. Every cell is text, and rows count as on the screen."""

import csv
import io
import re
from collections.abc import Iterator

from megatok.data.reading import streams
from megatok.data.reading.batches import Record, not_utf8, too_long
from megatok.data.reading.options import MAX_DOCUMENT_BYTES, Reading
from megatok.data.reading.sheet_headers import (
    NO_SEPARATOR,
    Header,
    columns_of,
    find_header,
    names_in,
)
from megatok.data.reading.streams import Chunks
from megatok.data.reading.texts import Parsed
from megatok.errors import FileError, RecordError


class Rows(Parsed):
    unit = "row"


def cut_rows(chunks: Chunks, reading: Reading, input_format: str, name: str) -> Iterator[Rows]:
    head, chunks = streams.peek(chunks)
    if not head.strip() and len(head) < streams.HEAD_BYTES:
        return
    # The limit on a cell is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), _row_limit(reading)))
    if len(head) == streams.HEAD_BYTES:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r"))]
    header = find_header(head.decode(errors="surrogateescape"), reading, input_format, name)
    columns = columns_of(header.cells, reading, name)
    # Unlike CSV, TSV is as often written without quotes that mean anything.
    doubts_quotes = input_format == "tsv" and header.dialect.separator in ("\t", NO_SEPARATOR)
    # Most rows need no closer look: a second header is short, and holds this name.
    longest_header = 4 * len("".join(header.cells)) + 256 if len(header.cells) > 1 else 0
    telling = max((header.names[at] for at in columns.values()), key=len, default="")
    lines = _Lines(chunks, reading)
    entries: list[Record | RecordError | None] = []
    rows = header.dialect.rows(lines)
    done = size = last_line = 0
    try:
        for cells in rows:
            done += 1
            if done <= header.row + 1 or _is_blank(header, cells):
                entries.append(None)
            elif (
                lines.row_bytes < longest_header
                and telling in "".join(cells).casefold()
                and _is_a_header(header, cells, columns)
            ):
                _check_same_header(header, cells, f"{name}, row {done}")
                entries.append(None)
            else:
                if doubts_quotes and rows.line_num > last_line + 1:
                    _check_one_row(header, cells, f"{name}, row {done}")
                entries.append(_record(cells, columns, header, lines.row_bytes, reading))
            size, lines.row_bytes, last_line = size + lines.row_bytes, 0, rows.line_num
            if size >= reading.batch_bytes:
                yield Rows(entries=entries, size=size)
                entries, size = [], 0
    except csv.Error as error:
        # Nothing tells where the next row starts, so this cannot be skipped as one bad record.
        remedy = "A cell that holds a quote must be in quotes, with each of its own doubled."
        if header.dialect.separator == "\t":
            remedy += " If quotes have no meaning in this file, pass --input-format tsv-unquoted."
        raise FileError(f"{name}, row {done + 1}: {error}. {remedy}") from error
    yield Rows(entries=entries, size=size)


class _Lines:
    """The lines of a stream, with a count of bytes so that an open quote cannot fill memory."""

    def __init__(self, chunks: Chunks, reading: Reading) -> None:
        # Latin-1 keeps the bytes as they are, while lines end as in any text file.
        self._file = io.TextIOWrapper(streams.as_file(chunks), "latin-1", newline="")
        self._reading = reading
        self.row_bytes = 0

    def __iter__(self) -> Iterator[str]:
        limit = _row_limit(self._reading)
        while line := self._file.readline(limit + 1):
            self.row_bytes += len(line)
            if self.row_bytes > limit:
                raise csv.Error(too_long(self._reading))
            yield line.encode("latin-1").decode(errors="surrogateescape")


def _row_limit(reading: Reading) -> int:
    """A longer row ends the run. A shorter one is read whole, and can be skipped as too long."""
    return max(reading.max_document_bytes, MAX_DOCUMENT_BYTES)


def _is_blank(header: Header, cells: list[str]) -> bool:
    return not any(cells) or (len(cells) == 1 < len(header.cells) and cells[0].isspace())


def _is_a_header(header: Header, cells: list[str], columns: dict[str, int]) -> bool:
    """As in files that were joined. A single word may be a document, though it names a column."""
    names = names_in(cells)
    if len(names) > 1 and sorted(names) == sorted(header.names):
        return True
    shared = set(names).intersection(header.names) - {""}
    return len(shared) > 1 and shared.issuperset(header.names[at] for at in columns.values())


def _check_same_header(header: Header, cells: list[str], where: str) -> None:
    if names_in(cells) != header.names:
        raise FileError(
            f"{where} is a second header, {cells[:20]!a}, and the first is {header.cells[:20]!a}. "
            "If files were joined, give the files themselves."
        )


def _check_one_row(header: Header, cells: list[str], where: str) -> None:
    lines = [line for line in re.split("[\r\n]", "\t".join(cells)) if line]
    if len(lines) > 1 and all(line.count("\t") == len(header.cells) - 1 for line in lines):
        raise FileError(
            f"{where} has a quote that runs over {len(lines):,} lines, each of which looks like a "
            "row. If they are rows, pass --input-format tsv-unquoted, and else --input-format csv."
        )


def _record(
    cells: list[str], columns: dict[str, int], header: Header, size: int, reading: Reading
) -> Record | RecordError:
    width = len(header.cells)
    if size > reading.max_document_bytes:
        return RecordError(too_long(reading))
    if len(cells) != width and (any(cells[width:]) or any(header.cells[len(cells) :])):
        return RecordError(
            f"it has {len(cells)} cell(s), and the header has {width}. A cell that holds "
            f"{header.dialect.separator!r} or a line break must be in quotes"
        )
    record = {field: cells[at] for field, at in columns.items()}
    try:
        for cell in record.values():
            if not cell.isascii():
                cell.encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        return RecordError(not_utf8(error))
    return record
