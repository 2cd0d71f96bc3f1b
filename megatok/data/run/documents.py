"""Turning a batch of records into documents, laid out by Megatron's rules."""

from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch, Record
from megatok.data.reading.fields import texts_of
from megatok.data.run.job import Job
from megatok.data.samples.base import RecordSamples, SampleFormat, encode_records
from megatok.data.store.indexed import MASK_DTYPE, Documents, dtype_for
from megatok.errors import MegatokError, RecordError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoded import Encoded


class EncodedBatch(NamedTuple):
    """`documents` and `notes` have an entry for each of the job's outputs."""

    documents: list[Documents]
    notes: list[Counter[str]]
    fields: list[dict[str, Any]] | None = None
    """What a sample format wants kept in the source of each document."""


def encode_batch(job: Job, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    """A document for each record. Those that cannot be encoded become the batch's bad records.

    `usage` counts the bytes that the engine and the reference encode.
    """
    if job.samples:
        return _from_samples(job, job.samples, batch, usage)
    try:
        return _from_texts(job, batch, usage)
    except TokenizationError:
        batch.keep(lambda record: _check_texts(job, record))
        return _from_texts(job, batch, usage)


def _from_texts(job: Job, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    encoded = EncodedBatch([], [])
    for values in texts_of(batch, job.reading.json_keys):
        encoded.notes.append(Counter())
        encoded.documents.append(_documents(job, values, encoded.notes[-1], usage))
    return encoded


def _check_texts(job: Job, record: Record) -> None:
    try:
        for key in job.reading.json_keys:
            _documents(job, [record[key]], Counter(), Counter())
    except TokenizationError as error:
        raise RecordError(str(error)) from error


def _documents(job: Job, values: list[Any], notes: Counter[str], usage: Counter[str]) -> Documents:
    """Each of `values` is a text, or a list of texts that become a sequence each."""
    if job.sentences:
        values = list(map(job.sentences.split, values))
    if list in set(map(type, values)):
        groups = [value if isinstance(value, list) else [value] for value in values]
        texts, sizes = list(chain.from_iterable(groups)), np.array(list(map(len, groups)))
    else:
        texts, sizes = values, np.ones(len(values), np.int64)
    encoded = job.encoder.encode(texts, notes=notes, usage=usage)
    return lay_out(encoded, sizes, job.tokenizer, job.tokenizer.eod if job.append_eod else None)


def lay_out(
    encoded: Encoded, sizes: NDArray[np.int64], tokenizer: Tokenizer, eod: int | None
) -> Documents:
    """Megatron's rules: a text without ids is no sequence, and eod joins a document's last one.

    `sizes` counts the texts of each document.
    """
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    bare = encoded.lengths + len(prefix) + len(suffix)
    kept = np.concatenate([[0], np.cumsum(bare > 0)])
    boundaries = kept[np.concatenate([[0], np.cumsum(sizes)])]
    sizes, bare = np.diff(boundaries), bare[bare > 0]
    last = boundaries[1:][sizes > 0] - 1

    lengths = bare.astype(np.int32)
    if eod is not None:
        lengths[last] += 1
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    inserted = [(starts + offset, token) for offset, token in enumerate(prefix)]
    inserted += [(starts + bare + back, token) for back, token in enumerate(suffix, -len(suffix))]
    if eod is not None:
        inserted.append((starts[last] + bare[last], eod))

    ids, dtype = encoded.ids, dtype_for(tokenizer.vocab_size)
    ids = ids.view(dtype) if ids.itemsize == dtype.itemsize else ids.astype(dtype)
    if not inserted:
        return Documents(ids, lengths, sizes)
    tokens = np.empty(lengths.sum(), ids.dtype)
    from_text = np.ones(len(tokens), bool)
    for positions, token in inserted:
        tokens[positions], from_text[positions] = token, False
    tokens[from_text] = ids
    return Documents(tokens, lengths, sizes)


def _from_samples(job: Job, kind: SampleFormat, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    outcomes = iter(encode_records(kind, job.tokenizer, job.encoder, batch.records, usage))
    made: list[RecordSamples] = []

    def take_outcome(record: Record) -> None:
        if isinstance(outcome := next(outcomes), MegatokError):
            raise RecordError(str(outcome)) from outcome
        made.append(outcome)

    batch.keep(take_outcome)
    notes = Counter[str]()
    for each in made:
        notes.update(each.notes)
    samples = [sample for each in made for sample in each.samples]
    lengths = np.array([len(sample.ids) for sample in samples], np.int32)
    sizes = np.array([len(each.samples) for each in made], np.int64)
    ids = np.concatenate([np.empty(0, np.int64), *(sample.ids for sample in samples)])
    mask = np.concatenate([np.empty(0, bool), *(sample.mask for sample in samples)])
    vocab_size = job.tokenizer.vocab_size
    is_aligned = all(len(sample.ids) == len(sample.mask) for sample in samples)
    if not is_aligned or np.any((ids < 0) | (ids >= vocab_size)):
        raise TokenizationError(
            f"{type(kind).__name__} gave ids outside the vocabulary, or masks of another length "
            "than its ids."
        )
    columns = (ids.astype(dtype_for(vocab_size)), mask.astype(MASK_DTYPE))
    documents = [Documents(column, lengths, sizes) for column in columns]
    return EncodedBatch(documents, [notes, notes], [each.fields for each in made])
