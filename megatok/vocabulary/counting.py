"""`count_words`: the words of a corpus, with how often each occurs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from megatok.checks import whole_number
from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import Pass
from megatok.errors import ConfigError
from megatok.tokenizer.loading import as_tokenizer
from megatok.vocabulary.words.counts import Sum, WordCounts, count_in
from megatok.vocabulary.words.splitting import Splitting
from megatok.vocabulary.words.tables import WordTable

DEFAULT_PATTERN = "llama3"
DEFAULT_EOD = "<|endoftext|>"
TABLE_BYTES = 64 << 20
_MOST_TABLE_BYTES = 1 << 30  # the learner numbers places in 31 bits


def count_words(
    inputs: Inputs,
    *,
    pattern: str | None = None,
    tokenizer: Any = None,
    special_tokens: Sequence[str] = (),
    table_bytes: int = TABLE_BYTES,
    **options: Any,
) -> WordTable:
    """Count words, as a named `pattern` (by default llama3) or as `tokenizer` splits them.

    Args:
        special_tokens: With a pattern, what is no word, beside <|endoftext|>.
        table_bytes: The most bytes of distinct words to keep. The rarest make way.
        options: How to read and run, as for `preprocess`, `shard` included.
    """
    if tokenizer is None:
        specials = [special_tokens] if isinstance(special_tokens, str) else special_tokens
        splitting = Splitting.named(pattern or DEFAULT_PATTERN, [DEFAULT_EOD, *specials])
    elif pattern or special_tokens:
        raise ConfigError("A tokenizer has its own pattern and special tokens. Give it, or those.")
    else:
        splitting = Splitting.of_tokenizer(as_tokenizer(tokenizer))
    going = Pass.of(**options)
    counted = count_corpus(inputs, splitting, going, table_bytes)
    return WordTable(counted, splitting, going.shard)


def count_corpus(inputs: Inputs, splitting: Splitting, going: Pass, table_bytes: int) -> WordCounts:
    total = Sum(checked_table_bytes(table_bytes))
    count = partial(count_in, splitting=splitting, table_bytes=table_bytes)
    going.count_texts(going.find_files(inputs), count, total.add)
    return total.total().within(table_bytes)


def checked_table_bytes(table_bytes: int) -> int:
    return whole_number("--table-bytes", table_bytes, least=1, most=_MOST_TABLE_BYTES)
