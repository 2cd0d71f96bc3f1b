"""The character tokenizer and the synthetic tasks, against Python that works token by token."""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizer

from benchmarks.timing import best_seconds
from megatok.recipes import synthetic
from megatok.tokenizer import CharacterTokenizer

EXAMPLE_CORPUS = Path(__file__).parent.parent / "examples" / "corpus.jsonl"
CHARACTERS = 200_000
BATCH, WIDTH, LEAST, MOST, P = 256, 220, 20, 50, 0.2


class PerCharacterTokenizer(PreTrainedTokenizer):
    """The least that transformers asks of a Python tokenizer."""

    def __init__(self, vocab: dict[str, int]) -> None:
        self.ids = vocab
        names = ("unk", "pad", "bos", "eos", "sep")
        super().__init__(**{f"{name}_token": f"[{name.upper()}]" for name in names})

    @property
    def vocab_size(self) -> int:
        return len(self.ids)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.ids)

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        return list(text)

    def _convert_token_to_id(self, token: str) -> int:
        return self.ids.get(token, 0)


class PerTokenGenerator:
    """Packed batches of ids, with one draw and one step of the rule for each token."""

    def __init__(
        self,
        tokenizer: synthetic.Tokenizer,
        task: str,
        chance: Callable[[], float],
        below: Callable[[int], int],
    ) -> None:
        self.words, self.numbers = tokenizer.num_vocab, tokenizer.num_numbers
        self.bos, self.eos, self.null = range(len(tokenizer) - 3, len(tokenizer))
        self.sample, self.chance, self.below = getattr(self, task.replace("-", "_")), chance, below

    def batch(self) -> dict[str, torch.Tensor]:
        rows: dict[str, list[list[int]]] = {"input_ids": [], "output_ids": [], "mask": []}
        for _ in range(BATCH):
            inputs, labels, mask = [], [], []
            while len(inputs) < WIDTH:
                tokens, answers = self.sample(LEAST + self.below(MOST - LEAST + 1))
                inputs += tokens
                labels += answers
                mask += [int(len(inputs) <= WIDTH and answer < self.bos) for answer in answers]
            for name, row in zip(rows, (inputs, labels, mask), strict=True):
                rows[name].append(row[:WIDTH])
        return {name: torch.tensor(values) for name, values in rows.items()}

    def plain(self, length: int) -> list[int]:
        return [
            self.words + self.below(self.numbers) if self.chance() < P else self.below(self.words)
            for _ in range(length)
        ]

    def copied(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        labels, distance = [], len(tokens)
        for place, token in enumerate(tokens):
            if token >= self.words:
                distance = token - self.words + 5
            labels.append(tokens[place - distance] if place >= distance else self.null)
        return [self.bos, *tokens, self.eos], [self.bos, *labels, self.eos]

    def var_copy(self, length: int) -> tuple[list[int], list[int]]:
        return self.copied(self.plain(length))

    def var_copy_rep(self, length: int) -> tuple[list[int], list[int]]:
        cycle = [self.below(self.words) for _ in range(3)]
        tokens = [
            self.words + self.below(self.numbers) if self.chance() < P else cycle[place % 3]
            for place in range(length)
        ]
        return self.copied(tokens)

    def decode_recall(self, length: int) -> tuple[list[int], list[int]]:
        tokens, labels, followers, register, previous = self.plain(length), [], {}, 0, None
        for token in tokens:
            followers[previous] = token
            previous = token
            if token >= self.words:
                register = (2 * register + token - self.words) % self.words
            labels.append(followers.get(register, self.null))
        return tokens, labels

    def decode_recall_last(self, length: int) -> tuple[list[int], list[int]]:
        bits, target = self.words.bit_length() - 1, self.below(self.words)
        tokens = [self.below(self.words) for _ in range(length - bits)]
        answer = dict(pairwise(tokens)).get(target, self.null)
        tokens += [self.words + int(bit) for bit in f"{target:0{bits}b}"]
        return tokens, [self.null] * (length - 1) + [answer]

    def recalled(self, length: int, width: int) -> tuple[list[int], list[int]]:
        tokens, labels, followers, key = [], [], {}, ()
        for _ in range(length):
            token = followers[key] = self.below(self.words)
            key = (*key, token)[-width:]
            tokens.append(token)
            labels.append(followers.get(key, self.null))
        return tokens, labels

    def assoc_recall(self, length: int) -> tuple[list[int], list[int]]:
        return self.recalled(length, 1)

    def assoc_recall_mk(self, length: int) -> tuple[list[int], list[int]]:
        return self.recalled(length, 2)

    def addition(self, length: int) -> tuple[list[int], list[int]]:
        digits = (length - 2) // 3
        first, second = ([self.below(10) for _ in range(digits)] for _ in range(2))
        total, carry = [], 0
        for a, b in zip(reversed(first), reversed(second), strict=True):
            carry, digit = divmod(a + b + carry, 10)
            total.insert(0, digit)
        first, second, total = ([2 + digit for digit in each] for each in (first, second, total))
        tokens, labels = [*first, 0, *second, 1, *total], [self.null] * (2 * digits + 1) + total
        return tuple(row + [self.null] * (length - len(row)) for row in (tokens, labels))


def documents(corpus: Path) -> Iterator[str]:
    """The corpus's first texts, or the corpus over again, up to CHARACTERS."""
    size = 0
    while size < CHARACTERS:
        with corpus.open(encoding="utf-8") as lines:
            for line in lines:
                yield (text := json.loads(line)["text"])
                if (size := size + len(text) + 1) >= CHARACTERS:
                    return


def compare_characters(corpus: Path) -> None:
    texts = list(documents(corpus))
    ours = CharacterTokenizer().train(texts, verbose=False)
    theirs = PerCharacterTokenizer(ours.get_vocab())
    whole = "".join(texts)
    print("CharacterTokenizer, times as fast as a per-character PreTrainedTokenizer")
    for size in (100, 1_000, 10_000):
        pieces = [whole[start : start + size] for start in range(0, len(whole), size)]

        def slow(pieces: list[str] = pieces) -> list[list[int]]:
            return [theirs.encode(piece, add_special_tokens=False) for piece in pieces]

        def fast(pieces: list[str] = pieces) -> list[list[int]]:
            return ours.tokenize_batch(pieces)

        assert slow() == fast()
        slow_seconds, fast_seconds = best_seconds(slow, fast)
        print(f"  texts of {size:>6,} characters  {slow_seconds / fast_seconds:6.1f}")


def compare_tasks() -> None:
    print(f"Packed ids, {BATCH} by {WIDTH}, times as fast as a per-token generator drawing from")
    print(f"  {'':<20}{'np.random':>10}{'random':>10}")
    for task in synthetic.task_choices:
        args = argparse.Namespace(train_task=task, num_vocab=26, num_numbers=5)
        synthetic.force_args(args)
        tokenizer = synthetic.get_tokenizer(args)
        data = synthetic.Dataset(tokenizer, task, WIDTH, LEAST, MOST, 1, BATCH, P, strings=False)
        ours, with_numpy, with_random = best_seconds(
            iter(data.stream()).__next__,
            PerTokenGenerator(tokenizer, task, np.random.rand, np.random.randint).batch,
            PerTokenGenerator(tokenizer, task, random.random, random.randrange).batch,
        )
        print(f"  {task:<20}{with_numpy / ours:10.1f}{with_random / ours:10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=EXAMPLE_CORPUS, help="JSON Lines of text")
    compare_characters(parser.parse_args().corpus)
    compare_tasks()


if __name__ == "__main__":
    main()
