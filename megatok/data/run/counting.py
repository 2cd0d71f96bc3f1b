"""Going through a corpus without writing anything, to count something in it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch
from megatok.data.reading.input_files import InputFile
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import shares_of
from megatok.data.reading.selection import check_options_used
from megatok.data.reading.text_columns import TextColumn, texts_of
from megatok.data.records.base import SampleFormat
from megatok.data.records.turn_texts import check_has_turns, turn_texts
from megatok.data.run.copying import fitted_to_inputs
from megatok.data.run.documents import encode_batch
from megatok.data.run.job import Job, redone_if_caught, refusal_for, text_keys
from megatok.data.run.parts import Assignment, parts_in_order, total_bytes
from megatok.data.run.schedule import Report, Scheduler, StartExecutor, Tally, choose_executor
from megatok.data.run.worker import check_none_bad
from megatok.data.store.writer import Progress
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.texts import Texts

logger = logging.getLogger("megatok")

T = TypeVar("T")
TextReader = Callable[[Batch], list[TextColumn]]
"""Gives a column for each key, or one with what each conversation says."""


@dataclass(frozen=True, kw_only=True)
class Pass:
    """How to go through a corpus a part at a time. The parts depend on no option but `shard`."""

    reading: Reading
    samples: SampleFormat | None
    start_executor: StartExecutor
    shard: tuple[int, int] | None
    progress: Callable[[Progress], None] | None

    @classmethod
    def of(
        cls,
        *,
        json_keys: Sequence[str] = ("text",),
        samples: SampleFormat | None = None,
        workers: int | None = None,
        executor: str = "local",
        ray_address: str | None = None,
        shard: tuple[int, int] | None = None,
        progress: Callable[[Progress], None] | None = None,
        **reading: Any,
    ) -> "Pass":
        """From arguments like those of `preprocess`."""
        return cls(
            reading=Reading.of(json_keys=text_keys(json_keys, samples), **reading),
            samples=samples,
            start_executor=choose_executor(executor, workers, ray_address),
            shard=shard,
            progress=progress,
        )

    def find_files(self, inputs: Inputs) -> list[InputFile]:
        return find_inputs(inputs, input_format=self.reading.input_format)

    def count(
        self,
        files: Sequence[InputFile],
        count: Callable[[Iterator[Batch]], T],
        add: Callable[[T], None],
    ) -> None:
        """Workers `count` the batches of each part. This process `add`s the results in order."""
        notes = Counter[str]()

        def take(part: Assignment, counted: tuple[T, list[str], Counter[str]]) -> None:
            result, skipped, own_notes = counted
            add(result)
            notes.update(own_notes)
            for line in skipped:
                logger.warning("Skipped %a", line)

        shares = shares_of(files, self.shard)
        scheduler = Scheduler(self.start_executor, self.progress, total_bytes(shares))
        parts = parts_in_order(shares, None, self.reading)
        scheduler.run(partial(_count_part, count, self.reading), parts, take)
        if self.shard is None:
            check_options_used(self.reading, notes, scheduler.made.records)

    def count_texts(
        self,
        files: Sequence[InputFile],
        count: Callable[[Iterator[Texts]], T],
        add: Callable[[T], None],
    ) -> None:
        """Like `count`, for what needs only the texts."""
        self.count(files, partial(_on_texts, count, self.text_reader()), add)

    def text_reader(self) -> TextReader:
        if self.samples is None:
            return partial(texts_of, keys=self.reading.json_keys)
        check_has_turns(self.samples)
        return partial(_texts_of_turns, self.samples)


def count_ids(
    inputs: Inputs,
    tokenizer: Tokenizer,
    *,
    engine: str = "auto",
    **options: Any,
) -> NDArray[np.int64]:
    """How often `preprocess` would write each id. `options` are those of `Pass.of`."""
    going = Pass.of(**options)
    reading, samples = going.reading, going.samples
    refusal = refusal_for(engine)
    job = Job(tokenizer=tokenizer, reading=reading, samples=samples, engine_refusal=refusal)
    job.check()
    files = job.find_files(inputs)
    job = fitted_to_inputs(job, files)
    going = replace(going, reading=job.reading)

    def attempt(job: Job) -> NDArray[np.int64]:
        logger.info("Counting with %s: %s.", *job.engine)
        total = np.zeros(tokenizer.vocab_size, np.int64)

        def add(counts: NDArray[np.int64]) -> None:
            np.add(total, counts, out=total)

        going.count(files, partial(_ids_in, job), add)
        return total

    return redone_if_caught(attempt, job, files)


def _count_part(
    count: Callable[[Iterator[Batch]], T], reading: Reading, part: Assignment, report: Report
) -> tuple[Tally, tuple[T, list[str], Counter[str]]]:
    tally, skipped, notes = Tally(), list[str](), Counter[str]()

    def batches() -> Iterator[Batch]:
        for batch in part.batches(reading):
            tally.count(batch)
            yield batch
            skipped.extend(_skipped(batch, reading))  # only now, since counting may find more
            notes.update(batch.notes)
            report(tally)

    return tally, (count(batches()), skipped, notes)


def _on_texts(
    count: Callable[[Iterator[Texts]], T], read: TextReader, batches: Iterator[Batch]
) -> T:
    return count(column.texts for batch in batches for column in read(batch))


def _texts_of_turns(samples: SampleFormat, batch: Batch) -> list[TextColumn]:
    return [TextColumn.of(batch.map(partial(turn_texts, samples)))]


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
