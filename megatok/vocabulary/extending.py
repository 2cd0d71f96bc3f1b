"""`extend`: going on with the training of a BPE vocabulary.

New merges rank below all old ones, and new tokens are in no old merge. So a word is first encoded
as before, and can then only get shorter. A token forms in any word as it does alone, so every new
token can occur.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from megatok.checks import MAX_VOCAB_SIZE, whole_number
from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import Pass
from megatok.errors import ConfigError
from megatok.tokenizer import extension
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.loading import as_tokenizer
from megatok.vocabulary.base_model import BaseModel
from megatok.vocabulary.counting import TABLE_BYTES, checked_table_bytes
from megatok.vocabulary.held_out import HeldOut
from megatok.vocabulary.merges import learn_merges
from megatok.vocabulary.rebuilding import rebuilt
from megatok.vocabulary.scripts import Scripts
from megatok.vocabulary.words.counts import Sum, WordCounts, count_in
from megatok.vocabulary.words.splitting import Splitting


class Extended(NamedTuple):
    tokenizer: Tokenizer
    held_out: list[str]
    """Passages of the corpus that were not learned from. A tiny corpus can spare none."""
    bytes_per_token_before: float | None
    bytes_per_token_after: float | None
    """Of those passages."""
    dropped_share: float
    """Of the corpus's bytes, those in words that were left out to stay within `table_bytes`."""


class _NewToken(NamedTuple):
    spelling: str
    parts: tuple[str, str] | None
    """None for a character that the base spells in bytes."""
    tokens_saved: int


def extend(
    tokenizer: Any,
    inputs: Inputs,
    *,
    new_tokens: int,
    scripts: Sequence[str] = (),
    table_bytes: int = TABLE_BYTES,
    **options: Any,
) -> Extended:
    """`tokenizer` with `new_tokens` more ids, learned from a corpus. No id moves.

    Args:
        tokenizer: One of ours or of transformers, a folder or a Hub name.
        scripts: Names such as Cyrillic and Han. Text with no character of those keeps its ids.
        table_bytes: The most bytes of distinct words to learn from. The rarest make way.
        options: How to read and run, as for `preprocess`.
    """
    tokenizer = as_tokenizer(tokenizer)
    whole_number("--new-tokens", new_tokens, least=1, most=MAX_VOCAB_SIZE - tokenizer.vocab_size)
    chosen = Scripts(scripts) if scripts else None
    model = BaseModel(tokenizer)
    counted, held_out = _count(inputs, model.splitting, Pass.of(**options), table_bytes)
    learned = _learn(model, counted, new_tokens, chosen)
    if len(learned) < new_tokens:
        within = " of these scripts" if scripts else ""
        raise ConfigError(
            f"The corpus gives only {len(learned):,} new tokens{within}, not {new_tokens:,}. "
            "Lower --new-tokens, or give more text."
        )
    first, stop = tokenizer.vocab_size, tokenizer.vocab_size + new_tokens
    earlier = model.settings.get(extension.CONFIG_KEY, [])
    settings = model.settings | {extension.CONFIG_KEY: [*earlier, [first, stop]]}
    extended = rebuilt(tokenizer, _with_tokens(model.definition, learned, first), settings)
    before, after = (_bytes_per_token(each, held_out) for each in (tokenizer, extended))
    return Extended(extended, held_out, before, after, counted.dropped_share)


def _count(
    inputs: Inputs, splitting: Splitting, going: Pass, table_bytes: int
) -> tuple[WordCounts, list[str]]:
    """Which passages are held out is known only at the end. Their words are taken off then."""
    total, held_out = Sum(checked_table_bytes(table_bytes)), HeldOut()

    def add(result: tuple[WordCounts, HeldOut]) -> None:
        total.add(result[0])
        held_out.add(result[1])

    going.count_texts(going.find_files(inputs), partial(_count_part, splitting, table_bytes), add)
    passages = held_out.counted_texts()
    for repeats in sorted(set(passages.values())):
        texts = Texts.of([text for text, count in passages.items() if count == repeats])
        words = count_in([texts], splitting, table_bytes=table_bytes)
        total.add(WordCounts(words.words, -repeats * words.counts))
    counted = total.total()
    return counted.selected(counted.counts > 0).within(table_bytes), list(passages)


def _count_part(
    splitting: Splitting, table_bytes: int, batches: Iterator[Texts]
) -> tuple[WordCounts, HeldOut]:
    held_out = HeldOut()
    return count_in(held_out.watching(batches), splitting, table_bytes=table_bytes), held_out


def _learn(
    model: BaseModel, counted: WordCounts, most: int, scripts: Scripts | None
) -> list[_NewToken]:
    """The tokens that save the most, best first."""
    words, spellings = model.encode(counted)
    tokens = list(map(model.bytes_of, spellings))
    occurrences = np.zeros(len(tokens), np.int64)
    np.add.at(occurrences, words.symbols, words.counts.repeat(words.lengths))

    def is_wanted(token: bytes) -> bool:
        return token not in taken and (scripts is None or scripts.allows(token))

    # A token that is there already, though no merge makes it, cannot get a second id.
    taken = set(tokens[: model.size])
    characters, unusable = [], set()
    for symbol in range(model.size, len(tokens)):
        saved = int(occurrences[symbol]) * (len(tokens[symbol]) - 1)
        if saved and is_wanted(tokens[symbol]):
            characters.append(_NewToken(spellings[symbol], None, saved))
        else:
            unusable.add(symbol)
    characters.sort(key=lambda token: (-token.tokens_saved, token.spelling))

    merged = []
    for merge in learn_merges(words, tokens, most, is_wanted, apart=unusable):
        left, right = spellings[merge.left], spellings[merge.right]
        spellings.append(left + right)
        merged.append(_NewToken(left + right, (left, right), merge.occurrences))
    # A character saves no less than any pair with it does, and so comes before that pair.
    best_first = heapq.merge(characters, merged, key=lambda token: -token.tokens_saved)
    return list(islice(best_first, most))


def _with_tokens(definition: Definition, learned: list[_NewToken], first: int) -> Definition:
    model = definition["model"]
    # The library would move the added tokens that its model lacks to after the new ones.
    vocab = model["vocab"] | {token["content"]: token["id"] for token in definition["added_tokens"]}
    vocab |= {token.spelling: each for each, token in enumerate(learned, first)}
    merges = [*model["merges"], *(token.parts for token in learned if token.parts)]
    return definition | {"model": model | {"vocab": vocab, "merges": merges}}


def _bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    tokens = sum(len(tokenizer.tokenize(text, bos=False, eos=False)) for text in texts)
    return sum(len(text.encode()) for text in texts) / tokens if tokens else None
