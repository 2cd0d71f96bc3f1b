"""Finding the places in texts that an engine may get wrong, in much less time than it encodes.

suspects.json has sets of code points, as ranges. `python -m scripts.suspects` writes it.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import compress, filterfalse, repeat
from operator import contains
from typing import NamedTuple

import msgspec
import numpy as np

from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.encoded import batches, lengths_of

NEAR = 48
"""Suspects fewer characters apart share a stretch: cutting would cost more than it saves."""
_SCAN_CHARACTERS = 1 << 16  # few enough to stay in the processor's cache
_MOST_PASSES = 6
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
        self._ascii = [chr(code) for code in np.flatnonzero(self.table[:128])]

    def find(self, texts: Sequence[str]) -> Iterator[Found]:
        """Each of these code points, or each cluster of them. Fails on a lone surrogate."""
        # Whether a string is ASCII is known without reading it.
        is_chosen = ~np.fromiter(map(str.isascii, texts), bool, len(texts))
        for character in self._ascii:
            is_chosen |= np.fromiter(map(contains, texts, repeat(character)), bool, len(texts))
        order = is_chosen.nonzero()[0].tolist()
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
    """Spellings to look for in many texts, of which few hold any.

    A regex is ten times as fast if all that it matches starts with one character, and a search for
    a single character is faster still. So each such group first asks for its symbols.
    """

    def __init__(self, spellings: Iterable[str]) -> None:
        by_initial = defaultdict(list)
        for spelling in spellings:
            by_initial[spelling[0]].append(spelling)
        groups = list(by_initial.values())
        if len(groups) > _MOST_PASSES:
            groups = [[spelling for group in groups for spelling in group]]
        self._groups = [(_shared_symbols(group), Spellings(group)) for group in groups]

    def texts_with_any(self, texts: Sequence[str]) -> set[int]:
        return {
            index
            for index, spellings in self._candidates(texts)
            if spellings.occur_in(texts[index])
        }

    def find(self, texts: Sequence[str]) -> Iterator[Found]:
        for index, spellings in self._candidates(texts):
            for start, end in spellings.find(texts[index]):
                yield index, start, end

    def _candidates(self, texts: Sequence[str]) -> Iterator[tuple[int, Spellings]]:
        for symbols, spellings in self._groups:
            indices: Iterable[int] = range(len(texts))
            for symbol in symbols:
                indices = [index for index in indices if symbol in texts[index]]
            yield from zip(indices, repeat(spellings))


def _shared_symbols(spellings: list[str]) -> list[str]:
    """The highest first, since `|` is rarer in text than `<`."""
    shared = set(spellings[0]).intersection(*spellings)
    return sorted(filterfalse(str.isalnum, shared), reverse=True)[:3]


def matches(pattern: str, texts: Sequence[str]) -> Iterator[Found]:
    compiled = re.compile(pattern)
    for index in compress(range(len(texts)), map(compiled.search, texts)):
        for found in compiled.finditer(texts[index]):
            yield index, *found.span()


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
