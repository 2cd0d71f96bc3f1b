"""A map from old ids to new ones: checking it, and keeping it in a file."""

import numbers
from collections.abc import Iterable, Mapping

import msgspec

from megatok.errors import ConfigError
from megatok.io.files import parse_json

FORMAT = 1
FILE_NAME = "id_map.json"
UNMAPPED = -1

IdMap = Mapping[int, int] | Mapping[str, int | str] | Iterable[int | None]
"""A dict of integers or digit strings, or a row indexed by old id with -1 or None for gaps."""


class _File(msgspec.Struct):
    format: int
    old_to_new: list[int]


def as_table(old_to_new: IdMap, *, old_size: int) -> list[int]:
    """The new id of each id below `old_size`, or `UNMAPPED`."""
    table = [UNMAPPED] * old_size
    for key, value in _entries(old_to_new):
        old, new = _as_id(key), _as_id(value)
        if old >= old_size:
            raise ConfigError(
                f"The id map holds the old id {old}, but there are only {old_size} old ids. "
                "Check that the map was made for this vocabulary."
            )
        if table[old] not in (UNMAPPED, new):
            raise ConfigError(f"The id map sends {old} to {table[old]} and to {new}. Keep one.")
        table[old] = new
    used = set(table) - {UNMAPPED}
    if not used:
        raise ConfigError("The id map is empty. Give a new id for each old id that is to stay.")
    if max(used) >= len(used):
        raise ConfigError(
            f"The id map goes up to the new id {max(used)}, but sends nothing to "
            f"{min(set(range(len(used))) - used)}. Number the new ids from 0, without gaps."
        )
    return table


def _entries(old_to_new: IdMap) -> Iterable[tuple[object, object]]:
    if isinstance(old_to_new, Mapping):
        return old_to_new.items()
    row = old_to_new.tolist() if hasattr(old_to_new, "tolist") else old_to_new
    if not isinstance(row, list | tuple | range):
        raise ConfigError(f"Expected an id map, but found {row!r:.60}. Give a dict or a list.")
    return ((old, new) for old, new in enumerate(row) if new not in (None, UNMAPPED))


def _as_id(value: object) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ConfigError(f"The id map holds {value!r:.60}, which is no id. Give integers from 0 up.")


def to_file(table: list[int]) -> bytes:
    return msgspec.json.encode(_File(FORMAT, table)) + b"\n"


def from_file(content: bytes, *, source: str) -> IdMap:
    """Our own file, or a bare JSON object or list."""
    remedy = "It is not an id map. Give an object from old ids to new ones, or a list of new ids."
    parsed: IdMap = parse_json(content, dict | list, source=source, remedy=remedy)  # type: ignore[arg-type]
    if isinstance(parsed, dict) and "format" in parsed:
        return parse_json(content, _File, newest=FORMAT, source=source).old_to_new
    return parsed
