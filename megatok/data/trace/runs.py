"""What `launch` adds to the index cache: which samples each start of a job set out to take.

An index alone does not tell that. The loader may shuffle it again, a phase may start it at a later
sample, and the data at its path may be other than it was.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from megatok.data.blends.snapshot import Snapshot
from megatok.data.trace.index_cache import DEFAULT_CACHE, DESCRIPTION_FILE, CachedIndex
from megatok.errors import ConfigError, FileError, library_failure
from megatok.io.files import read_json, write_atomically

FORMAT = 1


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One data loader of one start. Samples and iterations count through the whole job."""

    format: int = FORMAT
    split: str
    index: str
    """How the names of the index's files begin."""
    loader: str = "single"
    index_start: int = 0
    """The sample that the index starts at."""
    first_sample: int = 0
    stop_sample: int | None = None
    first_iteration: int = 1
    global_batch_size: int | None = None
    """None if it is unknown, or varies."""
    data: dict[str, str] | None = None
    """By each dataset's checksum, the file that lists its parts. None for stock Megatron's."""

    def takes(self, sample: int) -> bool:
        return self.first_sample <= sample and (not self.stop_sample or sample < self.stop_sample)


class Found(NamedTuple):
    file: Path
    run: Run

    def open_index(self) -> CachedIndex:
        return CachedIndex.at(self.file.with_name(self.run.index))

    def snapshot(self, checksum: str) -> Snapshot:
        file = self.file.with_name((self.run.data or {})[checksum])
        return read_json(file, Snapshot)

    def __str__(self) -> str:
        made = datetime.fromtimestamp(self.file.stat().st_mtime)
        index = self.open_index()
        first, *others = (member.description for member in index.members())
        name = self.snapshot(first["dataset_path"]).name if self.run.data else first["dataset_path"]
        weights = ", ".join(f"{each:.4g}" for each in index.description.get("weights", ())[:8])
        more = f" and {len(others)} more, weights {weights}" if others else ""
        return (
            f"{self.file} (made {made:%Y-%m-%d %H:%M}; from iteration {self.run.first_iteration}; "
            f"{name}{more}; seed {first['random_seed']}, "
            f"sequence length {first['sequence_length']}, "
            f"{index.description.get('size') or first['num_samples']} samples)"
        )


def write_run(cache: Path, run: Run, snapshots: Mapping[str, Snapshot]) -> None:
    data = {
        checksum: _write(cache, "data", snapshot.for_storing())
        for checksum, snapshot in snapshots.items()
    }
    _write(cache, f"{run.split}-run", msgspec.structs.replace(run, data=data))


def _write(cache: Path, kind: str, content: msgspec.Struct) -> str:
    """Named after its content, so the many starts of a job share a long list of parts."""
    encoded = msgspec.json.encode(content)
    path = cache / f"{xxhash.xxh3_128_hexdigest(encoded)}-megatok-{kind}.json"
    with write_atomically(path) as file:
        file.write(encoded)
    return path.name


def find_runs(cache: Path, split: str, *, unrecorded: bool) -> list[Found]:
    """Oldest first. With `unrecorded`, an index stands for a run with Megatron's defaults."""
    with library_failure(FileError, f"Cannot read the cache {cache}", "Check the path."):
        files = [cache]
        if not cache.is_file():
            files = [*cache.iterdir(), *cache.glob(f"{DEFAULT_CACHE.format('*')}/*")]
        files.sort(key=lambda file: file.stat().st_mtime_ns)
        if unrecorded:
            found = _runs_of_indexes(files, split)
        else:
            recorded = (file for file in files if file.name.endswith(f"-megatok-{split}-run.json"))
            found = list(map(_read, recorded))
    if found:
        return found
    if any(DESCRIPTION_FILE.fullmatch(file.name) for file in files) and not unrecorded:
        raise FileError(
            f"{cache} holds indexes, but no record that a job under 'megatok launch' read a "
            f"{split} split from them. If the job had the default data loader, one phase and no "
            "other dataset, and its data has not changed since, add --unrecorded."
        )
    raise FileError(f"{cache} holds no index of a {split} split. Give the job's --data-cache-path.")


