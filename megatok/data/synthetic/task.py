"""What a task is: how inputs are drawn, and how labels follow from inputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from megatok.data.synthetic.ragged import Flags, Ints, Ragged
from megatok.errors import ConfigError
from megatok.tokenizer.symbolic import SymbolicTokenizer

UNIFORM = -1
"""As the chance of a number: words and numbers are all equally likely."""


@dataclass(frozen=True)
class Task(ABC):
    """Inputs and labels are flat arrays of the ids of `symbols`, without `<bos>` and `<eos>`.

    Args:
        p: The chance of a number at each position, in the tasks that scatter them.
        force_answer: Leave no sample without a label, in the tasks that can.
    """

    symbols: SymbolicTokenizer
    p: float = 0.2
    force_answer: bool = False

    name: ClassVar[str]
    first_number: ClassVar[int] = 0
    marked: ClassVar[bool] = False
    """Whether each sample stands between `<bos>` and `<eos>`."""
    can_force_answer: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.p, Real) or not (0 <= self.p <= 1 or self.p == UNIFORM):
            raise ConfigError(f"p is {self.p!r}. Give a chance from 0 to 1, or -1 for uniform.")
        if self.force_answer and not self.can_force_answer:
            raise ConfigError(f"{self.name} cannot force an answer. Leave force_answer unset.")
        if need := self.unmet_need():
            symbols = self.symbols
            raise ConfigError(
                f"{self.name} needs {need}, but the tokenizer has {symbols.num_vocab} words and "
                f"{symbols.num_numbers} numbers from #{symbols.first_number}. Call force_args "
                "before get_tokenizer."
            )

    @abstractmethod
    def draw(self, rng: Generator, samples: Ragged) -> Ints:
        """Random inputs."""

    @abstractmethod
    def label(self, inputs: Ints, samples: Ragged) -> Ints:
        """The label at each position; `<null>` where there is none."""

    @classmethod
    def forced_sizes(cls, num_vocab: int, num_numbers: int) -> tuple[int, int]:
        """The numbers of words and of numbers that the task takes in place of these."""
        return num_vocab, num_numbers

    @classmethod
    def forced_length(cls, length: int) -> int:
        return length

    def unmet_need(self) -> str | None:
        """What the task needs of `symbols` and does not find."""
        return None

    @property
    def min_length(self) -> int:
        return 1

    def draw_lengths(self, rng: Generator, least: int, most: int, shape: tuple[int, int]) -> Ints:
        return rng.integers(least, most + 1, shape)

    # Steps that several tasks share.

    def has_digits(self, base: int) -> bool:
        return (self.symbols.first_number, self.symbols.num_numbers) == (0, base)

    def words(self, rng: Generator, count: int) -> Ints:
        return rng.integers(self.symbols.num_vocab, size=count, dtype=np.int32)

    def with_numbers(self, rng: Generator, inputs: Ints) -> Ints:
        """`inputs`, with each position overwritten by a number with chance `p`."""
        symbols = self.symbols
        if symbols.num_numbers:
            chance = symbols.num_numbers / symbols.num_symbols if self.p == UNIFORM else self.p
            at = np.flatnonzero(rng.random(len(inputs)) < chance)
            inputs[at] = rng.integers(symbols.num_vocab, symbols.num_symbols, len(at))
        return inputs

    def recalled(self, inputs: Ints, sources: Ints, known: Flags) -> Ints:
        """The inputs at `sources` where they are `known`, and `<null>` elsewhere."""
        labels = inputs.take(sources, mode="clip")
        # Arithmetic, because np.where is several times slower on flags that follow no pattern.
        labels -= self.symbols.pad
        labels *= known
        labels += self.symbols.pad
        return labels
