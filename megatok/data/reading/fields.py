"""Taking values out of records. A dotted name such as `a.b` is that field, or else b within a."""

import math
from collections.abc import Sequence
from datetime import date, time
from itertools import repeat
from typing import Any

from megatok.data.reading.batches import Batch, Record

_MAX_DEPTH = 50  # of a kept value; Python could not walk every value that it can parse


def value_at(record: Record, field: str) -> Any:
    """None if the record lacks it."""
    if field in record:
        return record[field]
    value: Any = record
    for step in field.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def values_at(records: Sequence[Record], field: str) -> list[Any]:
    if "." in field:
        return [value_at(record, field) for record in records]
    return list(map(dict.get, records, repeat(field)))


def kept_fields(batch: Batch, fields: Sequence[str]) -> dict[str, list[Any]]:
    """For each field, every record's value as JSON holds it. None where a record lacks it."""
    columns = {}
    for field in fields:
        column = values_at(batch.records, field)
        if lacking := column.count(None):
            batch.notes[not_kept_note(field)] += lacking
        is_plain = set(map(type, column)) <= {str, int, type(None)}
        columns[field] = column if is_plain else [_as_json(value) for value in column]
    return columns


def not_kept_note(field: str) -> str:
    return f"records without the kept field {field!r}"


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
