"""Choosing among records of any kind: `--rename`, then `--where`, then `--holdout`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from megatok.data.reading.batches import Batch, Record
from megatok.data.reading.conditions import Condition
from megatok.data.reading.fields import value_at
from megatok.errors import MegatokError, RecordError


def rename(batch: Batch, names: Sequence[tuple[str, str]]) -> None:
    """All at once, so that two fields can swap. Of two that take one name, the first wins."""
    for record in batch.records:
        moved = [(old, new, value_at(record, old)) for old, new in names]
        moved = [(old, new, value) for old, new, value in moved if value is not None]
        for old, _, _ in moved:
            record.pop(old, None)
        for old, new, value in reversed(moved):
            present = record.get(new)
            if value == "" and present is not None:
                continue  # in a spreadsheet, an empty cell is all that can say "not in this row"
            if present not in (None, "", value):
                batch.notes[f"records whose {new!r} was replaced by their {old!r}"] += 1
            record[new] = value


def apply_conditions(batch: Batch, conditions: Sequence[Condition]) -> None:
    def fails(record: Record, position: int) -> bool:
        for condition in conditions:
            holds = condition.holds(value_at(record, condition.field))
            if holds is None:
                batch.notes[f"records filtered out for lack of {condition.field!r}"] += 1
            if not holds:
                return True
        return False

    batch.filtered += len(batch.partition(fails).records)


def hold_out(batch: Batch, fraction: float, content: Callable[[Record], Any]) -> Batch:
    """Move about `fraction` of the records into a new batch. Equal contents go the same way."""
    limit = fraction * 2**64

    def is_held_out(record: Record, position: int) -> bool:
        try:
            return content_hash(content(record)) < limit
        except (MegatokError, RecursionError) as error:
            raise RecordError(str(error)) from error

    return batch.partition(is_held_out)


def content_hash(content: Any) -> int:
    """This must never change, or a corpus that grows would put one text on both sides."""
    if not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, sort_keys=True, default=repr)
    return xxhash.xxh3_64_intdigest(content.encode(errors="surrogatepass"))


def text_content(keys: Sequence[str]) -> Callable[[Record], Any]:
    """The content of records that `texts_of` has passed."""
    if len(keys) == 1:
        return lambda record: record[keys[0]]
    return lambda record: {key: record[key] for key in keys}
