"""The comparisons of `--where`, such as `score>=0.5`. They are parsed, never run as code."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np

from megatok.errors import ConfigError, RecordError

Constant = str | int | float | bool | None

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_KEYWORDS: dict[str, Constant] = {"true": True, "false": False, "null": None, "none": None}
_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s"'<>=!,()\[\]&|]++)"""
_CONDITION = re.compile(
    rf"""\s*(?P<field>{_WORD})
    (?: \s*(?P<sign>[<>!=]=|[<>=])\s*(?P<value>{_WORD})
      | \s+(?P<membership>(?:not\s+)?in)\s*[(\[]\s*(?P<values>{_WORD}(?:\s*,\s*{_WORD})*+)\s*[)\]]
    )
    (?:\s*\Z|\s+and\s+(?=\S))""",
    re.VERBOSE | re.IGNORECASE,
)
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Condition:
    field: str
    sign: str
    """One of <, <=, >, >=, "in" and "not in". An equation is "in" with one constant."""
    constants: tuple[Constant, ...]

    def holds(self, value: Any) -> bool | None:
        """None where the value is missing, unless that is what the condition asks about."""
        if self._is_missing(value):
            return self.sign == "in" if None in self.constants else None
        pairs = [(self._like(each, value), each) for each in self.constants if each is not None]
        if self.sign in _ORDERS:
            return _ORDERS[self.sign](*pairs[0])
        is_among = any(found == constant for found, constant in pairs)
        return is_among if self.sign == "in" else not is_among

    def _is_missing(self, value: Any) -> bool:
        if isinstance(value, str):  # a spreadsheet's cell, where a number is expected
            is_compared_as_text = any(isinstance(each, str) for each in self.constants)
            return not is_compared_as_text and value in ("", "NaN", "nan")
        return value is None or (isinstance(value, float) and math.isnan(value))

    def _like(self, constant: Constant, value: Any) -> Any:
        """`value` as the same kind of thing as `constant`."""
        found: Constant
        if isinstance(constant, str):
            kind, found = "text", _as_text(value)
        elif isinstance(constant, bool):
            kind, found = "true or false", _as_truth(value)
        else:
            assert constant is not None
            kind, found = "a number", _as_number(value, constant)
        if found is None:
            raise RecordError(
                f"{self.field!r} holds {value!r:.30}, which --where cannot compare with {kind}. "
                "In a condition, quotes make a value text"
            )
        return found


def parse_conditions(text: str) -> list[Condition]:
    """The conditions in one `--where`, which are joined by `and`."""
    conditions, position = list[Condition](), 0
    while position < len(text) or not conditions:
        if not (found := _CONDITION.match(text, position)):
            raise ConfigError(
                f"Cannot read the condition {text!r:.200}. Write it as in 'score>=0.5', "
                "'lang in (en, de)' or 'lang==en and year<2020', and put quotes round a value "
                "that holds spaces or signs."
            )
        if found["membership"]:
            sign, words = " ".join(found["membership"].lower().split()), found["values"]
        else:
            sign, words = found["sign"], found["value"]
            sign = {"=": "in", "==": "in", "!=": "not in"}.get(sign, sign)
        constants = tuple(map(_constant, re.findall(_WORD, words)))
        if sign in _ORDERS and (constants[0] is None or isinstance(constants[0], bool)):
            raise ConfigError(f"In {text!r:.200}, {words} has no order. Use == or != with it.")
        conditions.append(Condition(_unquoted(found["field"]), sign, constants))
        position = found.end()
    return conditions


def _unquoted(word: str) -> str:
    return word[1:-1] if word[0] in "\"'" else word


def _constant(word: str) -> Constant:
    if word.lower() in _KEYWORDS:
        return _KEYWORDS[word.lower()]
    number = _number_in(word)
    return _unquoted(word) if number is None else number


def _number_in(text: str) -> int | float | None:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else None


def _as_text(value: Any) -> str | None:
    if isinstance(value, date):
        return value.isoformat()
    return value if isinstance(value, str) else None


def _as_truth(value: Any) -> bool | None:
    found = _KEYWORDS.get(value.strip().lower()) if isinstance(value, str) else value
    return found if isinstance(found, bool) else None


def _as_number(value: Any, constant: float) -> int | float | None:
    if isinstance(value, str):
        return _number_in(value.strip())
    if isinstance(value, float):
        # A column of 32-bit floats holds 0.7 as 0.699999988, which must still pass ">=0.7".
        is_rounded = abs(constant) <= _LARGEST_FLOAT32 and value == float(np.float32(constant))
        return constant if is_rounded and isinstance(constant, float) else value
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int) else None
