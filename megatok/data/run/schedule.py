"""Handing parts to an executor, taking their results in order, and counting what is done."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from megatok.data.reading.batches import Batch
from megatok.data.reading.options import check_choice
from megatok.data.run.executors.local import available_cpus, local_executor
from megatok.data.run.executors.ray import ray_executor
from megatok.data.run.parts import Assignment
from megatok.data.store.writer import Progress
from megatok.errors import ConfigError

EXECUTORS = ("local", "ray")
PARTS_AHEAD = 4  # for each worker: enough that one slow part does not leave the others idle
_BYTES_WORTH_ARROW = 1 << 15
_PROGRESS_SECONDS = 0.1


@dataclass
class Tally:
    """What has been read so far. This is all that the main process sees of a part."""

    records: int = 0
    skipped: int = 0
    stored_bytes: int = 0
    input_bytes: int = 0
    """After decompression."""
    usage: Counter[str] = field(default_factory=Counter)
    """Bytes of text, by whether the engine or the reference encoded them."""

    def count(self, batch: Batch) -> None:
        self.records += batch.records_read
        self.stored_bytes += batch.stored_bytes
        self.input_bytes += batch.size

    def add(self, other: "Tally") -> None:
        self.records += other.records
        self.skipped += other.skipped
        self.stored_bytes += other.stored_bytes
        self.input_bytes += other.input_bytes
        self.usage.update(other.usage)


Value = TypeVar("Value")
Report = Callable[[Tally], None]
Work = Callable[[Assignment, Report], tuple[Tally, Value]]
"""What a worker does with a part. It reports its tally as it goes, and returns it with a value."""


class Executor(Protocol):
    @property
    def parallelism(self) -> int:
        """How many parts it can work on at once."""

    def submit(self, assignment: Assignment, report: Report) -> Future[Any]:
        """`report` may be called on any thread, or never."""


StartExecutor = Callable[[Work[Any]], AbstractContextManager[Executor]]


def choose_executor(executor: str, workers: int | None, ray_address: str | None) -> StartExecutor:
    check_choice("executor", executor, EXECUTORS)
    if executor == "ray":
        return partial(ray_executor, address=ray_address)
    if ray_address:
        raise ConfigError("--ray-address is set, but the executor is local. Add --executor ray.")
    if workers is not None and workers < 1:
        raise ConfigError(f"workers is {workers}. Give at least 1.")
    return partial(local_executor, processes=workers or available_cpus())


@dataclass
class Scheduler:
    """Runs parts, and tells `progress` how far they are, always on the caller's thread."""

    start_executor: StartExecutor
    progress: Callable[[Progress], None] | None
    total_bytes: int | None
    made: Tally = field(default_factory=Tally)
    """Of the parts that this run made."""
    reused: Tally = field(default_factory=Tally)
    """Of the parts that it passed over."""
    _running: dict[str, Tally] = field(default_factory=dict)

    def run(
        self,
        work: Work[Value],
        parts: Iterable[Assignment],
        take: Callable[[Assignment, Value], None],
        *,
        ahead: float = PARTS_AHEAD,
        found: Callable[[Assignment], Value | None] = lambda part: None,
    ) -> None:
        """Have the parts made, and `take` each in its turn.

        Only `ahead` parts a worker are begun before their turn, which bounds memory and disk.
        `found` gives the value of a part that an earlier run has made.
        """
        pending: deque[tuple[Assignment, Future[Any]]] = deque()
        if self.total_bytes is None or self.total_bytes > _BYTES_WORTH_ARROW:
            import pyarrow.json  # noqa: F401 - once before the fork, and not in every worker
        with self.start_executor(work) as executor:
            for part in parts:
                if (value := found(part)) is None:
                    future = executor.submit(part, partial(self._running.__setitem__, part.name))
                else:
                    self.reused.stored_bytes += part.stored_bytes
                    future = Future()
                    future.set_result((Tally(), value))
                pending.append((part, future))
                while len(pending) > ahead * executor.parallelism:
                    self._finish(*pending.popleft(), take)
            while pending:
                self._finish(*pending.popleft(), take)

    def _finish(
        self, part: Assignment, future: Future[Any], take: Callable[[Assignment, Any], None]
    ) -> None:
        while wait([future], _PROGRESS_SECONDS).not_done:
            self._show_progress()
        tally, value = future.result()
        self._running.pop(part.name, None)
        self.made.add(tally)
        take(part, value)
        self._show_progress()

    def _show_progress(self) -> None:
        if self.progress:
            tallies = [self.reused, self.made, *self._running.copy().values()]
            done = sum(tally.stored_bytes for tally in tallies)
            records = sum(tally.records for tally in tallies)
            self.progress(Progress(min(done, self.total_bytes or done), self.total_bytes, records))
