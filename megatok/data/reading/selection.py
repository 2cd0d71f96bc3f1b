"""Choosing among records of any kind: `--rename`, then `--where`, then `--holdout`."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import not_
from typing import Any

import xxhash

from megatok.data.reading.batches import Batch, Record
from megatok.data.reading.conditions.condition import Condition
from megatok.data.reading.fields import value_at, values_at
from megatok.data.reading.options import Reading
from megatok.data.reading.text_columns import texts_of
from megatok.data.reading.texts import SEPARATED_NOTE
from megatok.errors import ConfigError, MegatokError, RecordError

_hash_of_utf8 = xxhash.xxh3_64_intdigest


def rename(batch: Batch, names: Sequence[tuple[str, str]]) -> None:
    """All at once, so that two fields can swap. Of two that take one name, the first wins."""
    renamed = Counter[str]()
    for record in filter(None, batch.records):
        moved = [(old, new, value_at(record, old)) for old, new in names]
        moved = [(old, new, value) for old, new, value in moved if value is not None]
        for old, _, _ in moved:
            record.pop(old, None)
            renamed[old] += 1
        for old, new, value in reversed(moved):
            present = record.get(new)
            if value == "" and present is not None:
                continue  # in a spreadsheet, an empty cell is all that can say "not in this row"
            if present not in (None, "", value):
                batch.notes[f"records whose {new!r} was replaced by their {old!r}"] += 1
            record[new] = value
    for old, new in names:
        for columns in batch.texts_apart.values():
            if old in columns:
                columns[new] = columns.pop(old)
                renamed[old] += len(columns[new])
        if lacking := batch.records_read - renamed[old]:
            batch.notes[_not_renamed_note(old)] += lacking


def apply_conditions(batch: Batch, conditions: Sequence[Condition]) -> None:
    """A record counts as removed by the first condition that it fails."""
    for condition in conditions:
        values = values_at(batch.records, condition.field)
        outcomes: Sequence[bool | None] = condition.holds_for_all(values) or batch.map(
            condition.holds, values
        )
        if lacking := outcomes.count(None):
            batch.notes[_lacking_note(condition)] += lacking
        removed = len(batch.split_off(list(map(not_, outcomes))).records)
        batch.notes[_removed_note(condition)] += removed
        batch.filtered += removed


def in_order_of(conditions: Sequence[Condition], notes: dict[str, int]) -> dict[str, int]:
    """The notes with theirs first, since what a condition removes depends on those before it."""
    theirs = [note(each) for each in conditions for note in (_removed_note, _lacking_note)]
    return {note: notes[note] for note in theirs if note in notes} | notes


def _removed_note(condition: Condition) -> str:
    return f"records removed by {condition.label}"


def _lacking_note(condition: Condition) -> str:
    return f"records filtered out for lack of {condition.field!r}"


def check_options_used(reading: Reading, notes: Mapping[str, int], records: int) -> None:
    """Raise if all of a dataset's records lack the separator, or a field that was to be renamed."""
    if records and reading.separator and not notes.get(SEPARATED_NOTE):
        raise ConfigError(
            f"--separator {reading.separator!r} is given, but no text file holds it. Check its "
            "spelling, or drop it."
        )
    for old, new in reading.rename:
        if records and notes.get(_not_renamed_note(old)) == records:
            raise ConfigError(
                f"--rename {old}={new} is given, but none of the {records:,} records has a field "
                f"{old!r}. Check its spelling, or drop it."
            )


def _not_renamed_note(old: str) -> str:
    return f"records without a field {old!r} to rename"


def hold_out(batch: Batch, fraction: float, content: Callable[[Record], Any]) -> Batch:
    """Move about `fraction` of the records into a new batch. Equal contents go the same way."""

    def hash_of(record: Record) -> int:
        try:
            return content_hash(content(record))
        except (MegatokError, RecursionError) as error:
            raise RecordError(str(error)) from error

    return _split_by_hash(batch, fraction, batch.map(hash_of))


def hold_out_texts(batch: Batch, fraction: float, key: str) -> Batch:
    """The same, by what the records have under that key."""
    (column,) = texts_of(batch, [key])
    if column.is_list.any():
        hashes = list(map(content_hash, column.values()))
    else:
        hashes = list(map(_hash_of_utf8, column.texts.contents()))
    return _split_by_hash(batch, fraction, hashes)


def _split_by_hash(batch: Batch, fraction: float, hashes: Iterable[int]) -> Batch:
    limit = math.ceil(fraction * 2**64)  # it is slow to compare large integers with a float
    return batch.split_off([each < limit for each in hashes])


def content_hash(content: Any) -> int:
    """This must never change, or a corpus that grows would put one text on both sides."""
    if not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, sort_keys=True, default=repr)
    return _hash_of_utf8(content.encode(errors="surrogatepass"))
