"""From the text of a `--where`, such as `score>=0.5 and id not in @FILE`, to its conditions."""

import re
from typing import Any

from megatok.checks import has_surrogates
from megatok.data.reading.conditions import kinds
from megatok.data.reading.conditions.condition import (
    ORDERS,
    Comparison,
    Condition,
    Containing,
    Listed,
)
from megatok.data.reading.conditions.kinds import Kind
from megatok.data.reading.conditions.value_list import read_value_list
from megatok.errors import ConfigError

_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_WORD = rf"""(?:{_QUOTED}|[^\s"'<>=!,()\[\]&|]++)"""
_CONDITION = re.compile(
    rf"""\s*(?P<whole>(?P<field>{_WORD})
    (?: \s*(?P<sign>[<>!=]=|[<>=])\s*(?P<value>{_WORD})
      | \s+(?P<negation>not\s+)?(?P<verb>in|contains)
        (?: \s*[(\[]\s*(?P<values>{_WORD}(?:\s*,\s*{_WORD})*+)\s*[)\]]
          | \s+@(?P<file>{_QUOTED}|\S++)
          | (?<=contains)\s+(?P<phrase>{_WORD})
        )
    ))
    (?:\s*\Z|\s+and\s+(?=\S))""",
    re.VERBOSE | re.IGNORECASE,
)
_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}(?P<time>[T ].+)?")
_YEAR_LAST = re.compile("[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}")
_NULLS = ("null", "none")


def parse_conditions(text: str) -> list[Condition]:
    """The conditions in one `--where`, which are joined by `and`. It reads their lists."""
    conditions, position = list[Condition](), 0
    while position < len(text) or not conditions:
        if has_surrogates(text) or not (found := _CONDITION.match(text, position)):
            raise ConfigError(
                f"Cannot read the condition {text!r:.200}. Write it as in 'score>=0.5', "
                "'lang in (en, de)', 'id not in @FILE', 'url contains .org/' or "
                "'lang==en and year<2020', and put quotes round a value that holds spaces or signs."
            )
        conditions.append(_condition(found))
        position = found.end()
    return conditions


def _condition(found: re.Match[str]) -> Condition:
    spelling, sign = found["whole"], found["sign"]
    common: dict[str, Any] = {
        "spelling": spelling,
        "field": _unquoted(found["field"]),
        "is_negated": sign == "!=" or bool(found["negation"]),
    }
    searches = (found["verb"] or "").lower() == "contains"
    if found["file"]:
        lines, checksum = read_value_list(_unquoted(found["file"]))
        if searches:
            return Containing(phrases=tuple(lines), list_checksum=checksum, **common)
        return Listed(lines=frozenset(map(str.strip, lines)), list_checksum=checksum, **common)

    words = re.findall(_WORD, found["value"] or found["values"] or found["phrase"])
    if starred := [word for word in words if "*" in word and not _is_quoted(word)]:
        raise ConfigError(
            f"In {spelling!r:.200}, the * of {starred[0]} is no wildcard. Use contains or "
            "not contains for a part of a text, or quotes if the star itself is meant."
        )
    if searches:
        if not all(phrases := tuple(map(_unquoted, words))):
            raise ConfigError(f"In {spelling!r:.200}, every text contains ''. Give a phrase.")
        return Containing(phrases=phrases, **common)
    if sign in ORDERS:
        kind = _ordered_kind(words[0], spelling)
        constants = frozenset([kind.of(_unquoted(words[0]))])
        return Comparison(kind=kind, constants=constants, order=sign, **common)
    return _equation(words, common)


def _equation(words: list[str], common: dict[str, Any]) -> Comparison:
    null = next((word for word in words if word.lower() in _NULLS), None)
    words = [word for word in words if word.lower() not in _NULLS]
    found = set(map(_kind, words))
    if kinds.TEXT in found:  # as in (123, a17)
        found = {kinds.TEXT}
    if len(found) > 1:
        raise ConfigError(
            f"The values in {common['spelling']!r:.200} are of different kinds. Give one kind, or "
            "put them in quotes to make them text."
        )
    kind = next(iter(found), None)
    constants = frozenset(kind.of(_unquoted(word)) for word in words) if kind else frozenset()
    return Comparison(kind=kind, constants=constants, null=null, **common)


def _kind(word: str) -> Kind:
    """Quotes make a word text, unless it is a date with a time, whose space needs them."""
    text = _unquoted(word)
    date = _DATE.fullmatch(text)
    if date and date["time"] and kinds.MOMENT.of(text):
        return kinds.MOMENT
    if _is_quoted(word):
        return kinds.TEXT
    if date and kinds.DAY.of(text):
        return kinds.DAY
    others = (kind for kind in (kinds.TRUTH, kinds.NUMBER) if kind.of(text) is not None)
    return next(others, kinds.TEXT)


def _ordered_kind(word: str, spelling: str) -> Kind:
    """The order of text is seldom what is meant by a word that starts with a digit."""
    text, kind = _unquoted(word), _kind(word)
    if kind == kinds.TRUTH or word.lower() in _NULLS:
        raise ConfigError(f"In {spelling!r:.200}, {word} has no order. Use == or != with it.")
    if kind != kinds.TEXT:
        return kind
    if _DATE.fullmatch(text) and kinds.DAY.of(text):
        return kinds.DAY
    if kinds.YEAR_AND_MONTH.fullmatch(text):
        return kinds.MONTH
    if _YEAR_LAST.match(text):
        raise ConfigError(
            f"In {spelling!r:.200}, {word} is not a date that has an order. Write the year first, "
            "as in 2024-01-31, there and in the records."
        )
    if word.lstrip("+-.")[:1].isdigit():
        raise ConfigError(
            f"In {spelling!r:.200}, {word} is neither a number nor a date such as 2024-01-31. "
            "If the order of text is meant, put it in quotes."
        )
    return kinds.TEXT


def _is_quoted(word: str) -> bool:
    return len(word) > 1 and word[0] == word[-1] and word[0] in "\"'"


def _unquoted(word: str) -> str:
    return word[1:-1] if _is_quoted(word) else word
