"""The seven tasks."""

from math import isqrt

import numpy as np
from numpy.random import Generator

from megatok.data.synthetic.ragged import Ints, Ragged, latest_matches, previous_occurrences
from megatok.data.synthetic.task import Task
from megatok.errors import ConfigError


class VarCopy(Task):
    """Repeat the token that lies as far back as the latest number says."""

    name = "var-copy"
    first_number = 5
    marked = True

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        return self.with_numbers(rng, self.words(rng, samples.size))

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        changes = inputs >= self.symbols.num_vocab
        changes[samples.starts] = True
        at = np.flatnonzero(changes)
        numbers = inputs.take(at) - self.symbols.num_vocab
        # Until a sample's first number, look further back than any sample reaches.
        distances = np.where(numbers < 0, samples.size, numbers + self.symbols.first_number)
        sources = samples.indices - samples.held(distances, at)
        return self.recalled(inputs, sources, sources >= samples.spread(samples.starts))


class VarCopyRep(VarCopy):
    """The same, where three words take turns."""

    name = "var-copy-rep"

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        cycles = self.words(rng, 3 * len(samples.lengths))
        # A sample may start at any of its three words, since they are drawn alike.
        turns = np.tile(np.arange(3), samples.size // 3 + 1)[: samples.size]
        chosen = samples.spread(np.arange(0, len(cycles), 3)) + turns
        return self.with_numbers(rng, cycles.take(chosen))


class DecodeRecall(Task):
    """The bits so far spell a word. Give the token that last followed it."""

    name = "decode-recall"

    @classmethod
    def forced_sizes(cls, num_vocab: int, num_numbers: int) -> tuple[int, int]:
        return 1 << (num_vocab.bit_length() - 1), 2

    def unmet_need(self) -> str | None:
        return None if self.has_digits(2) else "the numbers #0 and #1"

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        return self.with_numbers(rng, self.words(rng, samples.size))

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        registers = self._registers(inputs, samples)
        found = latest_matches(inputs, registers, bound=self.symbols.num_symbols)
        return self.recalled(inputs, found + 1, found >= samples.spread(samples.starts))

    def _registers(self, inputs: Ints, samples: Ragged) -> Ints:
        words = self.symbols.num_vocab
        changes = inputs >= words
        changes[samples.starts] = True  # a word there counts as a leading 0
        at = np.flatnonzero(changes)
        values = (inputs.take(at) == words + 1).astype(np.int64) % words
        steps = Ragged(np.diff(at.searchsorted(samples.starts), append=len(at)))
        earlier = steps.cells(np.zeros_like(steps.starts))
        # Each round doubles the number of bits that a value holds, until older bits weigh nothing.
        held = 1
        while held < steps.lengths.max() and (weight := pow(2, held, words)):
            values[held:] += values[:-held] * (earlier[held:] >= held) * weight
            values %= words
            held *= 2
        return samples.held(values.astype(inputs.dtype), at)


class DecodeRecallLast(DecodeRecall):
    """Words, then the bits of one. At the end, give the word that last followed it."""

    name = "decode-recall-last"
    can_force_answer = True

    def unmet_need(self) -> str | None:
        is_spelled = self.symbols.num_vocab == 1 << self._bits and self._bits > 0
        return super().unmet_need() if is_spelled else "2, 4, 8 or another power of two of words"

    @property
    def _bits(self) -> int:
        return self.symbols.num_vocab.bit_length() - 1

    @property
    def min_length(self) -> int:
        return self._bits + 2

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        inputs, targets = self.words(rng, samples.size), self.words(rng, len(samples.lengths))
        for place in range(self._bits):
            inputs[samples.ends - 1 - place] = self.symbols.num_vocab + (targets >> place & 1)
        if self.force_answer:
            lacking = self._occurrences(inputs, targets, samples) < samples.starts
            slots = rng.integers(samples.starts, samples.ends - self._bits - 1)
            inputs[slots[lacking]] = targets[lacking]
        return inputs

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        targets = np.zeros(len(samples.lengths), inputs.dtype)
        for place in range(self._bits):
            targets |= (inputs[samples.ends - 1 - place] - self.symbols.num_vocab) << place
        found = self._occurrences(inputs, targets, samples)
        labels = np.full_like(inputs, self.symbols.pad)
        labels[samples.ends - 1] = self.recalled(inputs, found + 1, found >= samples.starts)
        return labels

    def _occurrences(self, inputs: Ints, targets: Ints, samples: Ragged) -> Ints:
        """Where each target last occurs before a word; before the sample's start if nowhere."""
        found = np.append(-1, np.flatnonzero(inputs == samples.spread(targets)))
        latest: Ints = found[found.searchsorted(samples.ends - self._bits - 1) - 1]
        return latest


class AssocRecall(Task):
    """Give the token that followed this word the last time."""

    name = "assoc-recall"

    @classmethod
    def forced_sizes(cls, num_vocab: int, num_numbers: int) -> tuple[int, int]:
        return num_vocab, 0

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        return self.words(rng, samples.size)

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        found = previous_occurrences(inputs, bound=self.symbols.num_vocab)
        return self.recalled(inputs, found + 1, found >= samples.spread(samples.starts))


class AssocRecallMultiKey(AssocRecall):
    """Give the token that followed these two words the last time."""

    name = "assoc-recall-mk"

    @classmethod
    def forced_sizes(cls, num_vocab: int, num_numbers: int) -> tuple[int, int]:
        return 1 + isqrt(num_vocab), 0

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        words = self.symbols.num_vocab
        pairs = np.roll(inputs, 1).astype(np.int64) * words + inputs
        found = previous_occurrences(pairs, bound=words * words)
        # The pair that ends on a sample's first token begins in the sample before.
        return self.recalled(inputs, found + 1, found > samples.spread(samples.starts))


class Addition(Task):
    """Two numbers of n digits with `V0` between, `V1`, and their sum modulo 10^n to predict."""

    name = "addition"

    @classmethod
    def forced_sizes(cls, num_vocab: int, num_numbers: int) -> tuple[int, int]:
        return 2, 10

    @classmethod
    def forced_length(cls, length: int) -> int:
        return 3 * length + 3

    def unmet_need(self) -> str | None:
        fits = self.has_digits(10) and self.symbols.num_vocab >= 2
        return None if fits else "two words and the numbers #0 to #9"

    @property
    def min_length(self) -> int:
        return 5

    def draw_lengths(self, rng: Generator, least: int, most: int, shape: tuple[int, int]) -> Ints:
        """Every digit count is equally likely, however many of the lengths stand for it."""
        shortest = 3 * rng.integers((least - 2) // 3, (most - 2) // 3 + 1, shape) + 2
        return rng.integers(np.maximum(shortest, least), np.minimum(shortest + 2, most) + 1)

    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        digits = Ragged((samples.lengths - 2) // 3)
        first, second = rng.integers(10, size=(2, digits.size), dtype=np.int32)
        inputs = np.full(samples.size, self.symbols.pad, np.int32)
        cells, stride = digits.cells(samples.starts), digits.spread(digits.lengths + 1)
        for number in (first, second, _sum(first, second, digits)):
            inputs[cells] = number + self.symbols.num_vocab
            cells += stride
        inputs[samples.starts + digits.lengths] = 0
        inputs[samples.starts + 2 * digits.lengths + 1] = 1
        return inputs

    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        digits = Ragged((samples.lengths - 2) // 3)
        cells = digits.cells(samples.starts + 2 * digits.lengths + 1)
        labels = np.full_like(inputs, self.symbols.pad)
        labels[cells] = inputs[1:].take(cells)
        return labels


def _sum(first: Ints, second: Ints, digits: Ragged) -> Ints:
    """The digits of each sum, high digit first and without the final carry."""
    columns = first + second
    # A column of 9 passes on the carry that it gets. Any other, and the last, makes its own.
    decides = columns != 9
    decides[digits.ends - 1] = True
    at = np.flatnonzero(decides)
    carries = np.roll((columns.take(at) > 9).repeat(np.diff(at, prepend=-1)), -1)
    carries[digits.ends - 1] = False
    return (columns + carries) % 10


TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        VarCopy,
        VarCopyRep,
        DecodeRecall,
        DecodeRecallLast,
        AssocRecall,
        AssocRecallMultiKey,
        Addition,
    )
}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise ConfigError(f"There is no task {name!r}. Give one of {', '.join(TASKS)}.")
    return TASKS[name]
