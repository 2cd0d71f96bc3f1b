"""`train_characters`: a character vocabulary from a corpus."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from megatok.data.reading.batches import Batch
from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import Pass, TextReader
from megatok.errors import ConfigError
from megatok.tokenizer.character.counts import Order
from megatok.tokenizer.character.tokenizer import CharacterTokenizer


def train_characters(
    inputs: Inputs,
    *,
    min_count: int = 1,
    max_size: int | None = None,
    order: Order = "appearance",
    byte_fallback: bool = False,
    parse_special: bool = True,
    **options: Any,
) -> CharacterTokenizer:
    """`CharacterTokenizer.train` on files. `options` are those of `preprocess` to read and run."""
    tokenizer = CharacterTokenizer(byte_fallback=byte_fallback, parse_special=parse_special)
    going = Pass.of(**options)

    def count() -> dict[str, int]:
        total = Counter[str]()  # parts come in order, and so do the characters' first appearances
        in_part = partial(_count_part, tokenizer, going.text_reader())
        going.count(going.find_files(inputs), in_part, total.update)
        return dict(total)

    tokenizer.train_by(count, min_count=min_count, max_size=max_size, order=order)
    if not tokenizer.character_counts:
        raise ConfigError("The corpus holds no characters. Check --input and --json-keys.")
    return tokenizer


def _count_part(
    tokenizer: CharacterTokenizer, read: TextReader, batches: Iterator[Batch]
) -> dict[str, int]:
    return tokenizer.count_characters(text for batch in batches for text in _by_record(batch, read))


def _by_record(batch: Batch, read: TextReader) -> Iterator[str]:
    """Key after key, the order would depend on where a batch ends."""
    records = zip(*(column.values() for column in read(batch)), strict=True)
    for value in chain.from_iterable(records):
        yield from [value] if isinstance(value, str) else value
