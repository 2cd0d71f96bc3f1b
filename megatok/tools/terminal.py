"""Showing results, and users' text, on a terminal."""

import json
import re
from collections.abc import Iterable
from typing import Any

# Control characters could move the cursor or recolour the screen, and the rest reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """`text` with the characters that a terminal would act on written as escapes."""
    kept = "\n" if keep_lines else ""
    return _UNPRINTABLE.sub(
        lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text
    )


def print_fields(rows: Iterable[tuple[str, object]]) -> None:
    """Names and values in two columns."""
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        shown = f"{value:,}" if type(value) is int else str(value)
        print(f"{printable(name):<{width}}  {printable(shown)}")


def print_json(value: Any) -> None:
    print(json.dumps(value))
