"""Walking through a corpus piece by piece, in order, and keeping the place."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from megatok.data.reading.options import Reading
from megatok.data.reading.pieces import Piece
from megatok.data.reading.plan import Share, plan
from megatok.data.run.executors import Executor
from megatok.data.run.worker import Result
from megatok.errors import FileError, RecordError

PIECES_AHEAD = 4  # enough that one slow piece does not leave the other workers idle


class Progress(NamedTuple):
    done_bytes: int
    total_bytes: int | None
    """Of the files as they are stored. None if a pipe is among them."""
    records: int


@dataclass
class Place:
    """How far a walk has come. From a copy, another walk can go on."""

    share: int = 0
    pieces: int = 0
    units: int = 0
    """The lines or rows in those pieces of the share."""
    records: int = 0
    skipped: int = 0
    input_bytes: int = 0


class BadRecord(NamedTuple):
    file: str
    unit: str
    number: int
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}: {self.cause.rstrip('.')}."


@dataclass
class Walk:
    shares: Sequence[Share]
    reading: Reading
    place: Place = field(default_factory=Place)
    progress: Callable[[Progress], None] | None = None

    def results(self, executor: Executor) -> Iterator[tuple[Result, list[BadRecord]]]:
        """Each piece's result, with the records that it skipped. `place` then lies after it."""
        before = [0]
        for share in self.shares:
            before.append(before[-1] + len(share.bytes))
        has_pipe = any(share.source.size is None for share in self.shares)
        self._units_before: dict[int, int] = {}
        for number, piece, future in self._submitted(executor):
            result, place = future.result(), self.place
            if number != place.share:
                place.share, place.pieces, place.units = number, 0, 0
            bad = self._located(result, piece)
            if bad and self.reading.on_bad_record == "error":
                raise RecordError(
                    f"{bad[0]} (--on-bad-record skip goes on, and lists such records.)"
                )
            place.pieces += 1
            place.units += result.extent
            place.records += result.records
            place.skipped += len(bad)
            place.input_bytes += result.size
            yield result, bad
            if self.progress:
                done = before[number] + piece.reached - self.shares[number].bytes.start
                total = None if has_pipe else before[-1]
                self.progress(Progress(min(done, total or done), total, place.records))
        for share in self.shares:
            if share.source.changed():
                raise FileError(f"{share.source} changed during the run. Start the run again.")

    def _submitted(self, executor: Executor) -> Iterator[tuple[int, Piece, Future[Result]]]:
        """Runs ahead by a few pieces a worker and no further, which is what bounds memory."""
        pending: deque[tuple[int, Piece, Future[Result]]] = deque()
        first, done = self.place.share, self.place.pieces
        for number in range(first, len(self.shares)):
            pieces = plan(self.shares[number], self.reading)
            for piece in islice(pieces, done if number == first else 0, None):
                pending.append((number, piece, executor.submit(piece)))
                while len(pending) > PIECES_AHEAD * executor.parallelism:
                    yield pending.popleft()
        while pending:
            yield pending.popleft()

    def _located(self, result: Result, piece: Piece) -> list[BadRecord]:
        if not result.bad:
            return []
        number = self.place.share
        if number not in self._units_before:  # a shard counts the lines before it only on need
            share = self.shares[number]
            first = next(plan(share, self.reading)) if share.bytes.start else None
            self._units_before = {number: first.units_before() if first else 0}
        start = self._units_before[number] + self.place.units + 1
        return [
            BadRecord(str(piece.source), piece.unit, start + position, cause)
            for position, cause in sorted(result.bad.items())
        ]
