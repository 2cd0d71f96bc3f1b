"""Finding finished datasets by prefix, folder or glob, whole and with their masks."""

import fnmatch
import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from megatok.data.store import names
from megatok.data.store.folder import DatasetFolder, folder_holding, is_dataset_folder
from megatok.data.store.manifest import Manifest, join_manifests, read_manifest
from megatok.data.store.pairs import Pair
from megatok.errors import ConfigError, FileError, MismatchError
from megatok.io import storage
from megatok.io.trees import Tree, has_wildcard
from megatok.io.urls import without_secrets

_SEARCHED_DEPTH = 3


class NoDatasetError(FileError):
    """As against one that is there, but unfinished or damaged."""


@dataclass(frozen=True)
class Dataset:
    """The pairs that one job wrote, in order: a single one, its shards, or a folder's parts."""

    name: str
    pairs: list[Pair]
    masks: list[Pair] | None = None
    """The loss mask of each pair."""

    @property
    def documents(self) -> int:
        return sum(pair.documents for pair in self.pairs)

    @property
    def sequences(self) -> int:
        return sum(pair.sequences for pair in self.pairs)

    @cached_property
    def tokens(self) -> int:
        return sum(pair.tokens for pair in self.pairs)

    @property
    def manifest(self) -> Manifest | None:
        """The first pair's. Its tokenizer, content and policy are those of all."""
        return self.pairs[0].manifest

    @property
    def holds_pairs(self) -> bool:
        """Whether each document is a chosen and a rejected answer."""
        policy = self.manifest.policy if self.manifest else None
        if policy:
            return (policy.samples or {}).get("format") == names.PREFERENCES
        return names.sample_names(names.PREFERENCES)[0] in storage.split(self.pairs[0].prefix)[1]

    def check_not_pairs(self) -> None:
        if self.holds_pairs:
            raise ConfigError(
                f"{self.name} holds preference pairs, and this would train on the rejected answers "
                "too. Preprocess without --preferences to train on the chosen ones."
            )

    def check_not_half(self) -> None:
        if self.content != "text" and not self.masks:
            raise FileError(
                f"{without_secrets(self.name)} is one half of data with a loss mask. Name its ids, "
                "and keep the files whose name has _mask for _ids beside them."
            )

    @property
    def content(self) -> str:
        """As in a manifest. For files that were copied without one, their names tell."""
        if self.manifest:
            return self.manifest.content
        if self.masks:
            return "ids"
        return "mask" if self.has_ids_beside else "text"

    @property
    def has_ids_beside(self) -> bool:
        """Whether it is named as the mask of a pair that is there."""
        ids = names.ids_prefix(self.pairs[0].prefix)
        return ids is not None and _is_pair(ids)


def open_dataset(name: storage.PathOrUrl) -> Dataset:
    """The one dataset that a name stands for."""
    dataset, *others = find_datasets([name], lone_shards=True)
    if others:
        raise FileError(
            f"{name} names several datasets. Give one, such as {dataset.name} or {others[0].name}."
        )
    return dataset


def find_datasets(
    given: Sequence[storage.PathOrUrl], *, lone_shards: bool = False, unlike: bool = False
) -> list[Dataset]:
    """The datasets in the order named, and those of each plain folder or glob sorted.

    A set of shards must be complete, but with `lone_shards` one may be named outright. A run's
    output prefix or folder may stand for the datasets of several keys only if `unlike` is set.
    """
    found: list[Dataset] = []
    shards: list[Pair] = []
    for name in _without_siblings(map(storage.as_location, given)):
        prefix = _as_prefix(name)
        datasets = [Dataset(prefix, [Pair(prefix)])] if prefix else _search(name, unlike=unlike)
        if not (prefix and lone_shards):
            shards += [pair for dataset in datasets for pair in dataset.pairs]
        found += datasets
    _check_shards(shards)
    _check_none_withdrawn(pair for dataset in found for pair in dataset.pairs if not pair.listing)
    return _with_masks(found)


