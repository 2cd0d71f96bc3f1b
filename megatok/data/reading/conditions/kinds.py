"""The kinds of thing that a condition compares, and how a record's value becomes each."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

YEAR_AND_MONTH = re.compile("[0-9]{4}-[0-9]{2}")
_INTEGER = re.compile(r"[+-]?(?:[0-9]{1,100}|[0-9]{1,3}(?:_[0-9]{3}){1,30})")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_TRUTHS = {"true": True, "false": False}


class Kind(NamedTuple):
    name: str
    of: Callable[[Any], Any]
    """A value as this kind of thing, or None if it is no such thing."""


def _as_text(value: Any) -> str | None:
    if type(value) is date:  # it has but one spelling, unlike a time
        return value.isoformat()
    return value if isinstance(value, str) else None


def _as_truth(value: Any) -> bool | None:
    found = _TRUTHS.get(value.strip().lower()) if isinstance(value, str) else value
    return found if isinstance(found, bool) else None


def _as_number(value: Any) -> int | float | None:
    if type(value) in (int, float):
        number: int | float = value
        return number
    if isinstance(value, str):
        text = value.strip()
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _DECIMAL.fullmatch(text) else None
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return None


def _as_datetime(value: Any) -> datetime | None:
    if isinstance(value, str):
        try:
            return datetime.fromisoformat(value.strip())
        except ValueError:
            return None
    if isinstance(value, datetime):
        return value
    return datetime.combine(value, time()) if isinstance(value, date) else None


def _as_moment(value: Any) -> datetime | None:
    found = _as_datetime(value)
    return found.replace(tzinfo=UTC) if found and not found.tzinfo else found


def _as_day(value: Any) -> date | None:
    found = _as_datetime(value)
    return found.date() if found else None


def _as_month(value: Any) -> str | None:
    """As text, since crawls are named by year and week in the same way."""
    text = value.isoformat() if isinstance(value, date) else value
    found = YEAR_AND_MONTH.match(text) if isinstance(text, str) else None
    return found[0] if found else None


TEXT = Kind("text", _as_text)
TRUTH = Kind("true or false", _as_truth)
NUMBER = Kind("a number", _as_number)
MOMENT = Kind("a time such as 2024-01-31 12:00:00", _as_moment)
DAY = Kind("a date such as 2024-01-31", _as_day)
MONTH = Kind("a month such as 2024-01", _as_month)
