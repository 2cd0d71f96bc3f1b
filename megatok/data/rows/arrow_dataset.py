"""`to_dataset`: stored tokens as a `datasets.Dataset`, mapped from an Arrow file made once."""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock
from numpy.typing import NDArray

from megatok.checks import whole_number
from megatok.data.rows.pair_texts import PairTexts
from megatok.data.rows.served import Served
from megatok.data.store.checks.fit import check_dataset_fit
from megatok.data.store.reader import IndexedReader
from megatok.errors import ConfigError
from megatok.io.files import output_path, write_atomically
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX

_LAYOUT = 4  # raise it when the same data is to give other rows
_BATCH_TOKENS = 1 << 21
_FILLER = 0  # every model has this id, and not every one our pad
# `datasets` mixes only equal types, and makes int64 of all numbers but `input_ids`.
_SAMPLES = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int64())})


class _Rows(NamedTuple):
    """Consecutive rows, end to end."""

    ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    lengths: NDArray[np.int64]


def to_dataset(
    name: str | os.PathLike[str],
    *,
    sequence_length: int | None = None,
    tokenizer: Tokenizer | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """A `datasets.Dataset` with a row for each sample, document or preference pair.

    Args:
        name: A path or URL: of a .bin/.idx pair, a set of shards, or a dataset folder.
        sequence_length: Gives all rows that length. Text is cut into them, and samples are padded.
        tokenizer: It is checked against the data, and gives pairs the texts that DPOTrainer takes.
        cache_dir: Where the Arrow file goes. By default, into the cache of `datasets`.
    """
    from megatok.data.rows.watchful_ids import default_cache, watched  # it needs `datasets`

    reader = IndexedReader(name)
    data = reader.dataset
    if sequence_length is not None:
        sequence_length = whole_number("sequence_length", sequence_length, least=2)
    _check(reader, sequence_length)
    if tokenizer:
        check_dataset_fit(data, tokenizer)

    facts: list[object] = [
        _LAYOUT,
        sequence_length,
        [pair.listed() for pair in chain(data.pairs, data.masks or ())],
    ]
    if data.holds_pairs:
        facts += ["pairs", tokenizer and (tokenizer.fingerprint, tokenizer.chat_template)]
    folder = output_path(cache_dir or default_cache())
    path = folder / hashlib.sha256(repr(facts).encode()).hexdigest()[:32] / "rows.arrow"
    with FileLock(path.with_suffix(".lock")):  # every rank of a job comes here
        if not path.exists():
            _write(_batches(reader, sequence_length, tokenizer), path)
    served = Served.of(data, tokenizer)
    return watched(str(path), served, holds_pairs=data.holds_pairs, has_mask=bool(data.masks))


def _check(reader: IndexedReader, length: int | None) -> None:
    data = reader.dataset
    if data.content != "text" and reader.mask is None:
        raise ConfigError(
            f"{reader.prefix} is only one half of a dataset with a loss mask. Give the path that "
            "ends in _ids, and keep the _mask files beside it."
        )
    if data.tokens < 2:
        raise ConfigError(f"{reader.prefix} holds nothing to train on. Preprocess some records.")
    if length and data.holds_pairs:
        raise ConfigError("Trainers pad preference pairs themselves. Leave out sequence_length.")
    if length and reader.mask is not None and (longest := reader.lengths.max()) > length:
        raise ConfigError(
            f"{reader.prefix} has samples of up to {longest:,} ids, and none is cut. Raise "
            f"sequence_length, or preprocess with --max-length {length}."
        )


def _write(batches: Iterator[pa.RecordBatch], path: Path) -> None:
    first = next(batches)
    with write_atomically(path) as file, pa.ipc.new_stream(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)


def _batches(
    reader: IndexedReader, length: int | None, tokenizer: Tokenizer | None
) -> Iterator[pa.RecordBatch]:
    stored = _stored_rows(reader)
    if reader.dataset.holds_pairs:
        texts = PairTexts(tokenizer, reader) if tokenizer else None
        return (_pairs(rows, texts) for rows in stored)
    if length:
        stored = _cut(stored, length) if reader.mask is None else _padded(stored, length)
    columns = (
        (_lists(ids, lengths), _lists(labels.astype(np.int64), lengths))
        for ids, labels, lengths in stored
    )
    return (pa.record_batch(list(each), schema=_SAMPLES) for each in columns)


def _stored_rows(reader: IndexedReader) -> Iterator[_Rows]:
    """The samples, or of plain text the documents, that are not empty. No document is divided."""
    data = reader.dataset
    for number, pair in enumerate(data.pairs):
        sequence_ends = np.concatenate([[0], pair.sections.lengths.whole().cumsum(dtype=np.int64)])
        document_ends = np.unique(sequence_ends[pair.sections.document_index.whole()])
        row_ends = np.unique(sequence_ends) if data.masks else document_ends
        cuts = document_ends.searchsorted(np.arange(0, pair.tokens, _BATCH_TOKENS))
        for start, stop in pairwise(np.unique([*document_ends[cuts], pair.tokens]).tolist()):
            ids = labels = pair.sections.tokens.read(start, stop).astype(np.int32)
            if data.masks:
                is_trained = data.masks[number].sections.tokens.read(start, stop) != 0
                labels = np.where(is_trained, ids, IGNORE_INDEX)
            first, last = row_ends.searchsorted([start, stop])
            yield _Rows(ids, labels, np.diff(row_ends[first : last + 1]))


def _cut(documents: Iterator[_Rows], length: int) -> Iterator[_Rows]:
    """One stream through all parts, so that how the corpus was divided does not show."""
    rest = latest = np.empty(0, np.int32)
    for rows in documents:
        stream = np.concatenate([rest, rows.ids])
        count = len(stream) // length
        ids, rest = np.split(stream, [count * length])
        if count:
            latest = ids[-length:]
            yield _Rows(ids, ids, np.full(count, length))
    if len(rest):
        # Text fills up the last row, since a collator that makes its own labels trains any filler.
        before = latest[len(rest) :]
        labels = np.concatenate([np.full_like(before, IGNORE_INDEX), rest])
        yield _Rows(np.concatenate([before, rest]), labels, np.array([len(labels)]))


def _padded(samples: Iterator[_Rows], length: int) -> Iterator[_Rows]:
    """At the end, where a causal model needs no attention mask."""
    for rows in samples:
        ends = np.concatenate([[0], rows.lengths.cumsum()])
        step = max(_BATCH_TOKENS // length, 1)
        for first in range(0, len(rows.lengths), step):
            is_real = np.arange(length) < rows.lengths[first : first + step, None]
            taken = slice(ends[first], ends[first + len(is_real)])
            ids = np.full(is_real.shape, _FILLER, np.int32)
            labels = np.full(is_real.shape, IGNORE_INDEX, np.int32)
            ids[is_real], labels[is_real] = rows.ids[taken], rows.labels[taken]
            yield _Rows(ids.ravel(), labels.ravel(), np.full(len(is_real), length))


def _pairs(rows: _Rows, texts: PairTexts | None) -> pa.RecordBatch:
    sides = _lists(rows.ids.astype(np.int64), rows.lengths)
    columns = {
        name: sides.take(np.arange(place, len(sides), 2))
        for place, name in enumerate(("chosen_ids", "rejected_ids"))
    }
    if texts:
        masks = np.split(rows.labels != IGNORE_INDEX, rows.lengths.cumsum()[:-1])
        columns |= texts.columns(*(each.to_pylist() for each in columns.values()), masks=masks)
    return pa.record_batch(columns)


def _lists(values: NDArray[np.integer], lengths: NDArray[np.int64]) -> pa.ListArray:
    offsets = np.concatenate([[0], lengths.cumsum()])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values))