def pairs_before(pair: Pair) -> list[Pair]:
    """The earlier parts or shards of the same job, as far as they lie beside this one."""
    if folder := folder_holding(pair.prefix):
        return folder.pairs_before(storage.split(pair.prefix)[1])
    if (shard := names.shard_name(pair.prefix)) and _job_of(pair):
        earlier = [
            each
            for each in map(Pair, _prefixes(_beside(shard.stem, names.SHARD_PATTERN)))
            if each.prefix < pair.prefix
        ]
        return [each for each in earlier if _job_of(each) == _job_of(pair)]
    return []


def manifest_of_all_shards(shard: str) -> Manifest | None:
    """None unless all shards of this one's job are finished, and lie beside it."""
    name = names.shard_name(shard)
    if name is None:
        return None
    present = _beside(name.stem, f"{names.SHARD_PATTERN}.idx")
    prefixes = [name.stem + names.shard_suffix((n, name.total)) for n in range(name.total)]
    if not all(f"{prefix}.idx" in present for prefix in prefixes):
        return None
    found = storage.overlapped(read_manifest, prefixes, at=shard)
    jobs = {manifest and manifest.shard and manifest.shard.job for manifest in found}
    return join_manifests(found) if len(jobs) == 1 else None


def _is_pair(prefix: str) -> bool:
    return storage.exists(f"{prefix}.idx")


def _as_prefix(name: str) -> str | None:
    """The pair that is named outright, by its prefix or by one of its files."""
    candidates = filter(None, (name, names.without_suffix(name)))
    return next(filter(_is_pair, candidates), None)


def _without_siblings(given: Iterable[str]) -> Iterator[str]:
    """A shell expands `parts/*` to several files of each pair, which stand for it once."""
    first_names: dict[str, str] = {}
    for name in given:
        if first_names.setdefault(names.without_suffix(name) or name, name) == name:
            yield name


def _search(name: str, *, unlike: bool) -> list[Dataset]:
    if is_dataset_folder(name):
        return _in_dataset_folder(name, unlike=unlike)
    parent, last = storage.split(name)
    if not has_wildcard(last) and is_dataset_folder(parent):
        if last == names.PARTS_FOLDER:  # which may hold parts that the index does not list
            return _in_dataset_folder(parent, unlike=unlike)
        datasets = DatasetFolder(parent).open()
        if last in datasets:
            return [Dataset(name, datasets[last], datasets.get(names.mask_prefix(last) or ""))]
    inside = {storage.join(name, entry): kind for entry, kind in storage.entries(name).items()}
    found = _among(inside) or _among(_beside(name, names.SHARD_PATTERN))
    if not found and not inside and has_wildcard(name):
        found = _among(Tree().matches(name), with_dataset_folders=True)
    if not found and not inside:
        beside = _beside(name, "_*")  # folders among these are other outputs
        found = _among({entry: False for entry, is_folder in beside.items() if not is_folder})
        _check_alike(name, found, unlike=unlike)
    if not found and names.is_part(name):
        raise NoDatasetError(
            f"The part {name} is missing: it has been withdrawn, or its folder has moved. Name the "
            "folder, or run 'megatok blend' again."
        )
    if not found:
        raise NoDatasetError(f"There is no dataset at {name}. Give a prefix, a folder or a glob.")
    return found


def _in_dataset_folder(location: str, *, unlike: bool) -> list[Dataset]:
    folder = DatasetFolder(location)
    found = [Dataset(folder.dataset(name), pairs) for name, pairs in folder.open().items()]
    _check_alike(location, found, unlike=unlike)
    return found


def _check_alike(name: str, found: Sequence[Dataset], *, unlike: bool) -> None:
    """Another key, or another run whose name begins alike, must not be taken in by chance."""
    kinds = sorted({names.ids_prefix(each.name) or each.name for each in found})
    if len(kinds) > 1 and not unlike:
        raise FileError(f"{name} could mean {kinds[0]} or {kinds[1]}. Name one, or give each.")


