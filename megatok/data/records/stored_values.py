"""Undoing the ways in which tables, and files exported from them, store nested values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from megatok.errors import RecordError


def as_list(value: Any, name: str) -> list[Any]:
    """A list, which a table may hold as JSON text or, like `datasets`' Sequence, by columns."""
    found = parsed(value)
    if found is None or found == "":
        return []
    if isinstance(found, dict) and found and (rows := _rows(found)) is not None:
        return rows
    if not isinstance(found, list):
        raise RecordError(f"{name} is {value!r:.60}. Give a list, or its JSON text.")
    return found


def _rows(columns: dict[str, Any]) -> list[Any] | None:
    lists = [each for each in columns.values() if isinstance(each, list)]
    if len(lists) < len(columns) or len(set(map(len, lists))) != 1:
        return None
    return [present(dict(zip(columns, row, strict=True))) for row in zip(*lists, strict=True)]


def parsed(value: Any) -> Any:
    """What `value` spells if it is JSON text, and otherwise `value`."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the nulls that a table adds for the fields of other rows."""
    return {key: value for key, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in present(value).items()}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def first_of(fields: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """The first of `names` with a value. A CSV file has "" for the fields of other rows."""
    if fields.keys().isdisjoint(names):
        return None
    found = [name for name in names if name in fields]
    return next((name for name in found if fields[name] != ""), found[0])


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove the first of `names` with a value from `fields`, and give that value."""
    name = first_of(fields, names)
    return None if name is None else fields.pop(name)
