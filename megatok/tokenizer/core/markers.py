"""Finding the spellings of whole tokens, such as `</s>` or `<motion_7>`, in text."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

Span = tuple[int, int]


class Spellings:
    """A set of strings to search for: leftmost first, and the longest where several start."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = frozenset(spellings)

    def __bool__(self) -> bool:
        return bool(self._spellings)

    def find(self, text: str) -> Iterator[Span]:
        position = 0
        while candidate := self._candidates.search(text, position):
            start = candidate.start()
            position = start + 1
            for length in self._lengths:
                if start + length <= len(text) and text[start : start + length] in self._spellings:
                    position = start + length
                    yield start, position
                    break

    def occur_in(self, text: str) -> bool:
        return self._candidates.search(text) is not None and any(self.find(text))

    @cached_property
    def _lengths(self) -> list[int]:
        return sorted(set(map(len, self._spellings)), reverse=True)

    @cached_property
    def _candidates(self) -> re.Pattern[str]:
        # Numbered tokens come by the thousand, and an alternative for each is slow to compile and
        # to run. One pattern per family finds candidates, and `find` looks those up.
        families = {_DIGITS.sub("0", spelling) for spelling in self._spellings}
        digits = f"[0-9]{{1,{max(self._lengths, default=1)}}}"
        patterns = sorted(re.escape(family).replace("0", digits) for family in families)
        return re.compile("|".join(patterns) or r"\A(?!)")


_DIGITS = re.compile("[0-9]+")
