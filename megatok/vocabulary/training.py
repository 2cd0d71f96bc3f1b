"""`train_bpe`: a new byte-level BPE tokenizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatok.checks import MAX_VOCAB_SIZE, has_surrogates, whole_number
from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import Pass
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import spell_bytes, unspell_bytes
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.vocabulary.counting import (
    DEFAULT_EOD,
    DEFAULT_PATTERN,
    TABLE_BYTES,
    checked_table_bytes,
    count_corpus,
)
from megatok.vocabulary.merges import Merge, Words, learn_merges
from megatok.vocabulary.words import tables
from megatok.vocabulary.words.counts import WordCounts
from megatok.vocabulary.words.splitting import Splitting

# In the order of their printable spellings, as in GPT-2. Ties between pairs follow from it.
_BYTES = sorted((bytes([byte]) for byte in range(256)), key=spell_bytes)


class Trained(NamedTuple):
    tokenizer: Tokenizer
    pattern: str
    distinct_words: int
    dropped_share: float
    """Of the corpus's bytes, those in words that were left out to stay within `table_bytes`."""


def train_bpe(
    inputs: Inputs | None = None,
    *,
    vocab_size: int,
    counts: tables.Tables = (),
    pattern: str | None = None,
    special_tokens: Sequence[str] = (),
    reserve: int = 0,
    table_bytes: int = TABLE_BYTES,
    **options: Any,
) -> Trained:
    """Exactly `vocab_size` ids: the bytes, the merges, <|endoftext|>, other special tokens.

    Args:
        counts: In the place of `inputs`, files of `count_words`, or a dict of them to weights.
        pattern: By default that of `counts`, or llama3.
        reserve: How many further special tokens to add, to be named later.
        table_bytes: The most bytes of distinct words to learn from. The rarest make way.
        options: How to read and run, as for `preprocess`.
    """
    if (inputs is None) == (not counts):
        raise ConfigError("Give either --input or --counts.")
    going = Pass.of(**options)
    if counts and (going.reading.where or going.shard):
        flag = "--shard" if going.shard else "--where"
        raise ConfigError(f"{flag} cannot filter --counts. Give it to count-words.")
    given = [special_tokens] if isinstance(special_tokens, str) else special_tokens
    specials = _special_tokens(given, reserve)
    least = len(_BYTES) + len(specials)
    wanted = whole_number("--vocab-size", vocab_size, least=least, most=MAX_VOCAB_SIZE) - least
    weights = tables.weighted_files(counts)
    pattern = tables.common_pattern(list(weights), pattern) or DEFAULT_PATTERN
    tables.check_shards(list(weights))
    tables.check_special_tokens(list(weights), given)
    splitting = Splitting.named(pattern, specials)
    if inputs is None:
        counted = tables.mixed(weights, splitting, checked_table_bytes(table_bytes))
    else:
        counted = count_corpus(inputs, splitting, going, table_bytes)

    taken = set(map(unspell_bytes, specials))  # in the file, a token is known by its spelling
    merges = learn_merges(_as_bytes(counted), _BYTES, wanted, lambda token: token not in taken)
    if len(merges) < wanted:
        cause = "raise --table-bytes" if counted.dropped_bytes else "give more text"
        raise ConfigError(
            f"The words give only {len(merges):,} merges, and {vocab_size:,} ids need {wanted:,}. "
            f"Lower --vocab-size to {least + len(merges)}, or {cause}."
        )
    tokenizer = _tokenizer(merges, specials, splitting)
    return Trained(tokenizer, pattern, len(counted), counted.dropped_share)


def _special_tokens(given: Sequence[str], reserve: int) -> list[str]:
    for token in given:
        if len(unspell_bytes(token) if not has_surrogates(token) else b"") < 2:
            raise ConfigError(
                f"Cannot add the special token {token!r:.60}: it is empty, not UTF-8 text, or the "
                "name of one of the 256 bytes. Give a spelling such as <|tool|>."
            )
    count = whole_number("--reserve", reserve, most=MAX_VOCAB_SIZE)
    reserved = [f"<|reserved_special_token_{number}|>" for number in range(count)]
    if twice := sorted(set(reserved).intersection(given)):
        raise ConfigError(f"--reserve makes the token {twice[0]}. Do not add it as well.")
    return list(dict.fromkeys([DEFAULT_EOD, *given, *reserved]))


def _as_bytes(counted: WordCounts) -> Words:
    symbol_of_byte = bytes(_BYTES.index(bytes([byte])) for byte in range(256))
    symbols = bytes(counted.texts().utf8).translate(symbol_of_byte)
    return Words(np.frombuffer(symbols, np.uint8), counted.sizes, counted.counts)


def _tokenizer(merges: list[Merge], specials: list[str], splitting: Splitting) -> Tokenizer:
    tokens, pairs = list(map(spell_bytes, _BYTES)), []
    for merge in merges:
        pairs.append((tokens[merge.left], tokens[merge.right]))
        tokens.append(tokens[merge.left] + tokens[merge.right])
    ids = {token: each for each, token in enumerate([*tokens, *specials])}
    definition = tokenizer_json.define(
        {"type": "BPE", "vocab": ids, "merges": pairs},
        specials={name: ids[name] for name in specials},
        pre_tokenizer={"type": "Sequence", "pretokenizers": splitting.steps},
        decoder=tokenizer_json.byte_level(use_regex=False),
    )
    roles = dict.fromkeys(("eod", "eos"), ids[DEFAULT_EOD])
    return HuggingFaceTokenizer(definition=tokenizer_json.encode(definition), roles=roles)
