"""The texts of a batch's records, gathered in one buffer for each key."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch, Record, not_utf8
from megatok.errors import RecordError
from megatok.tokenizer.engines.texts import Texts

Value = str | list[str]
"""What a record has under a key: a text, or a list of texts that become a sequence each."""


class TextColumn(NamedTuple):
    """The values of one key. `counts` and `is_list` have an entry for each record."""

    texts: Texts
    counts: NDArray[np.int64]
    is_list: NDArray[np.bool_]

    @classmethod
    def of_texts(cls, texts: Texts) -> "TextColumn":
        return cls(texts, np.ones(len(texts), np.int64), np.zeros(len(texts), bool))

    @classmethod
    def of(cls, values: Sequence[Any]) -> "TextColumn":
        if list not in set(map(type, values)):
            return cls.of_texts(Texts.of(values))
        groups = [value if isinstance(value, list) else [value] for value in values]
        return cls(
            Texts.of(list(chain.from_iterable(groups))),
            np.array(list(map(len, groups)), np.int64),
            np.array([isinstance(value, list) for value in values]),
        )

    @classmethod
    def joined(cls, parts: Sequence["TextColumn"]) -> "TextColumn":
        texts, counts, is_list = zip(*parts, strict=True)
        return cls(Texts.joined(texts), np.concatenate(counts), np.concatenate(is_list))

    def values(self) -> list[Value]:
        texts = iter(self.texts)
        return [
            list(islice(texts, count)) if is_list else next(texts)
            for count, is_list in zip(self.counts.tolist(), self.is_list.tolist(), strict=True)
        ]


def texts_of(batch: Batch, keys: Sequence[str]) -> list[TextColumn]:
    """For each key, every record's text or list of texts. A record that lacks one becomes bad."""
    causes = {}
    for stretch, apart in _stretches(batch):
        if apart is None and not _has_plain_texts(batch.records[stretch], keys):
            for index in range(stretch.start, stretch.stop):
                record, position = batch.records[index], batch.positions[index]
                try:
                    record.update({key: _text_at(record, key, batch, position) for key in keys})
                except RecordError as error:
                    causes[index] = str(error)
    batch.reject(causes)
    return [TextColumn.joined(list(_parts(batch, key)) or [TextColumn.of([])]) for key in keys]


def _stretches(batch: Batch) -> Iterator[tuple[slice, int | None]]:
    """Runs of records, each with its key in `texts_apart`, or None if they hold their texts."""
    done = 0
    for first, columns in batch.texts_apart.items():
        count = len(next(iter(columns.values())))
        start, stop = (bisect_left(batch.positions, each) for each in (first, first + count))
        if done < start:
            yield slice(done, start), None
        if start < stop:
            yield slice(start, stop), first
        done = stop
    if done < len(batch.records):
        yield slice(done, len(batch.records)), None


def _parts(batch: Batch, key: str) -> Iterator[TextColumn]:
    for stretch, first in _stretches(batch):
        if first is None:
            yield TextColumn.of([record[key] for record in batch.records[stretch]])
            continue
        texts = batch.texts_apart[first][key]
        if stretch.stop - stretch.start < len(texts):
            is_kept = np.zeros(len(texts), bool)
            is_kept[np.array(batch.positions[stretch]) - first] = True
            texts = texts.select(is_kept)
        yield TextColumn.of_texts(texts)


def _has_plain_texts(records: list[Record], keys: Sequence[str]) -> bool:
    return all(set(map(type, map(dict.get, records, repeat(key)))) == {str} for key in keys)


def _text_at(record: Record, key: str, batch: Batch, position: int) -> Value:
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