def run_of_sample(runs: Sequence[Found], sample: int) -> Found:
    """The latest of the runs that took it, which must all have taken it from the same place."""
    taking = [each for each in runs if each.run.takes(sample)]
    if not taking:
        first = min(each.run.first_sample for each in runs)
        stop = max(each.run.stop_sample or 0 for each in runs)
        raise ConfigError(
            f"No recorded run took sample {sample:,}: the job had {stop:,}, and the record begins "
            f"at {first:,}. Check the iteration; samples count from 0."
        )
    orders = {(each.run.index, each.run.index_start, each.run.loader): each for each in taking}
    if len(orders) > 1:
        raise _several(list(orders.values()))
    if (loader := taking[-1].run.loader) != "single":
        raise ConfigError(
            f"This job had --dataloader-type {loader}, which takes the samples in an order of its "
            "own. Only the default loader can be traced."
        )
    # A later start on the same index knows where the data lies now.
    latest = [each.run for each in runs if each.run.index == taking[-1].run.index][-1]
    return taking[-1]._replace(run=msgspec.structs.replace(taking[-1].run, data=latest.data))


def samples_of_iteration(runs: Sequence[Found], iteration: int, batch_size: int | None) -> range:
    """`batch_size` is the user's word. It must be given where none is recorded, and else agree."""
    answers: dict[range, Found] = {}
    for found in (each for each in runs if each.run.first_iteration <= iteration):
        run, size = found.run, found.run.global_batch_size
        if run.data is None and batch_size:
            size = batch_size
        if size is None:
            raise ConfigError(
                "The batch size of these samples is not recorded, or it varied. Give --samples "
                'A:B, where B is the "consumed samples" in that step\'s log line.'
                if run.data
                else "With --unrecorded, --iteration and --global-batch-size go together."
            )
        first = run.first_sample + (iteration - run.first_iteration) * size
        if run.takes(first):
            answers[range(first, first + size)] = found
    if not answers:
        raise ConfigError(
            f"No recorded run had an iteration {iteration:,}. They count from 1. For one that ran "
            "without 'megatok launch', or under megatok 0.1, add --unrecorded."
        )
    if len(answers) > 1:
        raise _several(list(answers.values()))
    [samples] = answers
    if batch_size not in (None, len(samples)):
        raise ConfigError(
            f"--global-batch-size is {batch_size}, but the job's was {len(samples)}. Leave it out."
        )
    return samples


def _read(file: Path) -> Found:
    return Found(file, read_json(file, Run, newest=FORMAT))


def _runs_of_indexes(files: list[Path], split: str) -> list[Found]:
    """One for each dataset or blend of this split that is not itself in a blend."""
    indexes = [
        CachedIndex.at(file.with_name(name["stem"]))
        for file in files
        if (name := DESCRIPTION_FILE.fullmatch(file.name)) and name["split"] == split
    ]
    blended = {member.stem for index in indexes if index.is_blend for member in index.members()}
    return [
        Found(index.description_file, Run(split=split, index=index.stem.name))
        for index in indexes
        if index.stem not in blended and not _is_launchs(index)
    ]


def _is_launchs(index: CachedIndex) -> bool:
    """It has a checksum in place of a path, so only a run's record can lead to its data."""
    return bool(re.fullmatch("[0-9a-f]{32}", index.members()[0].description["dataset_path"] or ""))


def _several(runs: list[Found]) -> ConfigError:
    listed = "".join(f"\n  {each}" for each in runs)
    return ConfigError(
        f"{len(runs)} jobs or starts of a job have left this cache, and they took other samples "
        f"there. Give the file of yours in place of the cache:{listed}"
    )
