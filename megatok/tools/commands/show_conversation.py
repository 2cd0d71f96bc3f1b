"""`megatok encode --conversation`: what a conversation trains, in colour."""

from collections.abc import Iterator

from megatok.data.reading.batches import Record
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches, shares_of
from megatok.data.records.conversations import ConversationSamples
from megatok.errors import MegatokError, RecordError
from megatok.io.urls import without_secrets
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.templates.sample import Sample
from megatok.tools.commands.show_document import legend, marked, trained_runs
from megatok.tools.terminal import print_json


def show(tokenizer: Tokenizer, path: str, *, as_json: bool) -> None:
    """Print each conversation of an input that `preprocess` could read."""
    reader = ConversationSamples()
    reader.check(tokenizer)
    for number, record in enumerate(_records(path), 1):
        try:
            encoded = reader.encode(tokenizer, record)
        except MegatokError as error:
            raise RecordError(f"{without_secrets(path)}, conversation {number}: {error}") from error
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


def _records(path: str) -> Iterator[Record]:
    """A file that is a bare list of turns holds one conversation."""
    turns = []
    for batch in read_batches(shares_of(find_inputs(path)), Reading(json_keys=())):
        if batch.bad:
            raise RecordError(str(batch.bad_records()[0]))
        for record in batch.records:
            if "role" in record or "from" in record:
                turns.append(record)
            else:
                yield record
    if turns:
        yield {"messages": turns}


def _print_runs(runs: list[tuple[str, bool]], encoded: Sample) -> None:
    print(marked(runs))
    print(f"{encoded.mask.sum():,} of {len(encoded.ids):,} tokens are trained, shown {legend()}.")
    for note, count in encoded.notes.items():
        print(f"{note}: {count:,}")
