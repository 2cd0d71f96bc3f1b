"""`megatok encode --conversation`: what a conversation trains, in colour."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatok.data.reading.json_values import values_in
from megatok.data.records.conversations import ConversationSamples
from megatok.errors import MegatokError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.tokenizers import EncodedConversation
from megatok.tools.commands.show_document import legend, marked, trained_runs
from megatok.tools.terminal import print_json


def show(tokenizer: Tokenizer, path: str | os.PathLike[str], *, as_json: bool) -> None:
    """Print each conversation of a JSON or JSON Lines file."""
    reader = ConversationSamples()
    reader.check(tokenizer)
    for number, record in enumerate(_records(Path(path)), 1):
        try:
            encoded = reader.encode(tokenizer, record)
        except MegatokError as error:
            raise RecordError(f"{path}, conversation {number}: {error}") from error
        runs = trained_runs(tokenizer, encoded.ids.tolist(), encoded.mask.tolist())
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


def _print_runs(runs: list[tuple[str, bool]], encoded: EncodedConversation) -> None:
    print(marked(runs))
    print(f"{encoded.mask.sum():,} of {len(encoded.ids):,} tokens are trained, shown {legend()}.")
    for note, count in encoded.notes.items():
        print(f"{note}: {count:,}")
