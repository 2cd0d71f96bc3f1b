"""Cutting a text into stretches whose ids, each encoded as a text of its own, join to its ids."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.route import DummyPrefix, Route
from megatok.tokenizer.engines.suspects import NEAR, Suspect

_LOOK_BACK = 16  # characters: most words are shorter


class Stretch(NamedTuple):
    text: str
    reason: str | None = None
    """Why the reference must encode it, if it must."""


class Cuts:
    """The safe places of one tokenizer."""

    def __init__(self, route: Route, description: Description) -> None:
        self._candidates = re.compile(route.cuts)
        self.gap = 1 if route.dummy_prefix is DummyPrefix.ALWAYS else 0
        """The space at a cut is left out if the next stretch will get it back as its prefix."""
        fragile = {
            *route.never_cut,
            *(set(route.suspect_spellings) - description.all_rules().keys()),  # markers come next
            *self._fragile_markers(route, description),
        }
        self._normalizes = route.normalizes
        self._fragile = Spellings(fragile)
        self._reach = max(map(len, fragile), default=0) + 1

    def _fragile_markers(self, route: Route, description: Description) -> Iterable[str]:
        """Those that a cut could go through, or whose surroundings matter to them."""
        for spelling, rule in description.all_rules().items():
            has_prefix = route.dummy_prefix is not DummyPrefix.NEVER
            if has_prefix or not rule.is_plain or self._candidates.search(f"{spelling}."):
                yield spelling

    def every(self, text: str, size: int) -> list[Stretch]:
        """Stretches that end at the first safe place after `size` characters."""
        stretches, start = [], 0
        while (end := self._next(text, start + size)) < len(text):
            stretches.append(Stretch(text[start:end]))
            start = end + self.gap
        return [*stretches, Stretch(text[start:])]

    def around(self, text: str, suspects: Sequence[Suspect]) -> list[Stretch]:
        """The shortest stretches that hold the sorted `suspects`, and those between them."""
        stretches, position, place = [], 0, 0
        while place < len(suspects):
            start, end, reason = suspects[place]
            if cut := self._previous(text, position, start):
                stretches.append(Stretch(text[position:cut]))
                position = cut + self.gap
            cut = self._next(text, end)
            while place < len(suspects) and suspects[place].start < cut + NEAR:
                if suspects[place].end > cut:
                    cut = self._next(text, suspects[place].end)
                place += 1
            stretches.append(Stretch(text[position:cut], reason))
            position = cut + self.gap
        if position < len(text):
            stretches.append(Stretch(text[position:]))
        return stretches

    def _next(self, text: str, position: int) -> int:
        """The first safe place from `position` on, or the text's end."""
        while found := self._candidates.search(text, position):
            if self._is_safe(text, found.start()):
                return found.start()
            position = found.end()
        return len(text)

    def _previous(self, text: str, floor: int, position: int) -> int | None:
        """The last safe place between `floor` and `position`."""
        width = _LOOK_BACK
        while position > floor + 1:
            start = max(position - width, floor + 1)
            for found in reversed(list(self._candidates.finditer(text, start, position + 1))):
                if found.start() < position and self._is_safe(text, found.start()):
                    return found.start()
            position, width = start, width * 2
        return None

    def _is_safe(self, text: str, cut: int) -> bool:
        if not self._fragile:
            return True
        near = text[max(cut - self._reach, 0) : cut + self._reach]
        if self._normalizes and not unicodedata.is_normalized("NFC", near):
            return False  # it may become a marker
        return not self._fragile.occur_in(near)
