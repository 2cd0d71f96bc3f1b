"""Finding the header of a CSV or TSV file, and with it the separator."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from megatok.data.reading.options import Reading
from megatok.errors import FileError

logger = logging.getLogger("megatok")

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}
NO_SEPARATOR = "\ud800"  # decoding never gives it
_SEPARATOR_HINT = re.compile(r'"?sep=.?"?', re.IGNORECASE)
_HEADER_ROWS, _ROWS_THAT_CONFIRM = 30, 8


@dataclass(frozen=True)
class Dialect:
    separator: str
    has_quotes: bool
    is_spaced: bool
    """Whether the file was typed with a space after each separator."""

    @classmethod
    def of(cls, head: str, separator: str, input_format: str) -> "Dialect":
        header, _, rest = head.partition("\n")
        spaced = f"{separator} "
        # A quoted cell tells nothing: many readers need its quote right after the separator.
        first_row = re.sub(f'{re.escape(separator)}"[^"]*"?', "", rest.partition("\n")[0])
        is_spaced = header.count(spaced) == header.count(separator) > 0
        is_spaced &= first_row.find(spaced) == first_row.find(separator) >= 0
        return cls(separator, input_format != "tsv-unquoted", is_spaced)

    def rows(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    row: int
    """Counted from 0."""
    cells: list[str]
    titles: list[list[str]]
    """The rows above it that hold anything."""
    widths_below: list[int]
    """The number of cells in each of the next few rows."""

    @property
    def is_confirmed(self) -> bool:
        """Whether it has several cells, and the next row has as many."""
        return len(self.cells) > 1 and self.widths_below[:1] == [len(self.cells)]

    @cached_property
    def names(self) -> list[str]:
        return names_in(self.cells)


def _candidates(head: str, dialect: Dialect) -> Iterator[Header]:
    """The first rows as this separator splits them. One that it does not split is no evidence."""
    rows, separator = [], dialect.separator
    with suppress(csv.Error):
        lines = io.StringIO(head, newline="")
        some = islice(dialect.rows(lines), _HEADER_ROWS + _ROWS_THAT_CONFIRM)
        for number, cells in enumerate(some):
            text = separator.join(cells).strip(f"{separator} ")
            if text and not _SEPARATOR_HINT.fullmatch(text):
                rows.append((number, cells))
    for at, (number, cells) in enumerate(rows):
        if number < _HEADER_ROWS and (len(cells) > 1 or separator == NO_SEPARATOR):
            above, below = rows[:at], rows[at + 1 :][:_ROWS_THAT_CONFIRM]
            titles, widths = [row for _, row in above], [len(row) for _, row in below]
            yield Header(dialect, number, cells, titles, widths)


def find_header(head: str, reading: Reading, input_format: str, name: str) -> Header:
    """The first row that names the columns wanted, under the separator that splits it most."""
    separators = (*_SEPARATORS[input_format], NO_SEPARATOR)
    dialects = (Dialect.of(head, separator, input_format) for separator in separators)
    candidates = [each for dialect in dialects for each in _candidates(head, dialect)]
    candidates.sort(key=lambda each: (each.row, not each.is_confirmed, -len(each.cells)))
    fitting = [
        each
        for each in candidates
        if _names_the_fields(each.cells, reading) and _has_only_titles_above(each, candidates)
    ]
    if not fitting:
        first = [cell[:30] for cell in candidates[0].cells[:20]] if candidates else []
        wanted = f"the column(s) {reading.needed_fields}" if reading.needed_fields else "columns"
        raise FileError(
            f"{name} has no header that names {wanted}; its first row is {first!a}. Check "
            "--json-keys, or add --rename or a header row. If that row is a title, delete it."
        )
    header = fitting[0]
    if len(header.cells) == 1:
        header = _table_under(header, fitting, name) or header
    elif not reading.needed_fields:  # with no name to go by, a title of two cells fits as well
        header = next((each for each in fitting if each.is_confirmed), header)
    if header.titles:
        logger.warning(
            "Passing over %d row(s) above the header of %s, such as %.60a.",
            len(header.titles),
            name,
            " ".join(header.titles[0]).strip(),
        )
    return header


def _has_only_titles_above(header: Header, candidates: Sequence[Header]) -> bool:
    """As against a row of data that holds a field's name. A title is narrower than its header."""
    if not header.titles:
        return True
    tables = [each.cells for each in candidates if each.row < header.row and each.is_confirmed]
    widest = max(len(set(names_in(row)) - {""}) for row in [*header.titles, *tables])
    return header.is_confirmed and widest < len(set(header.names) - {""})


def _table_under(single: Header, fitting: Sequence[Header], name: str) -> Header | None:
    """The header, if a row such as `Text` is the title of a table, and heads no single column."""
    for each in fitting:
        if len(each.titles) == 1 and set(each.widths_below) == {len(each.cells)}:
            if any(cell.startswith(" ") for cell in each.cells) or each.dialect.is_spaced:
                raise FileError(
                    f"The header of {name} may be {single.cells!a} or, under it, {each.cells!a}. "
                    "Delete the title, or put quotes round the cells of a single column."
                )
            return each
    return None


def names_in(cells: Sequence[str]) -> list[str]:
    return [cell.strip('\ufeff" \t').casefold() for cell in cells]


def _names_the_fields(cells: Sequence[str], reading: Reading) -> bool:
    names = set(names_in(cells)) - {""}
    for field in reading.needed_fields:
        if not names & {column.casefold() for column in reading.columns_for(field)}:
            return False
    if reading.needed_fields:
        return True
    # With no name to go by, a title is told by its single cell, unless a record fits in one.
    return len(names) > 1 or names <= {"messages", "conversations", "conversation"}


def columns_of(cells: Sequence[str], reading: Reading, name: str) -> dict[str, int]:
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
