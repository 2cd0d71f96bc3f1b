"""Checks on the numbers and strings that callers give."""

import re
from numbers import Integral

from megatok.errors import ConfigError

# A file of a few bytes can claim any size, and the fingerprint goes through every id.
MAX_VOCAB_SIZE = 1 << 22
_SURROGATE = re.compile("[\ud800-\udfff]")


def whole_number(name: str, value: object, *, least: int = 0, most: int | None = None) -> int:
    """`value` as a Python int. numpy's integers pass; floats and booleans do not."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is None or number < least or (most is not None and number > most):
        bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ConfigError(f"{name} is {value!r:.60}. Give a whole number {bounds}.")
    return number


def has_surrogates(text: str) -> bool:
    return _SURROGATE.search(text) is not None


def replace_surrogates(text: str) -> str:
    """U+FFFD for each surrogate. JSON and Python strings can hold them, but UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)
