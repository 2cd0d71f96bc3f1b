"""How many labels, and how many whole samples, a model gets right."""

from dataclasses import astuple, dataclass
from math import nan
from operator import add

import numpy as np

from megatok.data.synthetic.ragged import Ints
from megatok.errors import ConfigError


@dataclass(frozen=True)
class Accuracy:
    """Counts, which add up over batches. A sequence is one sample with a label to score."""

    correct_tokens: int = 0
    tokens: int = 0
    correct_sequences: int = 0
    sequences: int = 0

    @property
    def per_token(self) -> float:
        return self.correct_tokens / self.tokens if self.tokens else nan

    @property
    def per_sequence(self) -> float:
        return self.correct_sequences / self.sequences if self.sequences else nan

    def __add__(self, other: "Accuracy") -> "Accuracy":
        return Accuracy(*map(add, astuple(self), astuple(other)))


def score(predictions: Ints, *, output_ids: Ints, mask: Ints, segment_ids: Ints) -> Accuracy:
    if predictions.shape != output_ids.shape:
        raise ConfigError(
            f"The predictions have the shape {predictions.shape}, but the labels "
            f"{output_ids.shape}. Give one for each position: the labels are not shifted."
        )
    scored = mask != 0
    samples = scored.nonzero()[0] * (mask.shape[1] + 1) + segment_ids[scored]
    wrong = samples[predictions[scored] != output_ids[scored]]
    sequences = len(np.unique(samples))
    return Accuracy(
        correct_tokens=len(samples) - len(wrong),
        tokens=len(samples),
        correct_sequences=sequences - len(np.unique(wrong)),
        sequences=sequences,
    )
