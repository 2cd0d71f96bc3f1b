"""`compare`: how well some tokenizers serve some sources of text."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.listing import Inputs
from megatok.data.run.counting import Pass
from megatok.data.run.job import Job, redone_if_caught, refusal_for
from megatok.errors import ConfigError, FileError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import split_on
from megatok.tokenizer.loading import as_tokenizer
from megatok.vocabulary.measuring import RoundTrip, count_byte_tokens, count_spaced_words
from megatok.vocabulary.words.counts import Sum, WordCounts, count_in
from megatok.vocabulary.words.splitting import PLAIN_WORDS, Splitting

_SAMPLE_CHARACTERS = 1 << 16  # of each part, in which frequent words are looked for
_TABLE_BYTES = 1 << 20
_FREQUENT_WORDS, _WORST_WORDS = 1000, 8
_LONGEST_WORD = 60  # bytes: in scripts without spaces, what is longer is a clause
_SPLITTING = Splitting(steps=[split_on(PLAIN_WORDS.pattern)])


@dataclass(frozen=True, kw_only=True)
class Measures:
    """Of one tokenizer on one source. No BOS or other id around a text counts as a token."""

    tokenizer: str
    source: str
    documents: int
    bytes: int
    words: int
    """Cut at white space."""
    tokens: int
    bytes_per_token: float
    tokens_per_word: float
    vocab_size: int
    vocabulary_in_use: float
    """The share of the ids that occur."""
    unknown_tokens: int
    byte_tokens: int
    """Those that are fallback bytes, or hold part of a character."""
    documents_changed: int
    """Those that do not decode back to their text."""
    worst_words: dict[str, list[int]]
    """The frequent words on which most tokens are spent beyond one each, with their ids."""


class _Contender(NamedTuple):
    job: Job
    round_trip: RoundTrip


@dataclass
class _Counts:
    """Of a part or of a whole source. The lists have an entry for each tokenizer."""

    ids: list[NDArray[np.int64]]
    changed: NDArray[np.int64]
    documents: int = 0
    bytes: int = 0
    words: int = 0
    sample: Sum = field(default_factory=partial(Sum, _TABLE_BYTES))

    @classmethod
    def empty(cls, contenders: Sequence[_Contender]) -> "_Counts":
        ids = [np.zeros(each.job.tokenizer.vocab_size, np.int64) for each in contenders]
        return cls(ids, np.zeros(len(contenders), np.int64))

    def add(self, other: "_Counts") -> None:
        for ours, theirs in zip(self.ids, other.ids, strict=True):
            ours += theirs
        self.changed += other.changed
        self.documents += other.documents
        self.bytes += other.bytes
        self.words += other.words
        self.sample.add(other.sample.total())


def compare(
    tokenizers: Mapping[str, Any] | Iterable[str | os.PathLike[str]],
    sources: Mapping[str, Inputs],
    *,
    engine: str = "auto",
    **options: Any,
) -> list[Measures]:
    """The measures of each tokenizer on each source, which is read once.

    Args:
        tokenizers: Folders or Hub names, or a dict of names to those or to tokenizers.
        sources: The inputs of each, by name.
        options: How to read and run, as for `preprocess`.
    """
    if not isinstance(sources, Mapping):
        raise ConfigError(f"sources is {sources!r:.60}. Give a dict such as {{'ru': 'ru.jsonl'}}.")
    going = Pass.of(**options)
    files = {name: going.find_files(inputs) for name, inputs in sources.items()}
    named = loaded(tokenizers)
    jobs = [
        Job(tokenizer=tokenizer, reading=going.reading, engine_refusal=refusal_for(engine))
        for tokenizer in named.values()
    ]
    contenders = [_Contender(job, RoundTrip(job.tokenizer)) for job in jobs]
    found = []
    for source in sources:
        counts = _count_source(contenders, files[source], going)
        if not counts.words:
            raise ConfigError(f"The source {source} holds no text. Check it, and --json-keys.")
        frequent = _frequent_words(counts.sample.total())
        for index, (name, tokenizer) in enumerate(named.items()):
            found.append(_measures(name, source, tokenizer, counts, index, frequent))
    return found


def loaded(
    tokenizers: Mapping[str, Any] | Iterable[str | os.PathLike[str]],
) -> dict[str, Tokenizer]:
    if not isinstance(tokenizers, Mapping):
        names = [tokenizers] if isinstance(tokenizers, str | os.PathLike) else list(tokenizers)
        if not all(isinstance(each, str | os.PathLike) for each in names):
            raise ConfigError("Tokenizers that are objects need names. Give a dict of them.")
        tokenizers = {str(each): each for each in names}
    if not tokenizers:
        raise ConfigError("There is no tokenizer to compare. Give folders or Hub names.")
    try:
        return {name: as_tokenizer(given) for name, given in tokenizers.items()}
    except FileError as error:
        raise FileError(
            f"{error} To compare a .model or a rank file, make a folder of it with 'megatok save'."
        ) from error


def _count_source(contenders: list[_Contender], files: list[InputFile], going: Pass) -> _Counts:
    def attempt(first: Job) -> _Counts:
        running = contenders
        if first is not contenders[0].job:  # an engine was caught, and none is used any more
            running = [each._replace(job=each.job.distrusting_engine()) for each in contenders]
        for each in running:
            _ = each.job.encoder  # loaded once, before the workers are forked
        total = _Counts.empty(running)
        going.count_texts(files, partial(_count_part, running), total.add)
        return total

    return redone_if_caught(attempt, contenders[0].job, files)


def _count_part(contenders: list[_Contender], batches: Iterator[Texts]) -> _Counts:
    counts, sample, room = _Counts.empty(contenders), [], _SAMPLE_CHARACTERS
    for texts in batches:
        counts.documents += len(texts)
        counts.bytes += len(texts.utf8)
        counts.words += count_spaced_words(texts)
        for index, (job, round_trip) in enumerate(contenders):
            encoded = job.encoder.encode(texts)
            np.add.at(counts.ids[index], encoded.ids, 1)
            counts.changed[index] += round_trip.count_changed(texts, encoded)
        for text in texts:
            if room <= 0:
                break
            sample.append(text[:room])
            room -= len(text)
    counts.sample.add(count_in([Texts.of(sample)], _SPLITTING, table_bytes=_TABLE_BYTES))
    return counts


def _frequent_words(sample: WordCounts) -> dict[str, int]:
    """Words of letters, with the space before them if they have one."""
    counts = sample.selected((sample.counts > 1) & (sample.sizes <= _LONGEST_WORD)).as_dict()
    words = [word for word in counts if word.removeprefix(" ")[:1].isalpha()]
    words.sort(key=lambda word: (-counts[word], word))
    return {word: counts[word] for word in words[:_FREQUENT_WORDS]}


def _measures(
    name: str,
    source: str,
    tokenizer: Tokenizer,
    counts: _Counts,
    index: int,
    frequent: dict[str, int],
) -> Measures:
    ids = counts.ids[index]
    tokens = int(ids.sum())
    return Measures(
        tokenizer=name,
        source=source,
        documents=counts.documents,
        bytes=counts.bytes,
        words=counts.words,
        tokens=tokens,
        bytes_per_token=counts.bytes / max(tokens, 1),
        tokens_per_word=tokens / counts.words,
        vocab_size=len(ids),
        vocabulary_in_use=int(np.count_nonzero(ids)) / len(ids),
        unknown_tokens=0 if tokenizer.unk is None else int(ids[tokenizer.unk]),
        byte_tokens=count_byte_tokens(tokenizer, ids),
        documents_changed=int(counts.changed[index]),
        worst_words=_worst_words(tokenizer, frequent),
    )


def _worst_words(tokenizer: Tokenizer, frequent: dict[str, int]) -> dict[str, list[int]]:
    splits = {}
    for word in frequent:
        with suppress(TokenizationError):  # a pruned vocabulary may refuse it out of its context
            ids = _ids_within_a_text(tokenizer, word)
            if len(ids) > 1:
                splits[word] = ids
    worst = sorted(splits, key=lambda word: -frequent[word] * (len(splits[word]) - 1))
    return {word: splits[word] for word in worst[:_WORST_WORDS]}


def _ids_within_a_text(tokenizer: Tokenizer, word: str) -> list[int]:
    """At a text's start, SentencePiece would put a further space before it."""
    before, whole = (tokenizer.tokenize(text, bos=False, eos=False) for text in ("0", f"0{word}"))
    return whole[len(before) :]
