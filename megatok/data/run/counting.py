"""Going through a corpus without writing anything: for its texts, or for how often ids occur."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch
from megatok.data.reading.fields import texts_of
from megatok.data.reading.input_files import Share
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches
from megatok.data.records.base import SampleFormat
from megatok.data.run.documents import encode_batch
from megatok.data.run.job import DISTRUSTED, Job, announce_redo, text_keys
from megatok.data.run.parts import Assignment, parts_in_order, total_bytes
from megatok.data.run.schedule import Report, Scheduler, Tally, choose_executor
from megatok.data.run.worker import check_none_bad
from megatok.data.store.writer import Progress
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoder import EngineMismatchError

logger = logging.getLogger("megatok")


def read_texts(
    inputs: Inputs,
    *,
    json_keys: Sequence[str] = ("text",),
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Iterator[list[str]]:
    """A corpus's texts in order, a batch at a time. `options` are those of `Reading.of`."""
    reading = Reading.of(json_keys=text_keys(json_keys, None), **options)
    shares = list(map(Share.whole, find_inputs(inputs, input_format=reading.input_format)))
    tally, total = Tally(), total_bytes(shares)
    for batch in read_batches(shares, reading):
        rows = zip(*texts_of(batch, reading.json_keys), strict=True)
        values = ([value] if isinstance(value, str) else value for row in rows for value in row)
        for line in _skipped(batch, reading):
            logger.warning("Skipped %a", line)
        yield [text for value in values for text in value]
        tally.count(batch)
        if progress:
            progress(Progress(tally.stored_bytes, total, tally.records))


def count_ids(
    inputs: Inputs,
    tokenizer: Tokenizer,
    *,
    json_keys: Sequence[str] = ("text",),
    samples: SampleFormat | None = None,
    engine: str = "auto",
    workers: int | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> NDArray[np.int64]:
    """How often `preprocess` would write each id."""
    reading = Reading.of(json_keys=text_keys(json_keys, samples), **options)
    refusal = "it was asked for" if engine == "reference" else None
    job = Job(tokenizer=tokenizer, reading=reading, samples=samples, engine_refusal=refusal)
    job.check()
    files = job.find_files(inputs)
    shares = list(map(Share.whole, files))

    def count(job: Job) -> NDArray[np.int64]:
        logger.info("Counting with %s: %s.", job.encoder.name, job.encoder.reason)
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        start_executor = choose_executor("local", workers, None)
        scheduler = Scheduler(start_executor, progress, total_bytes(shares))
        results = scheduler.in_order(_IdCounter(job), parts_in_order(shares, None, reading))
        with closing(results):
            for _, counted in results:
                assert counted
                counts += counted.counts
                for line in counted.skipped:
                    logger.warning("Skipped %a", line)
        return counts

    try:
        return count(job)
    except EngineMismatchError as error:
        announce_redo(error, files)
        return count(replace(job, engine_refusal=DISTRUSTED))


class _Counted(NamedTuple):
    counts: NDArray[np.int64]
    skipped: list[str]


@dataclass(frozen=True)
class _IdCounter:
    job: Job

    def __call__(self, assignment: Assignment, report: Report) -> tuple[Tally, _Counted]:
        job, tally = self.job, Tally()
        counts, skipped = np.zeros(job.tokenizer.vocab_size, np.int64), []
        for batch in assignment.batches(job.reading):
            tally.count(batch)
            encoded = encode_batch(job, batch, tally.usage)
            for output, documents in zip(job.outputs, encoded.documents, strict=True):
                if output.content != "mask":
                    counts += np.bincount(documents.tokens, minlength=len(counts))
            skipped += _skipped(batch, job.reading)
            report(tally)
        return tally, _Counted(counts, skipped)


def _skipped(batch: Batch, reading: Reading) -> list[str]:
    bad = batch.bad_records()
    check_none_bad(bad, reading)
    return list(map(str, bad))
