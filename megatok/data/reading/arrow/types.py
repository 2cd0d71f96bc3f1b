"""Giving a table's columns, at any depth, types that pyarrow can copy and turn into values."""

from collections.abc import Callable
from typing import Any

import pyarrow

Change = Callable[[Any], Any]


def without_views(table: Any) -> Any:
    """Polars stores strings as views. pyarrow cannot pick rows of them, or copy only a few."""
    return _cast(table, _without_view)


def without_nanoseconds(table: Any) -> Any:
    """Python's times lack them, so pyarrow would need pandas. Such timestamps become text."""
    return _cast(table, _without_nanoseconds)


def is_nanosecond_timestamp(kind: Any) -> bool:
    return bool(pyarrow.types.is_timestamp(kind) and kind.unit == "ns")


def _without_view(kind: Any) -> Any:
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    return pyarrow.large_binary() if pyarrow.types.is_binary_view(kind) else kind


def _without_nanoseconds(kind: Any) -> Any:
    if is_nanosecond_timestamp(kind):
        return pyarrow.string()
    if pyarrow.types.is_time64(kind):
        return pyarrow.time64("us")
    return pyarrow.duration("us") if kind == pyarrow.duration("ns") else kind


def _cast(table: Any, change: Change) -> Any:
    if all(_changed(kind, change) == kind for kind in table.schema.types):
        return table
    fields = [_changed_field(field, change) for field in table.schema]
    return table.cast(pyarrow.schema(fields), safe=False)


def _changed_field(field: Any, change: Change) -> Any:
    return field.with_type(_changed(field.type, change))


def _changed(kind: Any, change: Change) -> Any:
    types = pyarrow.types
    if types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, _changed(kind.value_type, change), kind.ordered)
    if types.is_struct(kind):
        return pyarrow.struct([_changed_field(field, change) for field in kind])
    if types.is_map(kind):
        fields = (_changed_field(field, change) for field in (kind.key_field, kind.item_field))
        return pyarrow.map_(*fields, kind.keys_sorted)
    if types.is_list(kind) or types.is_fixed_size_list(kind):
        size = getattr(kind, "list_size", -1)
        return pyarrow.list_(_changed_field(kind.value_field, change), size)
    if types.is_large_list(kind):
        return pyarrow.large_list(_changed_field(kind.value_field, change))
    return change(kind)