def _beside(stem: str, ending: str) -> dict[str, bool]:
    """As `Tree.matches`, where only `ending` is a pattern."""
    folder, name = storage.split(stem)
    return {
        storage.join(folder, entry): is_folder
        for entry, is_folder in storage.entries(folder).items()
        if fnmatch.fnmatchcase(entry, glob.escape(name) + ending)
    }


def _prefixes(entries: dict[str, bool]) -> list[str]:
    """A .bin without its .idx counts too, so that it is reported and not passed over."""
    files = [entry for entry, is_folder in entries.items() if not is_folder]
    return sorted({file.rpartition(".")[0] for file in files if file.endswith((".bin", ".idx"))})


def _among(entries: dict[str, bool], *, with_dataset_folders: bool = False) -> list[Dataset]:
    """The datasets that these files make up. A folder among them that holds more is refused."""
    entries = {at: kind for at, kind in entries.items() if not storage.split(at)[1].startswith(".")}
    families: dict[str, list[Pair]] = defaultdict(list)
    for prefix in _prefixes(entries):
        families[names.without_shard(prefix)].append(Pair(prefix))
    found = [Dataset(stem, pairs) for stem, pairs in families.items()]
    for folder in (entry for entry, is_folder in entries.items() if is_folder):
        if folder.endswith(names.WORK_SUFFIX):
            raise FileError(
                f"{folder!a} is the work of a run that has not finished. Run it again, or delete "
                "it with 'megatok clean', or name the other datasets one by one."
            )
        if with_dataset_folders and is_dataset_folder(folder):
            found += _in_dataset_folder(folder, unlike=False)
        elif _holds_datasets(folder, _SEARCHED_DEPTH):
            raise FileError(
                f"The datasets in the subfolder {folder!a} would be left out. Name each dataset "
                "that you want; a glob that ends in *.idx takes a folder's own pairs."
            )
    return sorted(found, key=lambda dataset: dataset.pairs[0].prefix)


def _holds_datasets(folder: str, depth: int) -> bool:
    try:
        entries = storage.entries(folder)
    except FileError:  # it may well hold some
        return True
    if names.PLAN_FILE in entries or any(entry.endswith(".idx") for entry in entries):
        return True
    subfolders = (storage.join(folder, entry) for entry, is_folder in entries.items() if is_folder)
    return depth > 1 and any(_holds_datasets(each, depth - 1) for each in subfolders)


