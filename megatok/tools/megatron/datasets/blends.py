"""A job's data as the blends of Megatron's dataset config, and what Megatron cannot do with it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatok.data.blends.snapshot import Snapshot
from megatok.data.store import indexed
from megatok.errors import ConfigError, FileError
from megatok.io.urls import is_remote
from megatok.tools.megatron.data import ALL_SPLITS, SPLITS, Blend
from megatok.tools.megatron.datasets import fim
from megatok.tools.megatron.datasets.low_level import DataPath, stock_kinds
from megatok.tools.megatron.job_data import JobData, JobDataset


def configured(config: Any, data: JobData, kind: type, sizes: Sequence[int | None]) -> Any:
    """A copy of `config` that reads `data`. A size of None asks for each sample once."""
    config = copy.copy(config)
    if blend := data.blends.get(ALL_SPLITS):
        if None in sizes and blend[0].weight is not None:
            raise ConfigError(
                "This job reads a split exactly once, as with --full-validation, which Megatron "
                "cannot do in a weighted --data-path. Give --train-data-path and --valid-data-path."
            )
        config.blend = _blend(blend, reads_once=None in sizes)
        _check_splits(config.blend[0], config.split_matrix, by_sequence=_by_sequence(kind))
    else:
        config.blend_per_split = [
            _blend(data.blends[name], reads_once=size is None) if name in data.blends else None
            for name, size in zip(SPLITS, sizes, strict=True)
        ]
    if not all(entry.is_pair for entry in data.entries):
        if not (data.has_masks or _opens_as_stock(kind)):
            raise ConfigError(
                f"This script's {kind.__name__} opens its files by itself, and so cannot read a "
                "dataset of several parts. Join each with 'megatok merge'."
            )
        config.defer_npy_index_mmap = False  # or each rank would add up all documents' lengths
    if getattr(config, "fim_extra_tokens", None):
        config.fim_extra_tokens = fim.with_real_eod(config.fim_extra_tokens, config.tokenizer)
        fim.seed_each_sample(kind)
    return config


def check_present(data: JobData, kind: type) -> None:
    """Only a script with a dataset class of its own can read what is not tokenized."""
    for entry in data.entries if _opens_as_stock(kind) else ():
        if entry.snapshot is None and not is_remote(entry.path):
            raise FileError(
                f"There is no dataset at {entry.path}. Give a prefix without .bin or .idx, or a "
                "dataset folder."
            )


@contextmanager
def explaining_a_missing_cache(config: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Megatron turns it into a bare Exception about writing
        cause = error.__cause__ or error
        if not (isinstance(cause, FileNotFoundError) and str(cause.filename).endswith(".npy")):
            raise
        if getattr(config, "fast_cache_load", False):
            raise FileError(
                "--dataloader-fast-cache-load finds no index for this job in "
                f"{config.path_to_cache}. An index is named after its data and its tokenizer, so "
                "one that stock Megatron made is not found. Run 'megatok launch "
                "tools/prepare_cache.py' with this job's flags."
            ) from error
        raise FileError(
            f"This rank does not find the index {cause.filename}. Give a --data-cache-path that "
            "all ranks share."
        ) from error


def _blend(entries: list[JobDataset], *, reads_once: bool) -> Blend:
    """Weights mean nothing where each sample is read once, and Megatron refuses them there."""
    paths: list[str] = []
    weights: list[float] = []
    for entry in entries:
        weight = 1.0 if entry.weight is None else entry.weight
        if entry.snapshot is None:
            paths.append(entry.path)
            weights.append(weight)
            continue
        pieces = _divided(entry.snapshot)
        paths += map(DataPath.of, pieces)
        weights += [weight * (piece.tokens / entry.snapshot.tokens) for piece in pieces]
    if len(paths) > indexed.MAX_DATASETS:
        raise ConfigError(
            f"The data has {len(paths):,} datasets, and Megatron blends at most "
            f"{indexed.MAX_DATASETS:,}. Join some with 'megatok merge'."
        )
    # Megatron repeats a lone dataset for as many epochs as it takes, but a blend only by weights.
    is_weighted = entries[0].weight is not None or len(entries) == 1 < len(paths)
    return paths, weights if is_weighted and not reads_once else None


def _divided(snapshot: Snapshot) -> list[Snapshot]:
    """As few runs of parts as Megatron can number, and of about one size. Nearly always one."""
    sizes = [max(part.ids.sequences, part.ids.documents) for part in snapshot.parts]
    count = -(-sum(sizes) // indexed.MAX_SEQUENCES)
    aim = sum(sizes) / max(count, 1)
    starts, held = [0], 0
    for number, size in enumerate(sizes):
        is_full = held >= aim and len(starts) < count
        if held and (is_full or held + size > indexed.MAX_SEQUENCES):
            starts.append(number)
            held = 0
        held += size
    return [
        Snapshot(snapshot.name, snapshot.folder, snapshot.parts[start:stop])
        for start, stop in zip(starts, [*starts[1:], None], strict=True)
    ]


def _by_sequence(kind: type) -> bool:
    return issubclass(kind, stock_kinds()[0])


def _opens_as_stock(kind: Any) -> bool:
    return kind.build_low_level_dataset in [each.build_low_level_dataset for each in stock_kinds()]


def _check_splits(paths: list[str], spans: list[Any], *, by_sequence: bool) -> None:
    """`--split` divides each dataset by itself, and Megatron never returns from an empty share."""
    for path in (each for each in paths if isinstance(each, DataPath)):
        size = path.snapshot.sequences if by_sequence else path.snapshot.documents
        for name, span in zip(SPLITS, spans, strict=True):
            if span and round(span[0] * size) == round(span[1] * size):
                raise ConfigError(
                    f"--split leaves no document for {name} in {path}, which holds {size:,}. Give "
                    "that split a larger share or none, or give each split its own data, as with "
                    "--train-data-path and --valid-data-path."
                )
