"""Turning a batch of records into documents, laid out by Megatron's rules."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch, Record
from megatok.data.reading.stored.documents import copied_halves
from megatok.data.reading.stored.outlines import Outline, outlines_of
from megatok.data.reading.text_columns import TextColumn, texts_of
from megatok.data.records.base import RecordSamples, SampleFormat
from megatok.data.run.job import Job
from megatok.data.store.indexed import MASK_DTYPE, Documents, dtype_for
from megatok.errors import MegatokError, RecordError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoded import Encoded, Room, deleted, inserted


class EncodedBatch(NamedTuple):
    """`documents` and `notes` have an entry for each of the job's outputs."""

    documents: list[Documents]
    notes: list[Counter[str]]
    fields: list[dict[str, Any]] | None = None
    """What a sample format wants kept in the source of each document."""
    outlines: list[dict[int, Outline]] | None = None
    """For each output, if texts were encoded."""


def encode_batch(job: Job, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    """A document for each record. Those that cannot be encoded become the batch's bad records.

    `usage` counts the bytes that the engine and the reference encode.
    """
    if job.copied:
        halves = copied_halves(batch, [output.dtype for output in job.outputs])
        return EncodedBatch(halves, [Counter() for _ in halves])
    if job.samples:
        return _from_samples(job, job.samples, batch, usage)
    try:
        return _from_texts(job, batch, usage)
    except TokenizationError:
        _reject_unencodable(job, batch)
        return _from_texts(job, batch, usage)


def _from_texts(job: Job, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    columns = texts_of(batch, job.reading.json_keys)
    notes = [Counter[str]() for _ in columns]
    return EncodedBatch(
        [_documents(job, *each, usage) for each in zip(columns, notes, strict=True)],
        notes,
        outlines=[outlines_of(column, with_marks=job.hides_marks) for column in columns],
    )


def _reject_unencodable(job: Job, batch: Batch) -> None:
    causes: dict[int, str] = {}
    for column in texts_of(batch, job.reading.json_keys):
        for index, value in enumerate(column.values()):
            try:
                _documents(job, TextColumn.of([value]), Counter(), Counter())
            except TokenizationError as error:
                causes.setdefault(index, str(error))
    batch.reject(causes)


def _documents(job: Job, column: TextColumn, notes: Counter[str], usage: Counter[str]) -> Documents:
    if job.sentences:
        column = TextColumn.of(list(map(job.sentences.split, column.values())))
    job.encoder.check_breakable(column.texts)
    tokenizer = job.tokenizer
    eod = [tokenizer.eod] if job.append_eod and tokenizer.eod is not None else []
    room = Room(len(tokenizer.prefix), len(tokenizer.suffix) + len(eod))
    encoded = job.encoder.encode(column.texts, room=room, notes=notes, usage=usage)
    documents, bos = _laid_out(encoded, column.counts, tokenizer, eod), tokenizer.bos
    if job.prepend_bos and bos is not None:
        return _with_one_bos(documents, bos, suffix_ids=len(tokenizer.suffix), has_eod=bool(eod))
    return documents


def _laid_out(
    encoded: Encoded, sizes: NDArray[np.int64], tokenizer: Tokenizer, eod: list[int]
) -> Documents:
    """Megatron's rules: a text without ids is no sequence, and eod joins a document's last one.

    Each text has room for all that may go around it. `sizes` counts the texts of each document.
    """
    tokens, lengths = encoded.ids.astype(dtype_for(tokenizer.vocab_size)), encoded.lengths
    ends = lengths.cumsum()
    for place, token in enumerate(tokenizer.prefix):
        tokens[ends - lengths + place] = token
    for place, token in enumerate(reversed([*tokenizer.suffix, *eod]), 1):
        tokens[ends - place] = token

    sequences = np.flatnonzero(lengths > len(eod))
    boundaries = sequences.searchsorted(sizes.cumsum())
    sizes = np.diff(boundaries, prepend=0)
    if eod:
        has_no_eod = np.ones(len(lengths), bool)
        has_no_eod[sequences[boundaries[sizes > 0] - 1]] = False
        tokens, lengths = deleted(tokens, ends[has_no_eod] - 1), lengths - has_no_eod
    return Documents(tokens, lengths[sequences].astype(np.int32), sizes)


def _with_one_bos(documents: Documents, bos: int, *, suffix_ids: int, has_eod: bool) -> Documents:
    """A document may have none yet, or one from the tokenizer, and more that its text spells.

    What was put after its text is none of these, though it may be the same id, as in GPT-2.
    """
    tokens, lengths, sizes = documents
    firsts = (np.cumsum(sizes) - sizes)[sizes > 0]
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths)[firsts]
    stops = starts + lengths[firsts] - suffix_ids - has_eod * (sizes[sizes > 0] == 1)
    lacks = (tokens[starts] != bos) | (starts == stops)
    has_more = ~lacks & (tokens.take(starts + 1, mode="clip") == bos)
    lengths, spare = lengths.copy(), list[int]()
    for first, start, stop in np.column_stack([firsts, starts, stops])[has_more].tolist():
        is_other = np.append(tokens[start:stop] != bos, True)
        spare += range(start + 1, start + int(is_other.argmax()))
        lengths[first] -= is_other.argmax() - 1
    places = starts[lacks] - np.searchsorted(spare, starts[lacks])
    lengths[firsts[lacks]] += 1
    tokens = np.delete(tokens, spare) if spare else tokens
    return Documents(inserted(tokens, places, bos), lengths, sizes)


def _from_samples(job: Job, kind: SampleFormat, batch: Batch, usage: Counter[str]) -> EncodedBatch:
    outcomes = iter(kind.encode_records(job.tokenizer, job.encoder, batch.records, usage))

    def take_outcome(record: Record) -> RecordSamples:
        if isinstance(outcome := next(outcomes), MegatokError):
            raise RecordError(str(outcome)) from outcome
        return outcome

    made = batch.map(take_outcome)
    notes = Counter[str]()
    for each in made:
        notes.update(each.notes)
    samples = [sample for each in made for sample in each.samples]
    lengths = np.array([len(sample.ids) for sample in samples], np.int32)
    sizes = np.array([len(each.samples) for each in made], np.int64)
    ids = np.concatenate([np.empty(0, np.int64), *(sample.ids for sample in samples)])
    mask = np.concatenate([np.empty(0, bool), *(sample.mask for sample in samples)])
    columns = (ids.astype(dtype_for(job.tokenizer.vocab_size)), mask.astype(MASK_DTYPE))
    documents = [Documents(column, lengths, sizes) for column in columns[: len(job.outputs)]]
    return EncodedBatch(documents, [notes] * len(documents), [each.fields for each in made])