def _with_masks(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Each dataset of ids gets its masks, which then are no dataset of their own."""
    named = {pair.prefix: pair for dataset in datasets for pair in dataset.pairs}
    paired = [_with_mask(dataset, named) for dataset in datasets]
    taken = {mask.prefix for dataset in paired for mask in dataset.masks or ()}
    return [each for each in paired if not taken.issuperset(pair.prefix for pair in each.pairs)]


def _with_mask(dataset: Dataset, named: dict[str, Pair]) -> Dataset:
    wanted = [mask for pair in dataset.pairs if (mask := names.mask_prefix(pair.prefix))]
    if not wanted:
        return dataset
    if all(prefix in named for prefix in wanted):
        return replace(dataset, masks=[named[prefix] for prefix in wanted])
    if dataset.masks:  # a folder's index lists them
        return dataset
    present = storage.overlapped(_is_pair, wanted, at=dataset.name)
    if not any(present):
        return dataset
    if not all(present):
        raise FileError(
            f"{dataset.name} has loss masks, but {wanted[present.index(False)]} is missing. "
            "Copy it again, or run that shard again."
        )
    return replace(dataset, masks=list(map(Pair, wanted)))


def _check_none_withdrawn(pairs: Iterable[Pair]) -> None:
    """A part's files stay when it leaves its folder's index, where a path or glob can find them."""
    current: dict[str, set[str] | None] = {}
    for pair in pairs:
        file = f"{pair.prefix}.idx"
        for spelling in (storage.absolute(file), storage.identity(file)):  # either may be a link
            parent, name = storage.split(spelling)
            if parent not in current:
                folder = folder_holding(spelling)
                current[parent] = folder.current_pairs() if folder else None
            kept = current[parent]
            if kept is not None and name.removesuffix(".idx") not in kept:
                raise FileError(
                    f"{without_secrets(pair.prefix)} has been withdrawn from its dataset folder, "
                    "whose index no longer lists it. Name the folder, or run 'megatok blend' "
                    "again. 'megatok clean' deletes such parts."
                )


def _job_of(pair: Pair) -> str | None:
    return pair.manifest.shard.job if pair.manifest and pair.manifest.shard else None


def _check_shards(pairs: Sequence[Pair]) -> None:
    families: dict[str, dict[names.ShardName, Pair]] = defaultdict(dict)
    for pair in pairs:
        if shard := names.shard_name(pair.prefix):
            families[shard.stem][shard] = pair
    prefixes = {pair.prefix for pair in pairs}
    for stem, family in families.items():
        if stem in prefixes:
            raise MismatchError(
                f"Both {stem} and its shards are here, which would count twice. Move one."
            )
        jobs = storage.overlapped(_job_of, list(family.values()), at=stem)
        if len(set(jobs)) > 1 or len({shard.total for shard in family}) > 1:
            raise MismatchError(
                f"The shards of {stem} come from runs with different inputs, options or numbers "
                "of shards. Remove the stale ones, and run those shards again."
            )
        _check_cut_files(stem, family)
        _check_engine(stem, family)
        _check_complete(stem, list(family))


def _check_cut_files(stem: str, family: dict[names.ShardName, Pair]) -> None:
    """Shards that share an input must have seen the same one, and be the shards they are named."""
    seen: dict[str, tuple[str, int]] = {}
    for name, pair in family.items():
        shard = pair.manifest.shard if pair.manifest else None
        if shard is None:
            continue
        if (shard.index, shard.count) != (name.number, name.total):
            raise MismatchError(
                f"{pair.prefix} holds shard {shard.index}/{shard.count}, under another's name. "
                f"Run preprocess with --shard {name.number}/{name.total}."
            )
        for file, checksum in shard.cut_files.items():
            first_checksum, first_shard = seen.setdefault(file, (checksum, shard.index))
            if checksum != first_checksum:
                raise MismatchError(
                    f"Shards {first_shard} and {shard.index} of {stem} share an input that changed "
                    "in between, so documents may be lost or doubled. Run both again."
                )


def _check_engine(stem: str, family: dict[names.ShardName, Pair]) -> None:
    known = {name: pair.manifest for name, pair in family.items() if pair.manifest}
    caught = [name for name, each in known.items() if each.shard and each.shard.distrusts_engine]
    if caught and (suspect := [name for name, each in known.items() if each.engine != "reference"]):
        raise MismatchError(
            f"Shard {caught[0].number} of {stem} caught the engine giving wrong ids, and "
            f"{len(suspect)} other(s) were made with it, such as shard {suspect[0].number}. Run "
            "those again with --engine reference."
        )


def _check_complete(stem: str, shards: Sequence[names.ShardName]) -> None:
    total, present = shards[0].total, {shard.number for shard in shards}
    missing = list(islice((number for number in range(total) if number not in present), 10))
    if not missing:
        return
    absent = [n for n in missing if not _is_pair(stem + names.shard_suffix((n, total)))]
    if not absent:
        raise FileError(
            f"Only {len(present)} of the {total} shards of {stem} are named, though more are "
            f"there. Give {stem} for all of them."
        )
    raise FileError(
        f"{stem} lacks {total - len(present)} of its {total} parts: "
        f"{', '.join(map(str, absent))}. Run preprocess with --shard {absent[0]}/{total}."
    )
