"""Going through a corpus without writing anything: for its texts, or for how often ids occur."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.options import Reading
from megatok.data.reading.pieces import Piece
from megatok.data.reading.plan import shares
from megatok.data.reading.records import texts_of
from megatok.data.reading.sources import Inputs, find_sources
from megatok.data.run.pipeline import DISTRUSTED, announce_redo, as_keys, executor_factory
from megatok.data.run.walk import BadRecord, Progress, Walk
from megatok.data.run.worker import Result, Worker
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
    """A corpus's texts in order, a block at a time. `options` are the fields of `Reading`."""
    reader = _TextReader(Reading(json_keys=as_keys(json_keys), **options))
    walk = Walk(shares(find_sources(inputs), None), reader.reading, progress=progress)
    for _, bad in walk.results(reader):
        _log_skipped(bad)
        yield reader.texts


def count_ids(
    inputs: Inputs,
    tokenizer: Tokenizer,
    *,
    json_keys: Sequence[str] = ("text",),
    workers: int | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> NDArray[np.int64]:
    """How often `preprocess` would write each id."""
    sources = find_sources(inputs)

    def count(worker: Worker) -> NDArray[np.int64]:
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        walk = Walk(shares(sources, None), worker.reading, progress=progress)
        logger.info("Counting with %s: %s.", worker.encoder.name, worker.encoder.reason)
        with executor_factory("local", workers, None)(worker) as executor:
            for result, bad in walk.results(executor):
                _log_skipped(bad)
                for documents in result.outputs:
                    counts += np.bincount(documents.tokens, minlength=len(counts))
        return counts

    worker = Worker(tokenizer=tokenizer, reading=Reading(json_keys=as_keys(json_keys), **options))
    try:
        return count(worker)
    except EngineMismatchError as error:
        announce_redo(error, sources)
        return count(replace(worker, engine_refusal=DISTRUSTED))


class _TextReader:
    """An executor that only reads, here and now, and holds on to the latest piece's texts."""

    parallelism = 0

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.texts: list[str] = []

    def submit(self, piece: Piece) -> Future[Result]:
        block = piece.read(self.reading)
        rows = zip(*texts_of(block, self.reading.json_keys), strict=True)
        values = ([value] if isinstance(value, str) else value for row in rows for value in row)
        self.texts = [text for value in values for text in value]
        future: Future[Result] = Future()
        future.set_result(Result.of(block, [], []))
        return future


def _log_skipped(bad: list[BadRecord]) -> None:
    for record in bad:
        logger.warning("Skipped %a", str(record))
