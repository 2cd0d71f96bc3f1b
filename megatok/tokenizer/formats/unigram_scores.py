"""Keeping unigram scores exact on their way through JSON.

The parser of the Rust libraries divides a number's digits, rounded to a float, by a power of ten.
That is off in the last bit for a quarter of all scores, which is enough to break ties another
way, as in a run of zeros. So a plain copy of a tokenizer does not give the original's ids.
"""

import math
from functools import cache
from typing import Any

import msgspec


def with_exact_digits(model: dict[str, Any]) -> dict[str, Any]:
    """A unigram model whose scores encode as digits that every parser reads alike."""
    spell = cache(_spell)
    return model | {"vocab": [(token, spell(score)) for token, score in model["vocab"]]}


def survives_json(score: float) -> bool:
    return _digits(score) is not None


def _spell(score: float) -> msgspec.Raw | float:
    return msgspec.Raw(digits) if (digits := _digits(score)) else score


def _digits(score: float) -> bytes | None:
    """Digits that are a float themselves, so that the parser rounds only once. Few lack them."""
    for places in (0, 14, 15, 16, 17, 18, 19):
        scaled = score * 10.0**places
        for digits in (scaled, math.nextafter(scaled, 0), math.nextafter(scaled, -math.inf)):
            if abs(digits) < 2**64 and round(digits) / 10.0**places == score:
                return b"%de-%d" % (round(digits), places)
    return None
