"""CSV and TSV as spreadsheets save them. Every cell is text, and rows count as on the screen."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from megatok.data.reading import streams
from megatok.data.reading.batches import Record, not_utf8, too_long
from megatok.data.reading.options import MAX_DOCUMENT_BYTES, Reading
from megatok.data.reading.streams import Chunks
from megatok.data.reading.texts import Parsed
from megatok.errors import FileError, RecordError

logger = logging.getLogger("megatok")

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}
_NO_SEPARATOR = "\ud800"  # decoding never gives it
_SEPARATOR_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)
_HEADER_ROWS = 30


class Rows(Parsed):
    unit = "row"


@dataclass(frozen=True)
class _Dialect:
    separator: str
    has_quotes: bool
    is_spaced: bool
    """Whether the file was typed with a space after each separator."""

    @classmethod
    def of(cls, head: str, separator: str, input_format: str) -> "_Dialect":
        header, _, rest = head.partition("\n")
        spaced = f"{separator} "
        # A quoted cell tells nothing: many readers need its quote right after the separator.
        first_row = re.sub(f'{re.escape(separator)}"[^"]*"?', "", rest.partition("\n")[0])
        is_spaced = header.count(spaced) == header.count(separator) > 0
        is_spaced &= first_row.find(spaced) == first_row.find(separator) >= 0
        return cls(separator, input_format != "tsv-unquoted", is_spaced)

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )


@dataclass(frozen=True)
class _Header:
    dialect: _Dialect
    row: int
    """Counted from 0."""
    cells: list[str]
    titles: list[str]
    """The rows above it that hold anything."""
    is_confirmed: bool
    """Whether it has several cells, and the next row has as many."""


def cut_rows(chunks: Chunks, reading: Reading, input_format: str, name: str) -> Iterator[Rows]:
    head, chunks = streams.peek(chunks)
    if not head.strip() and len(head) < streams.HEAD_BYTES:
        return
    # The limit on a cell is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), _row_limit(reading)))
    header = _find_header(head.decode(errors="surrogateescape"), reading, input_format, name)
    columns = _columns(header.cells, reading, name)
    lines = _Lines(chunks, reading)
    entries: list[Record | RecordError | None] = []
    done = size = 0
    try:
        for cells in header.dialect.rows(lines):
            is_above = done <= header.row
            if is_above or _is_blank(header, cells) or _repeats(header, cells):
                entries.append(None)
            else:
                entries.append(_record(cells, columns, header, lines.row_bytes, reading))
            done, size, lines.row_bytes = done + 1, size + lines.row_bytes, 0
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


def _candidates(head: str, dialect: _Dialect) -> Iterator[_Header]:
    """The first rows as this separator splits them. One that it does not split is no evidence."""
    rows, separator = [], dialect.separator
    with suppress(csv.Error):
        lines = io.StringIO(head, newline="")
        for number, cells in enumerate(islice(dialect.rows(lines), _HEADER_ROWS)):
            text = separator.join(cells).strip(f"{separator} ")
            if text and not _SEPARATOR_HINT.fullmatch(text):
                rows.append((number, cells, text))
    for at, (number, cells, _) in enumerate(rows):
        if len(cells) > 1 or separator == _NO_SEPARATOR:
            is_confirmed = at + 1 < len(rows) and 1 < len(cells) == len(rows[at + 1][1])
            yield _Header(dialect, number, cells, [text for *_, text in rows[:at]], is_confirmed)


def _find_header(head: str, reading: Reading, input_format: str, name: str) -> _Header:
    """The first row that names the columns wanted, under the separator that splits it most."""
    separators = (*_SEPARATORS[input_format], _NO_SEPARATOR)
    dialects = (_Dialect.of(head, separator, input_format) for separator in separators)
    candidates = [each for dialect in dialects for each in _candidates(head, dialect)]
    candidates.sort(key=lambda each: (each.row, not each.is_confirmed, -len(each.cells)))
    fitting = [each for each in candidates if _is_header(each.cells, reading)]
    header = fitting[0] if fitting else None
    if header and (len(header.cells) == 1 or not reading.needed_fields):  # it may be a title
        header = next((each for each in fitting if each.is_confirmed), header)
    if header is None:
        first = [cell[:30] for cell in candidates[0].cells[:20]] if candidates else []
        wanted = f"the column(s) {reading.needed_fields}" if reading.needed_fields else "columns"
        raise FileError(
            f"{name} has no header that names {wanted}; its first row is {first!a}. Check "
            "--json-keys, or add --rename or a header row."
        )
    if header.titles:
        logger.warning(
            "Passing over %d row(s) above the header of %s, such as %.60a.",
            len(header.titles),
            name,
            header.titles[0],
        )
    return header


def _is_header(cells: Sequence[str], reading: Reading) -> bool:
    names = {cell.strip().casefold() for cell in cells} - {""}
    for field in reading.needed_fields:
        if not names & {column.casefold() for column in reading.columns_for(field)}:
            return False
    if reading.needed_fields:
        return True
    # With no name to go by, a title is told by its single cell, unless a record fits in one.
    return len(names) > 1 or names <= {"messages", "conversations", "conversation"}


def _columns(cells: Sequence[str], reading: Reading, name: str) -> dict[str, int]:
    """Where each field lies. Letter case counts only where it tells two columns apart."""
    titles = [cell.strip() for cell in cells]
    wanted = [*reading.named_columns]
    if not reading.json_keys:
        renamed = {old.casefold() for old, _ in reading.rename}
        wanted += [title.lower() for title in titles if title and title.casefold() not in renamed]
    columns = {}
    for field in wanted:
        exact = [at for at, title in enumerate(titles) if title == field]
        alike = [at for at, title in enumerate(titles) if title.casefold() == field.casefold()]
        if len(found := exact or alike) > 1:
            raise FileError(f"{name} has {len(found)} columns named {field!r}. Rename all but one.")
        if found:
            columns[field] = found[0]
    return columns


def _is_blank(header: _Header, cells: list[str]) -> bool:
    return not any(cells) or (len(cells) == 1 < len(header.cells) and cells[0].isspace())


def _repeats(header: _Header, cells: list[str]) -> bool:
    """As in files that were joined. In a single column, the same word may be a document."""
    if len(cells) < 2 or cells[1:] != header.cells[1:]:
        return False
    return cells[0].lstrip("\ufeff").strip('"') == header.cells[0]


def _record(
    cells: list[str], columns: dict[str, int], header: _Header, size: int, reading: Reading
) -> Record | RecordError:
    width = len(header.cells)
    if size > reading.max_document_bytes:
        return RecordError(too_long(reading))
    if any(cells[width:]) or any(header.cells[len(cells) :]):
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
