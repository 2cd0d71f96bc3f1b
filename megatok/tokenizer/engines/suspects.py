"""Finding the places in texts that an engine may get wrong, in much less time than it encodes.

Each search first rules texts out on their bytes, and makes strings only of the few that remain.
suspects.json has sets of code points, as ranges. `python -m scripts.suspects` writes it.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.encoded import batches, lengths_of
from megatok.tokenizer.engines.sieve import Sieve
from megatok.tokenizer.engines.texts import Texts

NEAR = 48
"""Suspects fewer characters apart share a stretch: cutting would cost more than it saves."""
_SCAN_CHARACTERS = 1 << 16  # few enough to stay in the processor's cache
_NEW_IN_UNICODE_16, _NEW_IN_UNICODE_17 = "\u1c89", "\u088f"  # both are letters

Found = tuple[int, int, int]
"""The index of a text, and a start and an end in it."""


class Suspect(NamedTuple):
    start: int
    end: int
    reason: str


class CodePoints:
    """The union of some of the sets in suspects.json, and of further `characters`."""

    def __init__(self, names: Sequence[str], characters: Iterable[str] = ()) -> None:
        self.table = np.zeros(sys.maxunicode + 1, bool)
        self.table[list(map(ord, characters))] = True
        for name in names:
            for span in _sets()[name].split():
                first, _, last = span.partition("-")
                self.table[int(first, 16) : int(last or first, 16) + 1] = True
        self._sieve = Sieve(self._beginnings())

    def _beginnings(self) -> Iterator[bytes]:
        """The first three bytes of each. From U+10000 on, 64 neighbours share them."""
        basic = np.flatnonzero(self.table[:0x10000])
        beyond = 0x10000 + 64 * np.flatnonzero(self.table[0x10000:].reshape(-1, 64).any(axis=1))
        for code in [*basic.tolist(), *beyond.tolist()]:
            yield chr(code).encode(errors="surrogatepass")[:3]

    def find(self, texts: Texts) -> Iterator[Found]:
        """Each of these code points, or each cluster of them."""
        order = self._sieve.candidates(texts)
        chosen = [texts[index] for index in order]
        for batch in batches(lengths_of(chosen), _SCAN_CHARACTERS):
            for place, start, end in self._scan(chosen[batch]):
                yield order[batch.start + place], start, end

    def _scan(self, texts: list[str]) -> Iterable[Found]:
        codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
        positions = self.table.take(codes, mode="wrap").nonzero()[0]  # "wrap" is the fastest mode
        if not len(positions):
            return ()
        lengths = lengths_of(texts)
        bounds = lengths.cumsum()
        owners = bounds.searchsorted(positions, "right")
        positions -= (bounds - lengths)[owners]
        apart = (owners[1:] != owners[:-1]) | (positions[1:] - positions[:-1] > NEAR)
        firsts, lasts = np.append(True, apart), np.append(apart, True)
        columns = owners[firsts], positions[firsts], positions[lasts] + 1
        return zip(*(column.tolist() for column in columns), strict=True)


class Strings:
    """Spellings to look for in many texts, of which few hold any."""

    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = list(spellings)
        self._spellings = Spellings(spellings)
        self._sieve = Sieve(spelling.encode(errors="surrogatepass") for spelling in spellings)

    def texts_with_any(self, texts: Texts) -> set[int]:
        candidates = self._sieve.candidates(texts)
        return {index for index in candidates if self._spellings.occur_in(texts[index])}

    def find(self, texts: Texts) -> Iterator[Found]:
        for index in self._sieve.candidates(texts):
            for start, end in self._spellings.find(texts[index]):
                yield index, start, end


def matches(pattern: str, texts: Texts, markers: Iterable[Found] = ()) -> Iterator[Found]:
    """As a regex of bytes, `pattern` must match in every text in which it matches as it is.

    What follows one of the `markers` is split as a text of its own, so it is tried as one too.
    """
    in_bytes, in_text = re.compile(pattern.encode()), re.compile(pattern)
    for index in compress(range(len(texts)), map(in_bytes.search, texts.contents())):
        for found in in_text.finditer(texts[index]):
            yield index, *found.span()
    for index, _, start in markers:
        if first := in_text.match(texts[index][start : start + NEAR]):
            yield index, start, start + first.end()


def unicode_sets(letters_among: Callable[[str], str]) -> list[str]:
    """The further sets for a reference whose regex finds these letters in a text.

    The families' sets were swept against Unicode 16. With any other version, all that Unicode 14
    lacks is suspect.
    """
    known = letters_among(_NEW_IN_UNICODE_16 + _NEW_IN_UNICODE_17)
    return [] if known == _NEW_IN_UNICODE_16 else ["unsettled", "new-emoji"]


@cache
def _sets() -> dict[str, str]:
    content = files(__package__).joinpath("suspects.json").read_bytes()
    return msgspec.json.decode(content, type=dict[str, str])
