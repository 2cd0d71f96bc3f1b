"""Making a Python string safe to encode."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def has_surrogates(text: str) -> bool:
    return _SURROGATE.search(text) is not None


def replace_surrogates(text: str) -> str:
    """U+FFFD for each surrogate. JSON and Python strings can hold them, but UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)
