"""Talking to a terminal: results, and users' text."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable
from itertools import cycle
from typing import Any

from megatok.errors import FileError
from megatok.secrecy import hide_secrets

_BACKGROUNDS = ("30;48;5;153", "30;48;5;223", "30;48;5;157")  # black on blue, sand and green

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
        shown = f"{value:,}" if type(value) is int else hide_secrets(str(value))
        print(f"{printable(name):<{width}}  {printable(shown)}")


def in_colour() -> bool:
    """Whether standard output takes colours. NO_COLOR and FORCE_COLOR have their say."""
    return not os.environ.get("NO_COLOR") and (
        sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    )


def coloured(text: str, style: str) -> str:
    """`style` holds the numbers of an ANSI colour code."""
    return f"\x1b[{style}m{text}\x1b[0m"


def print_marked(tokens: Iterable[str]) -> None:
    """Tokens in alternating colours or, where there is no colour, with bars between them."""
    shown = list(map(printable, tokens))
    if in_colour():
        print("".join(map(coloured, shown, cycle(_BACKGROUNDS))))
    else:
        print("|".join(shown))


def read_standard_input(what: str) -> str:
    if sys.stdin.isatty():
        print(f"megatok: type {what}, then Ctrl-D", file=sys.stderr)
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(f"Standard input is not UTF-8 at byte {error.start}. Convert it.") from None


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def print_json(value: Any) -> None:
    print(json.dumps(value))
