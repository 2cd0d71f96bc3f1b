"""Writing down, for `megatok trace`, which samples a job's data loader takes."""

import json
import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatok.data.trace.index_cache import DEFAULT_CACHE, CachedIndex
from megatok.data.trace.runs import Run, write_run
from megatok.errors import FileError
from megatok.tools.megatron.datasets.low_level import DataPath

logger = logging.getLogger("megatok")

# With any of these, a step's number does not tell how many samples came before it.
_VARYING_BATCH = ("rampup_batch_size", "step_batch_size_schedule", "decrease_batch_size_if_needed")


def record_loader(
    dataset: Any, consumed: int, sizes: Sequence[int | None], iteration: int, args: Namespace
) -> None:
    """`consumed` samples of `dataset` are skipped. `sizes` are those asked for, for each split."""
    members = getattr(dataset, "datasets", [dataset])
    paths: list[Any] = [getattr(member, "dataset_path", None) for member in members]
    if not all(isinstance(path, DataPath) for path in paths):
        return
    snapshots = {path.checksum: path.snapshot for path in paths}
    split = members[0].index_split
    cache = _cache_of(dataset)
    if cache is None:
        if split.name == "train":
            logger.info("Without --data-cache-path, 'megatok trace' cannot follow this job.")
        return
    start, batch_size = 0, None
    if split.name == "train":
        phases = getattr(args, "phase_transition_iterations", None) or ()
        start = max([0, *(each for each in phases if each <= iteration)]) * args.global_batch_size
        if not any(getattr(args, option, None) for option in _VARYING_BATCH):
            batch_size = args.global_batch_size
    wanted = sizes[split.value]
    run = Run(
        split=split.name,
        index=CachedIndex.described(cache, _identifiers(dataset)).stem.name,
        loader=getattr(args, "dataloader_type", None) or "single",
        index_start=start,
        first_sample=start + consumed,
        stop_sample=start + min(len(dataset), len(dataset) if wanted is None else wanted),
        first_iteration=iteration + 1,
        global_batch_size=batch_size,
    )
    try:
        write_run(cache, run, snapshots)
    except FileError as error:  # a prepared cache may be read-only
        logger.warning("'megatok trace' cannot follow this job: %s", error)


def _cache_of(dataset: Any) -> Path | None:
    """Without a cache path, Megatron saves only the index of a lone dataset, beside its data."""
    if dataset.config.path_to_cache:
        return Path(dataset.config.path_to_cache)
    home = getattr(getattr(dataset, "dataset", None), "path_prefix", None)
    return home and Path(home, DEFAULT_CACHE.format(type(dataset).__name__))


def _identifiers(dataset: Any) -> dict[str, Any]:
    """A blend keeps only the text of them."""
    text = getattr(dataset, "unique_description", None)
    return dict(json.loads(text) if text else dataset.unique_identifiers)
