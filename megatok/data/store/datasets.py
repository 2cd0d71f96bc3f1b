"""Finding finished datasets by folder, glob or prefix, and checking that they belong together."""

import glob
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from megatok.data.reading.sources import WORK_SUFFIX
from megatok.data.store.indexed import Sections, as_prefix, file_of
from megatok.data.store.manifest import Manifest, differences, read_manifest
from megatok.errors import FileError, MismatchError

logger = logging.getLogger("megatok")

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d{5,})-of-(?P<count>\d{5,})")
_PART_SUFFIX = re.compile(r"(_ids|_mask)?(-\d{5,}-of-\d{5,})?$")


class Dataset(NamedTuple):
    prefix: str
    sections: Sections
    manifest: Manifest | None

    @classmethod
    def at(cls, prefix: str) -> "Dataset":
        dataset = cls(prefix, Sections.of(prefix), read_manifest(prefix))
        if dataset.manifest and dataset.manifest.counts.tokens != dataset.sections.tokens.size:
            raise MismatchError(
                f"{prefix}.json counts {dataset.manifest.counts.tokens:,} tokens, but the .bin "
                f"holds {dataset.sections.tokens.size:,}. If stale, delete the .json."
            )
        return dataset


def find_datasets(names: Sequence[str], *, apart: bool = False) -> list[Dataset]:
    """The datasets in the order named, and those of each folder, glob or set of shards sorted.

    A set of shards must be complete. If the datasets are looked at `apart`, a shard may be named
    on its own, and a run's prefix may stand for unlike datasets.
    """
    prefixes = [prefix for name in names for prefix in _prefixes(name, apart=apart)]
    datasets = list(map(Dataset.at, prefixes))
    if not (apart and prefixes == list(map(as_prefix, names))):
        _check_shards(datasets)
    return datasets


def _prefixes(name: str, *, apart: bool) -> list[str]:
    if file_of(as_prefix(name), ".idx").exists():
        return [as_prefix(name)]
    escaped = glob.escape(name)
    of_run = f"{escaped}_*"
    patterns = [name, f"{escaped}-[0-9]*-of-[0-9]*", of_run]
    for pattern in [f"{escaped}/*"] if Path(name).is_dir() else patterns:
        files = glob.glob(pattern)  # noqa: PTH207 - the pattern may be absolute
        for folder in files:
            if folder.endswith(WORK_SUFFIX) and Path(folder).is_dir():
                logger.warning("%a is the work of a run that has not finished.", folder)
        # A .bin without its .idx counts too, so that it is reported and not passed over.
        if prefixes := {file[:-4] for file in files if file.endswith((".bin", ".idx"))}:
            kinds = sorted({_PART_SUFFIX.sub("", prefix) for prefix in prefixes})
            if pattern == of_run and len(kinds) > 1 and not apart:  # another key, or another run
                raise FileError(
                    f"{name} could mean {kinds[0]} or {kinds[1]}. Name one, or give a glob."
                )
            return sorted(prefixes)
    raise FileError(f"There is no dataset at {name}. Give a prefix, a folder or a glob.")


def _check_shards(datasets: Sequence[Dataset]) -> None:
    families: dict[str, list[tuple[int, int, str | None]]] = defaultdict(list)
    for dataset in datasets:
        if named := _SHARD_NAME.fullmatch(dataset.prefix):
            shard = dataset.manifest.shard if dataset.manifest else None
            part = (int(named["index"]), int(named["count"]), shard.job if shard else None)
            families[named["stem"]].append(part)
    prefixes = {dataset.prefix for dataset in datasets}
    for stem, parts in families.items():
        if stem in prefixes:
            raise MismatchError(
                f"Both {stem} and its parts are here, which would count twice. Move one."
            )
        if len({(count, job) for _, count, job in parts}) > 1:
            raise MismatchError(
                f"The parts of {stem} come from runs with different inputs, options or numbers of "
                "shards. Remove the stale ones, and run those shards again."
            )
        count, present = parts[0][1], {index for index, _, _ in parts}
        if missing := list(islice((index for index in range(count) if index not in present), 10)):
            raise FileError(
                f"{stem} lacks {count - len(present)} of its {count} parts: "
                f"{', '.join(map(str, missing))}. Run preprocess with --shard {missing[0]}/{count}."
            )


def check_one_tokenizer(datasets: Sequence[Dataset]) -> None:
    known = [(each.prefix, each.manifest.tokenizer) for each in datasets if each.manifest]
    for prefix, tokenizer in known[1:]:
        if found := differences(known[0][1], tokenizer):
            raise MismatchError(
                f"{known[0][0]} and {prefix} were made by different tokenizers: {found}. "
                "Preprocess one again; --allow-tokenizer-mismatch overrides this check."
            )
    if 0 < len(known) < len(datasets):
        unknown = next(each.prefix for each in datasets if not each.manifest)
        logger.warning("%a has no manifest, so its tokenizer cannot be checked.", unknown)
