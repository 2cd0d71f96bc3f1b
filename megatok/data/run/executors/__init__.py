"""Where pieces of work run. An executor has no say in what they give, or in their order."""

from concurrent.futures import Future
from typing import Protocol

from megatok.data.reading.pieces import Piece
from megatok.data.run.worker import Result


class Executor(Protocol):
    @property
    def parallelism(self) -> int:
        """How many pieces it can work on at once."""

    def submit(self, piece: Piece) -> Future[Result]: ...
