"""Samples laid into rows. A batch is a function of the seed, the split and its index."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from megatok.checks import whole_number
from megatok.data.synthetic.ragged import Ints, Ragged
from megatok.data.synthetic.task import Task
from megatok.errors import ConfigError
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.symbolic import BOS, EOS

Split = Literal["train", "eval"]
_SPLITS = ("train", "eval")
Arrays = dict[str, NDArray[np.int64]]

MAX_POSITIONS = 1 << 26  # the six arrays of such a batch take 3 GiB


@dataclass(frozen=True, kw_only=True)
class Batches:
    """An endless series. `train` packs each row with samples, and `eval` pads one sample.

    `separators` ends each sample with `<eos>`, in the tasks that have no markers of their own.
    """

    task: Task
    split: Split
    min_length: int
    max_length: int
    sequence_length: int
    batch_size: int
    seed: int = 0
    separators: bool = False

    def __post_init__(self) -> None:
        task = self.task
        whole_number(f"The least length for {task.name}", self.min_length, least=task.min_length)
        whole_number("The greatest length", self.max_length, least=self.min_length)
        width = whole_number("sequence_length", self.sequence_length, least=1, most=MAX_POSITIONS)
        whole_number("batch_size", self.batch_size, least=1, most=MAX_POSITIONS // width)
        whole_number("seed", self.seed)
        if self.max_length + self.markers > width:
            raise ConfigError(
                f"A sample of {task.name} of length {self.max_length} takes "
                f"{self.max_length + self.markers} positions, but sequence_length is {width}. "
                "Raise that, or lower the greatest length."
            )

    @property
    def markers(self) -> int:
        """How many positions a sample takes beyond its length."""
        if self.task.marked:
            return 2
        return 1 if self.separators else 0

    def at(self, index: int) -> Arrays:
        key = (_SPLITS.index(self.split), whole_number("The index of a batch", index))
        return self.draw(np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key)))

    def draw(self, rng: Generator) -> Arrays:
        """Arrays of `batch_size` by `sequence_length`.

        `segment_ids` count a row's samples from 1 and are 0 on padding. `position_ids` start
        again at 0 with each sample. `labels` are `output_ids` with -100 where `mask` is 0.
        """
        task, width = self.task, self.sequence_length
        slots = 1 if self.split == "eval" else -(-width // (self.min_length + self.markers))
        lengths = task.draw_lengths(rng, self.min_length, self.max_length, (self.batch_size, slots))
        ends = (lengths + self.markers).cumsum(axis=1)
        starts = ends - lengths - self.markers
        used = starts < width
        rows, segments = used.nonzero()
        starts, ends, samples = starts[used], ends[used], Ragged(lengths[used])

        # The rows get a margin for the samples that run over, and are cut to size at the end.
        margined = int(max(width, ends.max()))
        firsts = rows * margined + starts
        whole = Ragged(ends - starts) if self.markers else samples
        whole_cells = whole.cells(firsts)
        first_symbols = firsts + 1 if task.marked else firsts
        cells = samples.cells(first_symbols) if self.markers else whole_cells

        def laid(values: Ints, at: Ints, *, blank: int) -> Ints:
            grid = np.full(self.batch_size * margined, blank, np.int32)
            grid[at] = values
            return grid

        def cut(grid: Ints) -> NDArray[np.int64]:
            return grid.reshape(self.batch_size, margined)[:, :width].astype(np.int64)

        symbols = task.symbols
        drawn = task.draw(rng, samples)
        inputs = laid(drawn, cells, blank=symbols.pad)
        outputs = laid(task.label(drawn, samples), cells, blank=symbols.pad)
        for grid in (inputs, outputs):
            if task.marked:
                grid[firsts] = symbols.markers[BOS]
            if self.markers:
                grid[firsts + whole.lengths - 1] = symbols.markers[EOS]
        segment_ids = laid(whole.spread(segments.astype(np.int32) + 1), whole_cells, blank=0)
        positions = laid(whole.cells(np.zeros_like(firsts)), whole_cells, blank=0)

        mask = outputs < symbols.num_symbols
        if (over := ends > width).any():
            mask[Ragged(whole.lengths[over]).cells(firsts[over])] = False
        return {
            "input_ids": cut(inputs),
            "output_ids": cut(outputs),
            "mask": cut(mask.view(np.int8)),
            "labels": cut((outputs - IGNORE_INDEX) * mask + IGNORE_INDEX),
            "segment_ids": cut(segment_ids),
            "position_ids": cut(positions),
        }
