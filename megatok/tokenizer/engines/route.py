"""What is known about an engine for one model: how to load it, and all that it gets wrong."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from megatok.errors import MegatokError
from megatok.tokenizer.engines.libraries import Loader
from megatok.tokenizer.formats.tokenizer_json import Definition

DISTRUSTED = -1
"""In a table of ids: the text around this token goes to the reference after all."""
MOST_UNBROKEN_FOR_TOKENIZERS = 2 << 20
"""tokenizers and tokie need some 200 bytes of memory for each byte that they get at once."""
REFERENCES = ("sentencepiece", "tiktoken", "tokenizers")


class NoRouteError(MegatokError):
    """No engine is known to agree with this tokenizer. The message says why."""


class DummyPrefix(Enum):
    """When the reference puts a space before a text. No engine is asked to do so itself."""

    NEVER = auto()
    ALWAYS = auto()
    UNLESS_SPACE = auto()


@dataclass(frozen=True, kw_only=True)
class Route:
    """It is plain data, so that the cache can keep it."""

    name: str
    load: Loader
    """Called with the markers to find and their ids, it gives the loaded library."""
    model_ids: list[int]
    """For each of the engine's ids, the model's id or DISTRUSTED."""

    finds_markers: bool = False
    """Whether the engine finds markers, and its tokens spell the text."""
    own_markers: Mapping[str, int] = field(default_factory=dict)
    """What the model itself takes whole from the text between markers, with the engine's ids."""
    breaks_markers: str | None = None
    """A regex that matches in those markers that a cut or a joint between texts could spoil."""
    dummy_prefix: DummyPrefix = DummyPrefix.NEVER
    prefixes_every_run: bool = False
    """Whether that space also comes after every marker."""
    normalizes: bool = False
    """Whether the text is put into NFC."""

    cuts: str
    """A regex that matches one character, before which a text may be cut without changing ids."""
    never_cut: Collection[str] = ()
    """Strings near which that does not hold."""
    most_unbroken: int = 16 << 20
    """Bytes without a cut that a job takes. Libraries need some 30 bytes of memory for each."""
    longest: int = sys.maxsize
    """The engine gets no text of more characters."""

    suspect_sets: Sequence[str] = ()
    """Names in suspects.json. The text around these code points goes to the reference."""
    suspect_characters: Collection[str] = ()
    suspect_spellings: Collection[str] = ()
    """And so does the text around these characters and strings,"""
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


def merges_among(model: Definition, tokens: Collection[str]) -> list[tuple[str, str]]:
    """The model's merges of those tokens, each once.

    Of a merge that is listed twice, tokenizers takes the last and gigatoken the first.
    """
    pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
    kept = [(left, right) for left, right in pairs if left in tokens and right in tokens]
    return list(dict.fromkeys(reversed(kept)))[::-1]
