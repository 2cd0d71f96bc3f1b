"""What an engine is to the rest of the pipeline."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Encoded(NamedTuple):
    """The ids of several texts, back to back."""

    ids: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Encoded":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)


Engine = Callable[[list[str]], Encoded]


class NoRouteError(Exception):
    """No engine is known to agree with this tokenizer. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Route:
    """An engine for one tokenizer, with all that it is known to get wrong."""

    name: str
    load: Callable[[], Engine]
    suspects: Sequence[str] = ()
    """Names in suspects.json: the code points that send a text to the reference."""
    spellings: frozenset[str] = frozenset()
    """Strings that do the same."""
    is_suspect: Callable[[str], object] | None = None
    """A test for what neither of those can express."""
    distrusted_ids: Sequence[int] = ()
    """A text for which the engine gives one of these goes to the reference after all."""


@contextmanager
def temporary_file(content: bytes) -> Iterator[str]:
    """For the engines that load only from a path."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name
