"""What is known about an engine for one model: how to load it, and all that it gets wrong."""

import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from megatok.errors import MegatokError
from megatok.tokenizer.engines.encoded import Encoded

DISTRUSTED = -1
"""In a table of ids: the text around this token goes to the reference after all."""
SPACE_MARK = "\u2581"


class NoRouteError(MegatokError):
    """No engine is known to agree with this tokenizer. The message says why."""


class Library(NamedTuple):
    """An engine's library with a vocabulary loaded. Its ids are the engine's own."""

    encode: Callable[[Sequence[str]], Encoded]
    pieces: Callable[[], Mapping[int, bytes]] = dict


class DummyPrefix(Enum):
    """When the reference puts a space before a text. No engine is asked to do so itself."""

    NEVER = auto()
    ALWAYS = auto()
    UNLESS_SPACE = auto()


@dataclass(frozen=True, kw_only=True)
class Route:
    name: str
    load: Callable[[Mapping[str, int]], Library]
    """Takes the markers to find, with their ids. Raises NoRouteError for an unfit vocabulary."""
    model_ids: Sequence[int]
    """For each of the engine's ids, the model's id or DISTRUSTED."""

    finds_markers: bool = False
    """Whether the engine finds markers, and its tokens spell the text."""
    own_markers: Mapping[str, int] = field(default_factory=dict)
    """What the model itself takes whole from the text between markers, with the engine's ids."""
    dummy_prefix: DummyPrefix = DummyPrefix.NEVER
    prefixes_every_run: bool = False
    """Whether that space also comes after every marker."""
    normalizes: bool = False
    """Whether the text is put into NFC."""

    cuts: str
    """A regex that matches one character, before which a text may be cut without changing ids."""
    never_cut: Collection[str] = ()
    """Strings near which that does not hold."""
    longest: int = sys.maxsize
    """The engine gets no text of more characters."""

    suspect_sets: Sequence[str] = ()
    """Names in suspects.json. The text around these code points goes to the reference."""
    suspect_spellings: Collection[str] = ()
    """And so does the text around these strings,"""
    suspect_pattern: str | None = None
    """and around what this regex matches."""


def with_fillers(
    vocab: Mapping[str, int], missing: Collection[str]
) -> tuple[dict[str, int], list[int]]:
    """`vocab` with further tokens that the engine needs but must not give, and its `model_ids`."""
    if len(set(vocab.values())) < len(vocab):
        raise NoRouteError("two of its tokens have the same id")
    size = max(vocab.values(), default=-1) + 1
    fillers = {token: size + place for place, token in enumerate(sorted(missing))}
    return {**vocab, **fillers}, [*range(size), *[DISTRUSTED] * len(fillers)]


@contextmanager
def temporary_file(content: bytes) -> Iterator[str]:
    """For the engines that load only from a path."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name
