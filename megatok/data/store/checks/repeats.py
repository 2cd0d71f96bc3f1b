"""Telling from their names and manifests whether datasets have documents in common."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from megatok.data.store import names
from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import Manifest
from megatok.errors import MismatchError
from megatok.io import storage

logger = logging.getLogger("megatok")


class _Taking(NamedTuple):
    """How a dataset takes from a source. Those of one `taker` have no document in common."""

    taker: Hashable
    conditions: str | None = None
    hashes: tuple[float, float] = (0, 1)
    """The range of content hashes, as fractions, that a holdout leaves to it."""

    def avoids(self, other: "_Taking") -> bool:
        starts, stops = zip(self.hashes, other.hashes, strict=True)
        return self.taker == other.taker or max(starts) >= min(stops)

    def may_avoid(self, other: "_Taking") -> bool:
        return bool(self.conditions and other.conditions and self.conditions != other.conditions)


def check_no_repeats(datasets: Sequence[Dataset]) -> None:
    """Different conditions on one input are probably apart, and get a warning."""
    takings: dict[Hashable, dict[_Taking, Dataset]] = defaultdict(dict)
    doubt = None
    for number, dataset in enumerate(datasets):
        for source, taking, what in _sources(dataset, number):
            for earlier, first in takings[source].items():
                if earlier.avoids(taking):
                    continue
                if not earlier.may_avoid(taking):
                    raise MismatchError(
                        f"{first.name} and {dataset.name} {what}, so documents would count twice. "
                        "Leave one out, or add --allow-repeats if that is meant."
                    )
                doubt = doubt or (first.name, dataset.name)
            takings[source].setdefault(taking, dataset)
    if doubt:
        logger.warning(
            "%a and %a choose from the same input. What both chose counts twice.", *doubt
        )


def _sources(dataset: Dataset, number: int) -> Iterator[tuple[Hashable, _Taking, str]]:
    """What its documents come from, and what it means if another dataset has that too."""
    found = storage.overlapped(lambda pair: pair.manifest, dataset.pairs, at=dataset.name)
    holds_out = any(manifest and manifest.counts.held_out for manifest in found)
    whole, run = _Taking(number), _run_of(dataset)
    for pair, manifest in zip(dataset.pairs, found, strict=True):
        yield storage.identity(f"{pair.prefix}.bin"), whole, "draw on the same files"
        if manifest is None or not pair.tokens:
            continue
        taking, way = _use_of_inputs(manifest, run, holds_out=holds_out)
        for each in manifest.inputs:
            if each.location.endswith(".bin"):
                yield storage.identity(each.location), taking, "draw on the same files"
            elif each.bytes:
                yield (each, way), taking, "were made from the same input"
        if manifest.content != "mask":
            yield manifest.xxh3_128.get("bin", pair.prefix), whole, "hold the same tokens"


def _use_of_inputs(manifest: Manifest, run: str, *, holds_out: bool) -> tuple[_Taking, str]:
    """Which records it took, and how: another field of a record is another document."""
    policy = manifest.policy
    selection = (policy and policy.selection) or {}
    conditions = selection.get("where") and repr((selection["where"], selection.get("where_lists")))
    hashes = (0.0, 1.0)
    if fraction := selection.get("holdout"):
        hashes = (fraction, 1.0) if holds_out else (0.0, fraction)
    way = policy and (policy.key, policy.samples, selection.get("rename"))
    return _Taking(run, conditions, hashes), repr(way)


def _run_of(dataset: Dataset) -> str:
    """Equal among the shards or parts of one run, which share inputs but no documents."""
    prefix = dataset.pairs[0].prefix
    folder, _ = storage.split(prefix)
    return folder if storage.split(folder)[1] == names.PARTS_FOLDER else names.without_shard(prefix)
