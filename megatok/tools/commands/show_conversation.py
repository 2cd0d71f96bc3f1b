"""`megatok encode --conversation`: what a conversation trains, in colour."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from megatok.data.reading.json_values import values_in
from megatok.data.samples.conversations import ConversationSamples
from megatok.errors import MegatokError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.tokenizers import EncodedConversation
from megatok.tools.terminal import coloured, in_colour, print_json, printable

_GREEN, _DIM = "1;32", "2"


def show(tokenizer: Tokenizer, path: str | os.PathLike[str], *, as_json: bool) -> None:
    """Print each conversation of a JSON or JSON Lines file."""
    reader = ConversationSamples()
    reader.check(tokenizer)
    for number, record in enumerate(_records(Path(path)), 1):
        try:
            encoded = reader.encode(tokenizer, record)
        except MegatokError as error:
            raise RecordError(f"{path}, conversation {number}: {error}") from error
        runs = _runs(tokenizer, encoded)
        if as_json:
            print_json(
                {
                    "ids": encoded.ids.tolist(),
                    "mask": encoded.mask.astype(int).tolist(),
                    "trained": [text for text, is_trained in runs if is_trained],
                    "notes": encoded.notes,
                }
            )
        else:
            if number > 1:
                print()
            _print_runs(runs, encoded)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """A file may hold records, lists of records, or bare lists of turns."""
    for value in values_in(path):
        if isinstance(value, dict):
            yield value
        elif value and all(map(_is_record, value)):
            yield from value
        else:
            yield {"messages": value}


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and "role" not in value and "from" not in value


def _runs(tokenizer: Tokenizer, encoded: EncodedConversation) -> list[tuple[str, bool]]:
    stream = tokenizer.stream()
    pairs = zip(encoded.ids.tolist(), encoded.mask.tolist(), strict=True)
    return [
        ("".join(stream.step(token_id) for token_id, _ in run), is_trained)
        for is_trained, run in groupby(pairs, key=lambda pair: pair[1])
    ]


def _print_runs(runs: list[tuple[str, bool]], encoded: EncodedConversation) -> None:
    shown = []
    for text, is_trained in runs:
        text = printable(text, keep_lines=True)
        if in_colour():  # a line break has no colour of its own
            shown.append(coloured(text.replace("\n", "↵\n"), _GREEN if is_trained else _DIM))
        else:
            shown.append(f"[[{text}]]" if is_trained else text)
    print("".join(shown))
    legend = "in green" if in_colour() else "in [[ ]]"
    print(f"{encoded.mask.sum():,} of {len(encoded.ids):,} tokens are trained, shown {legend}.")
    for note, count in encoded.notes.items():
        print(f"{note}: {count:,}")
