"""The rows of an Arrow table as records, as they were before the table made them all alike."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow

from megatok.checks import replace_surrogates
from megatok.data.reading.arrow.texts import texts_in_table
from megatok.data.reading.arrow.types import is_nanosecond_timestamp, without_nanoseconds
from megatok.data.reading.batches import Batch, Record, Segment, not_utf8, too_long
from megatok.data.reading.options import Reading
from megatok.errors import first_line

Restore = Callable[[Any], Any]

# Bytes that are not UTF-8, a date beyond Python's years, a field that occurs twice, broken JSON.
_CONVERSION_ERRORS = (
    ValueError,
    OverflowError,
    KeyError,
    TypeError,
    RecursionError,
    pyarrow.ArrowException,
)
_TEXT_OF_TURN = {"content": "role", "value": "from"}
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


@dataclass(kw_only=True)
class TableRows(Segment):
    unit = "row"
    table: Any
    names: list[str]
    """Of all the file's columns, with those that were not read."""

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def fields_of(self, index: int) -> list[str] | None:
        return self.names

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        if self.size <= reading.max_document_bytes:
            with suppress(*_CONVERSION_ERRORS):
                self._add_all(batch, first, reading)
                return
        for row in range(len(self)):
            try:
                (record,) = _records(self.table.slice(row, 1), reading)
            except UnicodeDecodeError as error:
                batch.bad[first + row] = not_utf8(error, "Write the table again, in UTF-8")
            except _CONVERSION_ERRORS as error:
                batch.bad[first + row] = f"a value in it cannot be read: {first_line(error)}"
            else:
                if _size(record) > reading.max_document_bytes:
                    batch.bad[first + row] = too_long(reading)
                else:
                    batch.add(first + row, record)

    def _add_all(self, batch: Batch, first: int, reading: Reading) -> None:
        if reading.text_sources and (texts := texts_in_table(self.table, reading)):
            others = [name for name in self.table.column_names if name in reading.other_columns]
            records = _records(self.table.select(others), reading) if others else None
            batch.add_texts(first, texts, records)
        else:
            batch.add_all(first, _records(self.table, reading))


def _records(table: Any, reading: Reading) -> list[Record]:
    records: list[Record] = without_nanoseconds(table).to_pylist()
    for column in table.schema:
        if restore := _restorer(column):
            for record in records:
                if record[column.name] is not None:
                    record[column.name] = restore(record[column.name])
    if reading.json_keys:  # whose null is reported as such
        return records
    return [{name: value for name, value in each.items() if value is not None} for each in records]


def _restorer(field: Any) -> Restore | None:
    """What undoes a table's changes to a value that is not null. None if it made none."""
    kind = field.type
    if _is_json(field):
        return _parse_json
    if is_nanosecond_timestamp(kind):
        return _parse_timestamp
    if pyarrow.types.is_struct(kind):
        return _struct_restorer(list(kind))
    if pyarrow.types.is_map(kind):
        item = _nullable(_restorer(kind.item_field) or _unchanged)
        return lambda pairs: {key: item(value) for key, value in pairs}
    if hasattr(kind, "value_field") and (inner := _restorer(kind.value_field)):  # any kind of list
        element = _nullable(inner)
        return lambda values: list(map(element, values))
    return None


def _struct_restorer(fields: list[Any]) -> Restore:
    """A struct has every field that any row has, and fills those that a row lacks with null."""
    restorers = {field.name: _restorer(field) or _unchanged for field in fields}
    for text, speaker in _TEXT_OF_TURN.items():
        if speaker in restorers and restorers.get(text) is _parse_json:
            restorers[text] = _parse_text_of_turn
    return lambda struct: {
        name: restorers[name](value) for name, value in struct.items() if value is not None
    }


def _is_json(field: Any) -> bool:
    """Before version 19, pyarrow leaves the type's name in the metadata."""
    stored_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return bool(getattr(field.type, "extension_name", stored_name) == "arrow.json")


def _parse_json(text: str) -> Any:
    value = json.loads(text)
    if "\\ud" not in text.lower():
        return value
    return json.loads(replace_surrogates(json.dumps(value, ensure_ascii=False)))


def _parse_timestamp(text: str) -> datetime | str:
    """One whose nanoseconds matter stays text, in ISO's form."""
    moment = datetime.fromisoformat(text)
    nanoseconds = text.partition(".")[2][6:9]
    if nanoseconds == "000":
        return moment
    spelled = moment.isoformat(timespec="microseconds")
    end = spelled.index(".") + len(".123456")
    return spelled[:end] + nanoseconds + spelled[end:]


def _parse_text_of_turn(text: str) -> Any:
    """`datasets` stores a string that is valid JSON without quotes, be it the answer "42".

    What it encodes itself has no space between the values, so anything else was a string.
    """
    value = _parse_json(text)
    if isinstance(value, str):
        return value
    if not isinstance(value, list | dict):
        return text
    is_parts = isinstance(value, list) and all(
        isinstance(part, dict) and "type" in part for part in value
    )
    has_spaces = any(map(str.isspace, _JSON_STRING.sub("", text)))
    return text if has_spaces and not is_parts else value


def _nullable(restore: Restore) -> Restore:
    return lambda value: None if value is None else restore(value)


def _unchanged(value: Any) -> Any:
    return value


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return len(value.encode())
    return len(value) if isinstance(value, bytes) else 0
