"""Going through a corpus without writing anything: for its texts, or for how often ids occur."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch
from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches
from megatok.data.reading.text_columns import texts_of
from megatok.data.records.base import SampleFormat
from megatok.data.run.documents import encode_batch
from megatok.data.run.job import Job, redone_if_caught, text_keys
from megatok.data.run.parts import Assignment, parts_in_order, total_bytes
from megatok.data.run.schedule import Report, Scheduler, Tally, choose_executor
from megatok.data.run.worker import check_none_bad
from megatok.data.store.writer import Progress
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")

T = TypeVar("T")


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
        rows = zip(*(each.values() for each in texts_of(batch, reading.json_keys)), strict=True)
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

    def attempt(job: Job) -> NDArray[np.int64]:
        logger.info("Counting with %s: %s.", job.encoder.name, job.encoder.reason)
        total = np.zeros(tokenizer.vocab_size, np.int64)

        def add(counts: NDArray[np.int64]) -> None:
            np.add(total, counts, out=total)

        count_parts(files, reading, partial(_ids_in, job), add, workers=workers, progress=progress)
        return total

    return redone_if_caught(attempt, job, files)


def count_parts(
    files: Sequence[InputFile],
    reading: Reading,
    count: Callable[[Iterator[Batch]], T],
    add: Callable[[T], None],
    *,
    workers: int | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> None:
    """Workers `count` the batches of each part, and this process `add`s the results in order."""

    def take(part: Assignment, counted: tuple[T, list[str]]) -> None:
        result, skipped = counted
        add(result)
        for line in skipped:
            logger.warning("Skipped %a", line)

    shares = list(map(Share.whole, files))
    scheduler = Scheduler(choose_executor("local", workers, None), progress, total_bytes(shares))
    scheduler.run(partial(_count_part, count, reading), parts_in_order(shares, None, reading), take)


def _count_part(
    count: Callable[[Iterator[Batch]], T], reading: Reading, part: Assignment, report: Report
) -> tuple[Tally, tuple[T, list[str]]]:
    tally, skipped = Tally(), list[str]()

    def batches() -> Iterator[Batch]:
        for batch in part.batches(reading):
            tally.count(batch)
            yield batch
            skipped.extend(_skipped(batch, reading))  # only now, since counting may find more
            report(tally)

    return tally, (count(batches()), skipped)


def _ids_in(job: Job, batches: Iterator[Batch]) -> NDArray[np.int64]:
    counts = np.zeros(job.tokenizer.vocab_size, np.int64)
    for batch in batches:
        encoded = encode_batch(job, batch, Counter())
        for output, documents in zip(job.outputs, encoded.documents, strict=True):
            if output.content != "mask":
                counts += np.bincount(documents.tokens, minlength=len(counts))
    return counts


def _skipped(batch: Batch, reading: Reading) -> list[str]:
    bad = batch.bad_records()
    check_none_bad(bad, reading)
    return list(map(str, bad))
