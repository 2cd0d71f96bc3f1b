"""Dataset folders as Megatron's blends, and building its datasets from them."""

import copy
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from megatok.errors import ConfigError, FileError
from megatok.io import storage
from megatok.tools.megatron.data import open_tokenized
from megatok.tools.megatron.patching import Function

Blend = tuple[list[str], list[float] | None]
"""Megatron's form: the prefixes, and their weights if they have any."""

_MOST_PREFIXES = 32_766
_SPLITS = ("training", "validation", "test")


def expand_folders(read_blends: Function, args: Namespace) -> tuple[Any, Any]:
    """Megatron's blend and its blend for each split, with each folder replaced by its parts."""
    blend, per_split = read_blends(args)
    # Megatron reads a split exactly once only if it has no weights.
    reads_once = (
        getattr(args, "train_full_dataset", False),
        getattr(args, "full_validation", False),
        False,
    )
    if blend:
        blend = _expanded(blend, reads_once=any(reads_once))
    if per_split:
        given_sets = per_split[1]
        per_split = [
            each and _expanded(each, reads_once=once)
            for each, once in zip(per_split, reads_once, strict=True)
        ]
        are_apart = given_sets and getattr(args, "multiple_validation_sets", False)
        if are_apart and len(per_split[1][0]) != len(given_sets[0]):
            raise ConfigError(
                "--multiple-validation-sets would report each part of a dataset folder as a set of "
                "its own. Join the parts first, with 'megatok merge'."
            )
    return blend, per_split


def build_splits(build: Function, builder: Any, sizes: Mapping[str, int]) -> Any:
    """Megatron's datasets. A prefix is left out of a split that gets none of its documents.

    `--split` divides each prefix by itself, and Megatron never returns from an empty share.
    """
    config = builder.config
    if not config.blend:
        return build(builder)
    blends = [
        span and _with_documents(config.blend, span, sizes, name)
        for span, name in zip(config.split_matrix, _SPLITS, strict=True)
    ]
    if all(len(blend[0]) == len(config.blend[0]) for blend in blends if blend):
        return build(builder)
    return [
        blend and _build_one(build, builder, split, blend) for split, blend in enumerate(blends)
    ]


@contextmanager
def explaining_a_missing_cache(config: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Megatron turns it into a bare Exception about writing
        is_missing = isinstance(error.__cause__ or error, FileNotFoundError)
        if is_missing and getattr(config, "fast_cache_load", False):
            raise FileError(
                "--dataloader-fast-cache-load finds no index for this job in "
                f"{config.path_to_cache}. An index is named after its tokenizer, so one that stock "
                "Megatron made is not found. Run 'megatok launch tools/prepare_cache.py' with this "
                "job's flags."
            ) from error
        raise


def _build_one(build: Function, builder: Any, split: int, blend: Blend) -> Any:
    """One split's dataset, from a blend of its own."""
    kind, spans = type(builder.config), builder.config.split_matrix
    builder, config = copy.copy(builder), copy.copy(builder.config)
    # From 0.21 `split_matrix` is a property without a setter, which a subclass can hide.
    config.__class__ = type(kind.__name__, (kind,), {"split_matrix": None})
    config.split_matrix = [span if each == split else None for each, span in enumerate(spans)]
    config.blend, builder.config = blend, config
    dataset = build(builder)[split]
    config.__class__ = kind  # so that it can be pickled for a data loader's workers
    return dataset


def _expanded(blend: Blend, *, reads_once: bool) -> Blend:
    """A folder's parts share its weight by their tokens. Without weights, tokens alone count."""
    paths, weights = blend
    datasets = storage.overlapped(open_tokenized, paths, at=paths[0])
    named = zip(paths, datasets, strict=True)
    if all(not dataset or dataset.pairs[0].prefix == path for path, dataset in named):
        return blend
    prefixes, shares = [], []
    for number, (path, dataset) in enumerate(zip(paths, datasets, strict=True)):
        if not (dataset and (total := dataset.tokens)):
            raise FileError(f"{path} holds no tokens. Leave it out, or preprocess it.")
        parts = [pair for pair in dataset.pairs if pair.tokens]
        per_token = weights[number] / total if weights else 1.0
        prefixes += [part.prefix for part in parts]
        shares += [part.tokens * per_token for part in parts]
    if len(prefixes) > _MOST_PREFIXES:
        raise ConfigError(
            f"The data has {len(prefixes):,} parts, and Megatron blends at most "
            f"{_MOST_PREFIXES:,}. Join some with 'megatok merge'."
        )
    if not weights and (reads_once or len(prefixes) == 1):
        return prefixes, None
    return prefixes, shares


def _with_documents(
    blend: Blend, span: tuple[float, float], sizes: Mapping[str, int], split: str
) -> Blend:
    def has_documents(prefix: str) -> bool:
        size = sizes.get(prefix)
        return size is None or round(span[0] * size) < round(span[1] * size)

    prefixes, weights = blend
    kept = [number for number, prefix in enumerate(prefixes) if has_documents(prefix)]
    if not kept:
        raise ConfigError(
            f"--split leaves no document for {split}: it divides each prefix by itself, and the "
            f"largest holds {max(sizes[each] for each in prefixes):,}. Give that split a larger "
            "share or none, or set documents aside with 'megatok preprocess --holdout'."
        )
    return [prefixes[each] for each in kept], weights and [weights[each] for each in kept]
