"""Talking to a terminal: results, and users' text."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from itertools import cycle
from typing import Any

from megatok.errors import FileError

_COLOURS = ("black on light_sky_blue1", "black on navajo_white1", "black on dark_sea_green2")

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


def print_marked(tokens: Iterable[str]) -> None:
    """Tokens in alternating colours or, where there is no colour, with bars between them."""
    from rich.console import Console
    from rich.text import Text

    console, shown = Console(soft_wrap=True), [printable(token) for token in tokens]
    if console.color_system is None or console.no_color:
        print("|".join(shown))
    else:
        console.print(Text.assemble(*zip(shown, cycle(_COLOURS))))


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
