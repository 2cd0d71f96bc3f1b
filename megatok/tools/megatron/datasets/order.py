"""Whether a resumed job, on the same data, gets the order of samples that it had."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from megatok.data.store.reader import IndexedReader
from megatok.tools.megatron.datasets.low_level import DataPath, stock_kinds
from megatok.tools.megatron.datasets.packed_dataset import MegatronPackedSFTDataset

# Checkpoints store the settings under these names.
SEED, LENGTH, SAMPLES = "--seed", "--seq-length", "the number of training samples"
_SHORT_EPOCH = 0.8  # Megatron shuffles the last epoch apart if a job takes less of it

Settings = dict[str, int | None]


class Reordering(NamedTuple):
    cause: str
    is_harmless: bool = False


class _Epochs(NamedTuple):
    """With the seed and the length, this is all that decides the order of a GPTDataset."""

    shuffled_together: int
    has_short_last: bool


def settings_of(config: Any, samples: int | None) -> Settings:
    return {SEED: config.random_seed, LENGTH: config.sequence_length, SAMPLES: samples}


def unrecorded_settings(then: Namespace, now: Namespace, today: Settings) -> Settings:
    """Those of a checkpoint that holds only Megatron's arguments. A converter's has no order."""
    if not getattr(then, "consumed_train_samples", 0):
        return today
    earlier, later = _in_arguments(then), _in_arguments(now)
    return today | {name: value for name, value in earlier.items() if value != later[name]}


def _in_arguments(args: Namespace) -> Settings:
    given = vars(args).get
    samples = given("train_samples") or (given("train_iters") or 0) * given("global_batch_size", 0)
    return {SEED: given("seed"), LENGTH: given("seq_length"), SAMPLES: samples}


def reorderings(
    then: Settings, today: Settings, kind: type, config: Any, args: Namespace
) -> Iterator[Reordering]:
    """`kind` and `config` are those that the builder gets. This may read the data's lengths."""
    for name in (name for name in then if then[name] != today[name]):
        change = f"{name} has gone from {then[name]} to {today[name]}"
        if name == SAMPLES and getattr(args, "dataloader_type", None) != "cyclic":
            yield from _by_samples(change, (then[name], today[name]), kind, config)
        else:
            yield Reordering(change)


def _by_samples(
    change: str, totals: tuple[int | None, int | None], kind: type, config: Any
) -> Iterator[Reordering]:
    """A longer blend begins as the shorter one did, so only its datasets' own orders can change."""
    paths, weights = config.blend or config.blend_per_split[0] or ([], None)
    if kind is MegatronPackedSFTDataset or (len(paths) > 1 and weights is None):
        return  # each epoch has an order of its own, or there is only one
    is_blended = weights is not None and (config.blend or len(paths) > 1)
    surplus = config.mid_level_dataset_surplus if is_blended else 0
    for path, weight in zip(paths, weights or [1], strict=True):
        if not isinstance(path, DataPath):
            continue
        if not issubclass(kind, stock_kinds()[0]):  # BERT's and T5's samples are drawn at random
            yield Reordering(change)
            return
        share, tokens = weight / math.fsum(weights or [1]), _trained_tokens(path, config)
        sizes = (math.ceil(math.ceil((total or 0) * share) * (1 + surplus)) for total in totals)
        before, after = (_epochs(size, tokens, config) for size in sizes)
        if before != after:
            # Epochs that are shuffled together repeat and put off documents by chance anyway.
            is_mixed = min(before.shuffled_together, after.shuffled_together) > 1
            yield Reordering(f"{change}, so Megatron shuffles {path} anew", is_harmless=is_mixed)


def _trained_tokens(path: DataPath, config: Any) -> int:
    span = (config.split_matrix[0] or (0, 0)) if config.blend else (0, 1)
    first, stop = (round(edge * path.snapshot.sequences) for edge in span)
    if stop - first == path.snapshot.sequences:
        return path.snapshot.tokens
    return int(IndexedReader(path.snapshot.dataset()).lengths[first:stop].sum(dtype="int64"))


def _epochs(samples: int, tokens: int, config: Any) -> _Epochs:
    length, last_label = config.sequence_length, int(config.add_extra_token_to_sequence)
    count = -(-(samples * length + last_label) // tokens) if tokens else 1
    if count <= 1:
        return _Epochs(1, has_short_last=False)
    from_last = samples - ((count - 1) * tokens - last_label) // length
    is_short = from_last < int(_SHORT_EPOCH * ((tokens - last_label) // length))
    return _Epochs(count - is_short, is_short)
