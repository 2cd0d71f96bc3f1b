"""`train_characters`: a character vocabulary from a corpus."""

from itertools import chain
from typing import Any

from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import read_texts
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
    """`CharacterTokenizer.train` on files. `options` say how to read them, as for `preprocess`."""
    tokenizer = CharacterTokenizer(byte_fallback=byte_fallback, parse_special=parse_special)
    texts = chain.from_iterable(read_texts(inputs, **options))
    tokenizer.train(texts, min_count=min_count, max_size=max_size, order=order, verbose=False)
    if not tokenizer.character_counts:
        raise ConfigError("The corpus holds no characters. Check --input and --json-keys.")
    return tokenizer
