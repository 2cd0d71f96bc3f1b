"""Taking values out of records. A dotted name such as `a.b` is that field, or else b within a."""

import math
from collections.abc import Sequence
from datetime import date, time
from itertools import repeat
from typing import Any

from megatok.data.reading.batches import Batch, Record, not_utf8
from megatok.errors import RecordError

_MAX_DEPTH = 50  # of a kept value; Python could not walk every value that it can parse


def value_at(record: Record, field: str) -> Any:
    """None if the record lacks it."""
    if field in record:
        return record[field]
    value: Any = record
    for step in field.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def texts_of(batch: Batch, keys: Sequence[str]) -> list[list[Any]]:
    """For each key, every record's text or list of texts. A record that lacks one becomes bad."""
    columns = [list(map(dict.get, batch.records, repeat(key))) for key in keys]
    if all(set(map(type, column)) <= {str} for column in columns):
        return columns

    def resolve(record: Record, position: int) -> bool:
        record.update({key: _text_at(record, key, batch, position) for key in keys})
        return False

    batch.partition(resolve)
    return [[record[key] for record in batch.records] for key in keys]


def _text_at(record: Record, key: str, batch: Batch, position: int) -> str | list[str]:
    value: Any = record
    for step in [key] if key in record else key.split("."):
        if not isinstance(value, dict) or step not in value:
            there = list(value) if isinstance(value, dict) else []
            if value is record:
                there = batch.fields_at(position) or there
            raise RecordError(
                f"there is no key {key!r}; the keys there are {there[:20]}. "
                "Check --json-keys, or add --rename"
            )
        value = value[step]
    try:
        return [_text(each, key) for each in value] if type(value) is list else _text(value, key)
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None


def _text(value: Any, key: str) -> str:
    if isinstance(value, str | bytes):  # Parquet has binary columns
        return value if isinstance(value, str) else value.decode()
    found = "null" if value is None else f"{value!r:.30}"
    raise RecordError(f"{key!r} holds {found}, not text or a list of texts")


def kept_fields(batch: Batch, fields: Sequence[str]) -> dict[str, list[Any]]:
    """For each field, every record's value as JSON holds it. None where a record lacks it."""
    columns = {}
    for field in fields:
        column = [value_at(record, field) for record in batch.records]
        if lacking := column.count(None):
            batch.notes[f"records without the kept field {field!r}"] += lacking
        is_plain = set(map(type, column)) <= {str, int, type(None)}
        columns[field] = column if is_plain else [_as_json(value) for value in column]
    return columns


def _as_json(value: Any, depth: int = 0) -> Any:
    """A table may hold more kinds of value than JSON does."""
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, list | tuple):
        return [_as_json(each, depth + 1) for each in value]
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):  # how `datasets` stores an image or a sound
            return _as_json(value.get("path"), depth + 1)
        return {str(key): _as_json(each, depth + 1) for key, each in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, date | time) else str(value)
