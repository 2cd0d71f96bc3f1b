"""Dividing a corpus into parts. The cuts depend on the inputs and the options alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from megatok.data.reading.batches import Batch
from megatok.data.reading.input_files import Share
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import RawBatch, cut, divide, read_batches

MIN_PART_BYTES = 1 << 20
# Small and large files in turn can give three times as many parts, which Megatron still blends.
_MOST_FULL_PARTS = 10_000
_PART_BYTES_OF_A_GIBIBYTE = 16 << 20
# For one-file output, parts wait on disk until they are joined, and their number has no limit.
_MAX_JOINED_PART_BYTES = 64 << 20
_RAW_BATCHES_IN_A_PART = 2


@dataclass(frozen=True)
class Assignment:
    """A part for a worker to make."""

    name: str
    shares: Sequence[Share]
    raw_batches: Sequence[RawBatch] = ()
    """Some of the one share's content, if the main process reads it. Else the worker does."""

    def __str__(self) -> str:
        more = f" and {len(self.shares) - 1:,} more" if len(self.shares) > 1 else ""
        return f"{self.shares[0].file}{more}" if self.shares else "no input"

    @property
    def stored_bytes(self) -> int:
        if self.raw_batches:
            return sum(raw.stored_bytes for raw in self.raw_batches)
        return bytes_in(self.shares)

    def batches(self, reading: Reading) -> Iterator[Batch]:
        if self.raw_batches:
            return (raw.parse(reading) for raw in self.raw_batches)
        return read_batches(self.shares, reading)


def bytes_in(shares: Iterable[Share]) -> int:
    return sum(len(share.bytes) for share in shares)


def total_bytes(shares: Sequence[Share]) -> int | None:
    """None if a pipe is among them."""
    return None if any(share.file.size is None for share in shares) else bytes_in(shares)


def default_part_bytes(corpus_bytes: int) -> int:
    """Both the size and the number of parts grow: 1 GB gives 62, 1 TB 1,954, 45 TB 10,000."""
    balanced = math.isqrt(corpus_bytes * _PART_BYTES_OF_A_GIBIBYTE**2 // (1 << 30))
    return max(MIN_PART_BYTES, balanced, corpus_bytes // _MOST_FULL_PARTS)


def pack(shares: Iterable[Share], part_bytes: int, reading: Reading) -> Iterator[list[Share]]:
    """The shares of each part: some small files, one that cannot be divided, or a range of one."""
    held: list[Share] = []
    held_bytes = 0
    for share in shares:
        size = len(share.bytes)
        is_small = share.file.size is not None and size <= part_bytes
        if held and not (is_small and held_bytes + size <= part_bytes):
            yield held
            held, held_bytes = [], 0
        if is_small:
            held.append(share)
            held_bytes += size
        elif share.file.size is None:
            yield [share]
        else:
            yield from ([each] for each in divide(share, part_bytes, reading))
    if held:
        yield held


def parts_in_order(
    shares: Sequence[Share],
    part_bytes: int | None,
    reading: Reading,
    name_of: Callable[[int], str] = str,
) -> Iterator[Assignment]:
    """The parts of a run that joins what they give, and so may cut its input anywhere.

    A pipe, or an archive that is over a quarter of the input, would leave most workers idle.
    The main process reads those, as the parts are asked for.
    """
    total = bytes_in(shares)
    part_bytes = part_bytes or min(default_part_bytes(total), _MAX_JOINED_PART_BYTES)

    def contents() -> Iterator[tuple[list[Share], list[RawBatch]]]:
        for packed in pack(shares, part_bytes, reading):
            is_lone = bytes_in(packed) > max(total // 4, 2 * part_bytes)
            if is_lone or packed[0].file.size is None:
                raw_batches = cut(packed, reading)
                while some := list(islice(raw_batches, _RAW_BATCHES_IN_A_PART)):
                    yield packed, some
            else:
                yield packed, []
        if not shares:  # an empty shard has its files too
            yield [], []

    for number, (packed, raw_batches) in enumerate(contents()):
        yield Assignment(name_of(number), packed, raw_batches)
