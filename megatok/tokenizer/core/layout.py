"""Which ids are what, how far the vocabulary is padded, and which rank holds which rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from megatok.errors import ConfigError

IGNORE_INDEX = -100
"""The label of a position that is not trained."""


@dataclass(frozen=True, kw_only=True)
class Padding:
    """A caller's plan for padding. It belongs to a job, so it is never saved or fingerprinted."""

    multiple: int = 128
    tensor_parallel_size: int = 1
    preset_size: int | None = None
    enabled: bool = True

    def padded_size(self, vocab_size: int) -> int:
        step = self.multiple * self.tensor_parallel_size
        rounded = -(-vocab_size // step) * step
        if self.preset_size is None:
            return rounded if self.enabled else vocab_size
        if self.preset_size < vocab_size or self.preset_size % self.tensor_parallel_size:
            raise ConfigError(
                f"padded_vocab_size is {self.preset_size}, but must be at least the vocabulary's "
                f"{vocab_size} and divide by the tensor-parallel size {self.tensor_parallel_size}. "
                f"Leave it unset to get {rounded}."
            )
        return self.preset_size


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The ids of a padded vocabulary. `text`, `special`, `motion` and `padding` tile them."""

    vocab_size: int
    padded_size: int
    tensor_parallel_size: int = 1
    special: tuple[range, ...] = ()
    motion: tuple[range, ...] = ()
    """The codes of all codebooks."""
    codebooks: Mapping[str, tuple[range, ...]] = field(default_factory=dict, hash=False)
    """Each codebook's part of `motion`, by its spelling. No range holds codes of two levels."""

    @property
    def padding(self) -> range:
        return range(self.vocab_size, self.padded_size)

    @property
    def text(self) -> tuple[range, ...]:
        gaps, start = [], 0
        for taken in sorted((*self.special, *self.motion), key=lambda ids: ids.start):
            gaps.append(range(start, taken.start))
            start = taken.stop
        return tuple(ids for ids in (*gaps, range(start, self.vocab_size)) if ids)

    def shard(self, tp_rank: int) -> range:
        """The ids whose embedding rows lie on a tensor-parallel rank."""
        ranks = self.tensor_parallel_size
        if not 0 <= tp_rank < ranks:
            raise ConfigError(f"There is no rank {tp_rank} among {ranks}. Give 0 to {ranks - 1}.")
        rows, rest = divmod(self.padded_size, ranks)
        if rest:
            raise ConfigError(
                f"{self.padded_size} ids do not divide among {ranks} ranks. Leave padding on."
            )
        return range(tp_rank * rows, (tp_rank + 1) * rows)


def as_ranges(ids: Iterable[int]) -> tuple[range, ...]:
    """The fewest ranges that hold exactly `ids`."""
    members = set(ids)
    starts = sorted(each for each in members if each - 1 not in members)
    stops = sorted(each + 1 for each in members if each + 1 not in members)
    return tuple(map(range, starts, stops))
