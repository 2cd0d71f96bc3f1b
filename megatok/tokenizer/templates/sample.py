"""Ids with a loss mask: what every record and conversation becomes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.tokenizer.core.markers import Span


class Sample(NamedTuple):
    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    """Whether each id is trained. It is not shifted."""
    images: Sequence[Span] = ()
    """The positions of each image or video, its tags included."""
    notes: Counter[str] = Counter()  # noqa: RUF012 - it is only ever read
    """What the template left out, and the like, as counts under short phrases."""
