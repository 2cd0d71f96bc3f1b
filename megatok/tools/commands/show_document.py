"""Showing stored tokens: decoded if there is a tokenizer, and with the trained ones marked."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from megatok.data.store.sources import Source
from megatok.tokenizer.base import Tokenizer
from megatok.tools.terminal import coloured, in_colour, printable

_GREEN, _DIM = "1;32", "2"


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


def legend() -> str:
    return "in green" if in_colour() else "in [[ ]]"


def source_as_json(source: Source | None) -> dict[str, Any] | None:
    return asdict(source) if source else None


def source_as_text(source: Source | None) -> str:
    if source is None:
        return "source not recorded"
    fields = f" {json.dumps(source.fields, ensure_ascii=False)}" if source.fields else ""
    return f"{source}{fields}"
