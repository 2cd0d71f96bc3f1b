"""Showing stored tokens: decoded if there is a tokenizer, and with the trained ones marked."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, zip_longest
from textwrap import wrap
from typing import Any

from megatok.data.store.sources import Source
from megatok.tokenizer.base import Tokenizer
from megatok.tools.terminal import coloured, in_colour, printable

_GREEN, _DIM = "1;32", "2"
_DIVIDER, _NARROWEST_COLUMN = " | ", 20


def text_of(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    return tokenizer.detokenize(ids) if tokenizer else " ".join(map(str, ids))


def trained_runs(
    tokenizer: Tokenizer | None, ids: Sequence[int], mask: Sequence[int]
) -> list[tuple[str, bool]]:
    """The text, cut where the mask changes, and whether each stretch is trained."""
    spell = tokenizer.stream().step if tokenizer else "{} ".format
    pairs = zip(ids, map(bool, mask), strict=True)
    return [
        ("".join(spell(token_id) for token_id, _ in run), is_trained)
        for is_trained, run in groupby(pairs, key=lambda pair: pair[1])
    ]


def marked(runs: Sequence[tuple[str, bool]]) -> str:
    """Ready to print: the trained text in green or, where there is no colour, in [[ ]]."""
    shown = []
    for text, is_trained in runs:
        text = printable(text, keep_lines=True)
        if in_colour():  # a line break has no colour of its own
            shown.append(coloured(text.replace("\n", "↵\n"), _GREEN if is_trained else _DIM))
        else:
            shown.append(f"[[{text}]]" if is_trained else text)
    return "".join(shown)


def side_by_side(chosen: str, rejected: str) -> str:
    width = max((shutil.get_terminal_size().columns - len(_DIVIDER)) // 2, _NARROWEST_COLUMN)
    columns = []
    for title, text in (("chosen", chosen), ("rejected", rejected)):
        lines = printable(text, keep_lines=True).splitlines()
        columns.append([title, *(piece for line in lines for piece in wrap(line, width) or [""])])
    rows = zip_longest(*columns, fillvalue="")
    return "\n".join(f"{left:<{width}}{_DIVIDER}{right}".rstrip() for left, right in rows)


def legend() -> str:
    return "in green" if in_colour() else "in [[ ]]"


def source_as_json(source: Source | None) -> dict[str, Any] | None:
    return asdict(source) if source else None


def source_as_text(source: Source | None) -> str:
    if source is None:
        return "source not recorded"
    fields = f" {json.dumps(source.fields, ensure_ascii=False)}" if source.fields else ""
    return f"{source}{fields}"
