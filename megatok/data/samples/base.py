"""Records that become ids with a loss mask, such as conversations."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megatok.tokenizer.base import Tokenizer


class Sample(NamedTuple):
    """Ids, and for each whether it is trained. The mask is not shifted."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]


class SampleFormat(Protocol):
    """A kind of record. It is a frozen dataclass of JSON values, which the manifest stores."""

    @property
    def name(self) -> str:
        """The files are `PREFIX_{name}_ids` and `PREFIX_{name}_mask`."""

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise ConfigError if this tokenizer cannot serve. Called before any record is read."""

    def samples(
        self, tokenizer: Tokenizer, record: Mapping[str, Any], notes: Counter[str]
    ) -> Iterable[Sample]:
        """The samples of one record, which depend on nothing but the arguments.

        Each is one sequence of the record's document, and a record without any counts as empty.
        A MegatokError makes it a bad record. `notes` are counted into the summary and the
        manifest, under short phrases such as "cut to max_length".
        """
