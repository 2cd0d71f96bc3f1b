"""`tokenize_batch`, `detokenize` and `offsets`, against the library that each vocabulary is for.

python -m benchmarks.verbs CORPUS

Figures are the library's CPU time over ours, so more is faster. Both sides first run on other
text, which takes start-up off, and then once on text that neither has seen.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencepiece
import tiktoken
from transformers import AutoTokenizer

from megatok.tokenizer.tiktoken import PATTERNS
from tests.vocabularies import GPT2, MISTRAL_MODEL, tokenizer

CHARACTERS_PER_FILE = 2_500_000
ROUNDS = 5


class Library(NamedTuple):
    vocabulary: str
    encode_batch: Callable[[list[str]], list[list[int]]]
    decode: Callable[[list[int]], str]
    offsets: Callable[[list[int], str], Any] | None


def libraries() -> dict[str, Library]:
    gpt2 = AutoTokenizer.from_pretrained(GPT2).backend_tokenizer
    gpt2.post_processor = None
    ranks = {token: n for token, n in tokenizer("tekken").vocab.items() if isinstance(token, bytes)}
    tekken = tiktoken.Encoding("", pat_str=PATTERNS["v2"], mergeable_ranks=ranks, special_tokens={})
    mistral = sentencepiece.SentencePieceProcessor(MISTRAL_MODEL)
    return {
        "tokenizers": Library(
            "gpt2",
            lambda texts: [each.ids for each in gpt2.encode_batch_fast(texts)],
            lambda ids: gpt2.decode(ids, skip_special_tokens=False),
            lambda ids, text: gpt2.encode(text).offsets,
        ),
        # Its own batch call only adds threads, which cost CPU time.
        "tiktoken": Library(
            "tekken",
            lambda texts: list(map(tekken.encode_ordinary, texts)),
            tekken.decode,
            lambda ids, text: tekken.decode_with_offsets(ids),
        ),
        "sentencepiece": Library(
            "mistral", lambda texts: mistral.encode(texts, num_threads=1), mistral.decode, None
        ),
    }


def two_samples(corpus: Path) -> tuple[list[str], list[str]]:
    """Texts to warm up on and texts to time, each with an equal share of every file."""
    samples: tuple[list[str], list[str]] = ([], [])
    for path in sorted(corpus.glob("*.jsonl")):
        with path.open() as lines:
            for sample in samples:
                characters = 0
                while characters < CHARACTERS_PER_FILE:
                    sample.append(json.loads(next(lines))["text"])
                    characters += len(sample[-1])
    return samples


def speed_ratio(ours: Callable[..., Any], theirs: Callable[..., Any], *columns: list[Any]) -> float:
    """The two take turns on slices of the arguments, so that a slow spell hits both."""
    seconds = [0.0, 0.0]
    for start in range(ROUNDS):
        arguments = [column[start::ROUNDS] for column in columns]
        for place, call in enumerate((ours, theirs)):
            started = time.process_time()
            call(*arguments)
            seconds[place] += time.process_time() - started
    return seconds[1] / seconds[0]


def for_each(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *columns: list(map(call, *columns))


def measure(library: Library, warm_up: list[str], texts: list[str]) -> list[float | None]:
    tok = tokenizer(library.vocabulary)
    seen = tok.tokenize_batch(warm_up)
    assert seen == library.encode_batch(warm_up)
    assert list(map(tok.detokenize, seen)) == list(map(library.decode, seen))
    del seen
    encoding = speed_ratio(tok.tokenize_batch, library.encode_batch, texts)
    rows = tok.tokenize_batch(texts)
    arrays = [np.array(row, np.int32) for row in rows]
    decode = for_each(library.decode)
    return [
        encoding,
        speed_ratio(for_each(tok.detokenize), decode, rows),
        speed_ratio(
            lambda arrays, _: list(map(tok.detokenize, arrays)),
            lambda _, rows: decode(rows),
            arrays,
            rows,
        ),
        library.offsets
        and speed_ratio(for_each(tok.offsets), for_each(library.offsets), rows, texts),
    ]


def main() -> None:
    warm_up, texts = two_samples(Path(sys.argv[1]))
    print("| Library | `tokenize_batch` | `detokenize` of a list | of an array | `offsets` |")
    for name, library in libraries().items():
        ratios = (f"{each:.2f}" if each else "" for each in measure(library, warm_up, texts))
        print(f"| {name} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
