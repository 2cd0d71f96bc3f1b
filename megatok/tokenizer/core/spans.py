"""Ids together with the characters that they cover."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from megatok.tokenizer.core.markers import Span

_WORD = re.compile(r"\S+")


class Place(Enum):
    """Where a run of plain text stands, for backends that treat the ends of a text specially."""

    WHOLE = auto()
    FIRST = auto()
    LATER = auto()


class Encoding(NamedTuple):
    """Ids, and the characters of the text that each one covers."""

    ids: list[int]
    spans: list[Span]


def within(spans: Sequence[Span] | None, start: int, end: int) -> list[Span] | None:
    """Those of the sorted `spans` that touch `start:end`, counted from `start`."""
    if spans is None:
        return None
    first = bisect_left(spans, start + 1, key=lambda span: span[1])
    last = bisect_left(spans, end, key=lambda span: span[0])
    return [(left - start, right - start) for left, right in spans[first:last]]


def word_spans(text: str) -> list[Span]:
    return [word.span() for word in _WORD.finditer(text)]


def piece_spans(pieces: Sequence[bytes], text: str) -> list[Span] | None:
    """The characters that each piece has bytes of. None unless the pieces join to `text`."""
    import numpy as np

    content = text.encode()
    if b"".join(pieces) != content:
        return None
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    ends = lengths.cumsum()
    starts = ends - lengths
    if not text.isascii():
        characters = (np.frombuffer(content, np.uint8) & 0xC0 != 0x80).cumsum()
        starts, ends = characters[starts] - 1, characters[ends - 1]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))
