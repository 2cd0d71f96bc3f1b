"""Which markers the engine finds itself, and which send their stretch to the reference.

An engine finds markers in one pass, leftmost and longest. The reference makes up to three: for
plain markers, for normalised ones, and for the model's own. It also passes over a special marker
that stays text, and has rules for the spaces around some. The two agree wherever no markers of
different passes overlap, and no such rule applies.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator

from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.route import DummyPrefix, NoRouteError, Route
from megatok.tokenizer.engines.suspects import Found, Strings
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import SPACE_MARK

# The only ways in which NFC makes ASCII.
_NORMALIZED_FROM = {"K": "\u212a", ";": "\u037e", "`": "\u1fef"}


class Markers:
    """A tokenizer's markers for one engine, when those in `parsed` get their ids."""

    def __init__(self, description: Description, route: Route, parsed: Collection[str]) -> None:
        every = description.all_rules()
        self._route = route
        self._rules = {spelling: every[spelling] for spelling in sorted(parsed)}
        self._normalized = {name for name, rule in self._rules.items() if rule.normalized}

        self.found_by_engine = list(filter(self._can_be_found, self._rules))
        routed = self._rules.keys() - self.found_by_engine
        if route.finds_markers:
            routed |= self._overlapping(literal=every.keys() - self._rules.keys())
        self._routed = Strings({*routed, *route.suspect_spellings})
        self._stripping = Strings(
            name for name, rule in self._rules.items() if rule.lstrip or rule.rstrip
        )
        self._any, self._in_order = Strings(self._rules), Spellings(self._rules)

    def _can_be_found(self, spelling: str) -> bool:
        if not self._route.finds_markers or self._rules[spelling].needs_reference:
            return False
        if self._route.breaks_markers and re.search(self._route.breaks_markers, spelling):
            return False
        # The engine sees our dummy prefix as a space of the text.
        return self._route.dummy_prefix is DummyPrefix.NEVER or " " not in spelling

    def _overlapping(self, literal: Collection[str]) -> set[str]:
        """One marker of each pair that one pass and several passes could resolve differently."""
        plain = self._rules.keys() - self._normalized
        own = self._route.own_markers.keys() - self._rules.keys()
        twice = {name for name, rule in self._rules.items() if rule.found_twice}
        return {
            *(outer for outer, inner in _overlaps(twice, self._rules) if outer != inner),
            *(inner for outer, inner in _overlaps(self._normalized, twice) if outer != inner),
            *(outer for outer, _ in _overlaps(literal, self._rules)),
            *(inner for _, inner in _overlaps(self._normalized, plain)),
            *(inner for _, inner in _overlaps(own, self._rules)),
        }

    def suspects(self, texts: Texts) -> Iterator[Found]:
        yield from self._routed.find(texts)
        for index, start, end in self._stripping.find(texts):
            text = texts[index]
            if text[start - 1 : start].isspace() or text[end : end + 1].isspace():
                yield index, start, end

    def find(self, texts: Texts) -> Iterator[Found]:
        return self._any.find(texts)

    def changed_by_nfc(self) -> tuple[list[str], list[str]]:
        """The sets and the characters by which normalising could make or unmake a marker."""
        if not self._route.normalizes:
            return [], []
        if not all(unicodedata.is_normalized("NFC", each) for each in self._normalized):
            raise NoRouteError("it has an added token that its own normalizer changes")
        letters = set("".join(self._rules))
        takes_accent = any(name[-1].isalpha() or name[-1] in "<=>" for name in self._normalized)
        if takes_accent or not all(map(str.isascii, letters)):
            return ["combining"], []
        return [], [source for made, source in _NORMALIZED_FROM.items() if made in letters]

    def prefix_places(self, texts: Texts) -> list[list[int]]:
        """For each text, where the reference puts a dummy prefix."""
        marked = self._any.texts_with_any(texts)
        ahead = (" ", SPACE_MARK) if self._route.dummy_prefix is DummyPrefix.UNLESS_SPACE else ()
        return [
            [
                start
                for start in (self._run_starts(text) if index in marked else (0,))
                if start < len(text) and text[start] not in ahead
            ]
            for index, text in enumerate(texts)
        ]

    def _run_starts(self, text: str) -> list[int]:
        """Where plain text starts that is encoded like a text of its own."""
        starts = [0]
        for start, end in self._in_order.find(text):
            if starts[-1:] == [start]:
                starts.pop()
            if self._route.prefixes_every_run or self._rules[text[start:end]].restarts_text:
                starts.append(end)
        return starts


def _overlaps(outers: Collection[str], inners: Collection[str]) -> Iterator[tuple[str, str]]:
    """The pairs of which the second can lie within the first, or start within it."""
    if not outers:
        return
    by_beginning = defaultdict(list)
    for inner in inners:
        for end in range(1, len(inner) + 1):
            by_beginning[inner[:end]].append(inner)
    for outer in outers:
        for start in range(len(outer)):
            for end in range(start + 1, len(outer) + 1):
                part = outer[start:end]
                if part not in by_beginning:
                    break
                if start and end == len(outer):
                    yield from ((outer, inner) for inner in by_beginning[part])
                elif part in inners:
                    yield outer, part
