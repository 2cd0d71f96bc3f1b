"""Keeping users' text as text: control tokens that it spells pass a template in disguise."""

import json
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span, Spellings

# Yi syllables and rare ideographs: neither trimming, changing case nor repr() alters them.
_SUBSTITUTES = (range(0xA000, 0xA48D), range(0x20000, 0x2A6D7))


class ControlSpellings(Spellings):
    """The spellings that content must not turn into tokens."""

    def __init__(self, spellings: frozenset[str]) -> None:
        super().__init__(spellings)
        self.openers = "".join(sorted({spelling[0] for spelling in spellings}))
        self.opener = re.compile(f"[{re.escape(self.openers)}]" if spellings else r"\A(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._beginnings = {each[:end] for each in spellings for end in range(1, len(each))}

    def unfinished_at(self, text: str) -> list[int]:
        """Where `text` ends in part of a spelling, which whatever follows might complete."""
        text = text.rstrip()
        found = self.opener.finditer(text, max(len(text) - self._longest, 0))
        return [each.start() for each in found if text[each.start() :] in self._beginnings]


control_spellings = lru_cache(maxsize=16)(ControlSpellings)


class Disguise:
    """For one conversation, swaps the first character of each control spelling for a substitute.

    Lengths stay, so spans found in the disguised rendering hold for the true one. `everything`
    is all that the rendering is made of, in which the substitutes must not occur.
    """

    def __init__(self, controls: ControlSpellings, everything: object) -> None:
        self._controls, self._everything = controls, everything
        self._substitutes: dict[str, str] = {}
        self.spelled = False
        """Whether a whole control token was met."""

    def text(self, text: str, controls: ControlSpellings | None = None) -> str:
        controls = controls or self._controls
        for opener in controls.openers:  # `in` is many times faster than a pattern
            if opener in text:
                break
        else:
            return text
        text = self._swap(text, controls.unfinished_at(text))
        while starts := [start for start, _ in controls.find(text)]:  # one may hold another
            self.spelled = True
            text = self._swap(text, starts)
        return text

    def value(self, value: Any) -> Any:
        """A disguised copy of a JSON value. A template is never handed any other object."""
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(each) for each in value]
        raise TokenizationError(
            f"The conversation holds a {type(value).__name__}: {value!r:.60}. Give JSON values."
        )

    def lift(self, rendered: str) -> tuple[str, list[Span]]:
        """The true text, and the characters that no control token may cover."""
        if not self._substitutes:
            return rendered, []
        substitute = re.compile(f"[{''.join(self._substitutes.values())}]")
        literal = [found.span() for found in substitute.finditer(rendered)]
        for original, swapped in self._substitutes.items():
            # A template that escapes to ASCII would have left the original as it is.
            escaped = json.dumps(swapped)[1:-1]
            if escaped in rendered:
                raise TokenizationError(
                    "The chat template escapes text that spells a control token, so that text "
                    "cannot be kept apart from the template's own. Remove it from the conversation."
                )
            rendered = rendered.replace(swapped, original)
        return rendered, literal

    def _swap(self, text: str, places: list[int]) -> str:
        pieces, position = [], 0
        for place in places:
            pieces += [text[position:place], self._substitute(text[place])]
            position = place + 1
        return "".join([*pieces, text[position:]])

    def _substitute(self, original: str) -> str:
        if original not in self._substitutes:
            free = (each for each in map(chr, chain(*_SUBSTITUTES)) if each not in self._taken)
            if (found := next(free, None)) is None:
                raise TokenizationError("The conversation uses too many rare characters. Split it.")
            self._substitutes[original] = found
            self._taken.add(found)
        return self._substitutes[original]

    @cached_property
    def _taken(self) -> set[str]:
        return set(repr(self._everything))
