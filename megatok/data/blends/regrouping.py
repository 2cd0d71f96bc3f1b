"""Opening the paths of a blend, with the listed parts of each dataset taken together again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from megatok.data.store import names
from megatok.data.store.datasets import Dataset, find_datasets
from megatok.data.store.folder import is_dataset_folder
from megatok.errors import FileError, MismatchError
from megatok.io import storage


class Member(NamedTuple):
    """One dataset of a blend."""

    paths: list[str]
    """Those of the blend that it stands for."""
    weight: float | None
    dataset: Dataset | None
    """None for what is not tokenized."""


@dataclass
class _Group:
    """Parts of one dataset that are weighted by their tokens, each listed once."""

    whole: Dataset
    positions: dict[int, int] = field(default_factory=dict)
    """For each part's number in `whole`, its position in the blend."""
    weight: float = 0
    tokens: int = 0

    def takes(self, part: int, weight: float | None) -> bool:
        if part in self.positions:
            return False
        if weight is None or not self.tokens:
            return True
        due = self.weight * self.whole.pairs[part].tokens / self.tokens
        # A tiny part's weight has few digits, and may be all that the group has so far.
        slack = 1e-10 * max(weight, self.weight) * max(1, due / (self.weight or 1))
        return math.isclose(weight, due, rel_tol=1e-6, abs_tol=slack)

    def add(self, part: int, position: int, weight: float | None) -> None:
        self.positions[part] = position
        self.weight += weight or 0
        self.tokens += self.whole.pairs[part].tokens

    def dataset(self) -> Dataset:
        whole, parts = self.whole, sorted(self.positions)
        if self.tokens == whole.tokens:  # with the parts that hold only empty documents
            return whole
        masks = whole.masks and [whole.masks[part] for part in parts]
        return replace(whole, pairs=[whole.pairs[part] for part in parts], masks=masks)


def open_blend(
    paths: Sequence[str],
    weights: Sequence[float] | None,
    open_one: Callable[[str], Dataset | None],
) -> list[Member]:
    """Parts that were given other weights than their tokens' are meant to be apart, and stay so."""
    wholes = list(dict.fromkeys(filter(None, map(_whole_of, paths))))
    parts_of = dict(zip(wholes, storage.overlapped(_parts, wholes, at=paths[0]), strict=True))
    groups: dict[int, _Group] = {}  # by the position of its first path
    latest: dict[str, _Group] = {}
    alone = []
    for position, path in enumerate(paths):
        found = parts_of.get(_whole_of(path), {}).get(storage.split(path)[1])
        if found is None:
            alone.append(position)
            continue
        (whole, part), weight = found, weights[position] if weights else None
        group = latest.get(whole.name)
        if group is None or not group.takes(part, weight):
            group = latest[whole.name] = groups[position] = _Group(whole)
        group.add(part, position, weight)

    def member(position: int) -> Member:
        if position in groups:
            positions, dataset = groups[position].positions.values(), groups[position].dataset()
            weight = math.fsum(weights[each] for each in positions) if weights else None
            return Member([paths[each] for each in positions], weight, dataset)
        path = paths[position]
        return Member([path], weights[position] if weights else None, open_one(path))

    return storage.overlapped(member, sorted([*alone, *groups]), at=paths[0])


def _whole_of(path: str) -> str:
    """By its name alone, the folder or set of shards that a path may be a part of; or ""."""
    parent = storage.split(path)[0]
    if storage.split(parent)[1] == names.PARTS_FOLDER:
        return parent
    return names.without_shard(path) if names.shard_name(path) else ""


def _parts(location: str) -> dict[str, tuple[Dataset, int]]:
    """For the name of each part, its dataset and its number in that."""
    parent, name = storage.split(location)
    if name == names.PARTS_FOLDER:
        datasets = find_datasets([location], unlike=True) if is_dataset_folder(parent) else []
    else:
        datasets = _shards_of_one_job(location)
    return {
        storage.split(pair.prefix)[1]: (dataset, number)
        for dataset in datasets
        for number, pair in enumerate(dataset.pairs)
    }


def _shards_of_one_job(stem: str) -> list[Dataset]:
    """Other tools name files like shards too. Those are left as Megatron would read them."""
    try:
        return [each for each in find_datasets([stem]) if each.manifest and each.manifest.shard]
    except (FileError, MismatchError):  # a shard may be named while the set is incomplete
        return []
