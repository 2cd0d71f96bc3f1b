"""What each kind of condition asks of a value, which is a bad record if it cannot be compared."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from megatok.data.reading.conditions.kinds import NUMBER, TEXT, Kind
from megatok.errors import RecordError

ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EMPTY_CELLS = ("", "NaN", "nan")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_EXACT_IN_FLOAT = 2**53


@dataclass(frozen=True, kw_only=True)
class Condition(ABC):
    spelling: str
    field: str
    is_negated: bool = False
    list_checksum: str | None = None
    """Of its `@FILE`, if it has one."""

    @property
    def label(self) -> str:
        """What the summary calls it."""
        return self.spelling

    def holds(self, value: Any) -> bool | None:
        """None where the value is missing, unless that is what the condition asks about."""
        is_missing = value is None or value != value  # only NaN differs from itself
        found = self._matches_missing() if is_missing else self._matches(value)
        return None if found is None else found != self.is_negated

    def holds_for_all(self, values: list[Any]) -> list[bool] | None:
        """The same for many values, if they are so plain that it takes no Python for each."""
        return None

    @abstractmethod
    def _matches(self, value: Any) -> bool | None: ...

    def _matches_missing(self) -> bool | None:
        return None

    def _unlike(self, value: Any, what: str, remedy: str) -> RecordError:
        return RecordError(
            f"{self.field!r} holds {value!r:.30}, which --where cannot compare with {what}. "
            f"{remedy}"
        )


@dataclass(frozen=True, kw_only=True)
class Comparison(Condition):
    """Whether a value is one of the constants, or stands in an order to the only one."""

    kind: Kind | None
    """None if it asks only whether the value is missing."""
    constants: frozenset[Any]
    order: str | None = None
    null: str | None = None
    """How it spells null, if that is among its values."""

    def holds_for_all(self, values: list[Any]) -> list[bool] | None:
        types = set(map(type, values))
        if self.kind == TEXT and types == {str} and not self.null:
            found: Iterable[Any] = values
        elif self.kind == NUMBER and types == {int}:
            found = values
        elif self.kind == NUMBER and types == {float} and not any(map(math.isnan, values)):
            found = map(self._before_rounding.get, values, values)
        else:
            return None
        if self.order:
            [constant] = self.constants
            matches = map(ORDERS[self.order], found, repeat(constant))
        else:
            matches = map(self.constants.__contains__, found)
        return list(map(operator.not_, matches) if self.is_negated else matches)

    def _matches_missing(self) -> bool | None:
        return True if self.null else None

    def _matches(self, value: Any) -> bool | None:
        if isinstance(value, str):
            if value in _EMPTY_CELLS and self.kind != TEXT:
                return self._matches_missing()
            if value == self.null and value not in self.constants:
                other = "none" if value == "null" else "null"
                remedy = f'Write "{value}" in quotes for the text, or {other} for a missing value'
                raise self._unlike(value, f"{value}, as that could mean either", remedy)
        if self.kind is None:
            return False
        found = self.kind.of(value)
        if found is None:
            raise self._unlike(value, self.kind.name, "In a condition, quotes make a value text")
        if type(value) is float:
            found = self._before_rounding.get(found, found)
        if self.order:
            [constant] = self.constants
            return ORDERS[self.order](found, constant)
        return found in self.constants

    @cached_property
    def _before_rounding(self) -> dict[float, float]:
        """A column of 32-bit floats holds 0.7 as 0.699999988, which must still pass ">=0.7"."""
        return {
            float(np.float32(each)): each
            for each in self.constants
            if isinstance(each, float) and abs(each) <= _LARGEST_FLOAT32
        }


@dataclass(frozen=True, kw_only=True)
class Listed(Condition):
    """Whether a value is a line of a file: the same text, or the same whole number."""

    lines: frozenset[str]

    @property
    def label(self) -> str:
        """Beside the number of records removed, the list's length shows that some were missed."""
        return f"{self.spelling} ({len(self.lines):,} listed)"

    def _matches_missing(self) -> None:
        """To keep such a record could defeat a takedown, and to drop it could lose a corpus."""
        if self.is_negated:
            raise RecordError(
                f"the record has no {self.field!r}, so --where cannot tell if it is on the list. "
                f"Put '{self.field}!=null' first to leave such records out, or run their files "
                "apart."
            )

    def _matches(self, value: Any) -> bool:
        if isinstance(value, str):
            return value.strip() in self.lines
        number = NUMBER.of(value)
        # pandas makes floats of a column of ids that has gaps, and large ones lose digits.
        if number is None or not (isinstance(number, int) or _is_exact_integer(number)):
            raise self._unlike(value, "a list", "A list is for texts and whole numbers")
        if isinstance(self._numbers, str):
            raise self._unlike(value, f"the line {self._numbers!r:.40}", "Take that off the list")
        return number in self._numbers

    @cached_property
    def _numbers(self) -> frozenset[int] | str:
        """Or else a line that is none."""
        try:
            return frozenset(map(int, self.lines))
        except ValueError:
            return min(line for line in self.lines if not isinstance(NUMBER.of(line), int))


@dataclass(frozen=True, kw_only=True)
class Containing(Condition):
    """Whether a text, or any text within a list or an object, holds one of the phrases."""

    phrases: tuple[str, ...]

    def __post_init__(self) -> None:
        _ = self._search  # before the workers are forked, so that they share it

    def _matches(self, value: Any) -> bool:
        if not isinstance(value, str | bytes | list | dict):
            raise self._unlike(value, "text", "Use contains on a field that holds text")
        return any(map(self._search, _texts_within(value)))

    @cached_property
    def _search(self) -> Callable[[str], object]:
        if len(self.phrases) == 1:
            return lambda text: self.phrases[0] in text
        from ahocorasick_rs import BytesAhoCorasick

        # Its search in strings would also work out which character each byte belongs to.
        automaton = BytesAhoCorasick(map(str.encode, self.phrases))
        return lambda text: automaton.find_matches_as_indexes(text.encode())

    def __getstate__(self) -> dict[str, Any]:
        """The automaton does not pickle."""
        return {name: value for name, value in vars(self).items() if name != "_search"}


def _is_exact_integer(number: float) -> bool:
    return number.is_integer() and abs(number) < _EXACT_IN_FLOAT


def _texts_within(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str() as text:
                yield text
            case bytes() as content:  # Parquet has binary columns
                yield content.decode(errors="replace")
            case list() as values:
                waiting += values
            case dict() as fields:
                waiting += fields.values()
