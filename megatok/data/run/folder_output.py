"""Writing a dataset folder: workers write the parts, and the run that finds all done the index."""

import json
import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.growth import Earlier, part_input, plan_parts
from megatok.data.run.job import DISTRUSTED, Job, announce_redo, digest
from megatok.data.run.plan import Assignment, bytes_in, default_part_bytes
from megatok.data.run.request import Request, Summary
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.worker import Worker, check_unchanged
from megatok.data.store.blend import MAX_DATASETS
from megatok.data.store.folder import DatasetFolder, Part, Plan, is_dataset_folder
from megatok.data.store.manifest import Manifest, join_manifests
from megatok.data.store.storage import absolute
from megatok.errors import ConfigError, FileError, MismatchError, RunError
from megatok.tokenizer.engines.encoder import EngineMismatchError

logger = logging.getLogger("megatok")

_SIZE_LIMIT = "max_document_bytes"


def write_folder(request: Request, files: Sequence[InputFile]) -> Summary:
    for file in files:
        if file.size is None:
            raise ConfigError(
                f"A dataset folder records the files that it holds, and {file} can be read only "
                "once. Save it to a file, or use --output-prefix."
            )
    if unstamped := [file for file in files if not file.stamp]:
        logger.warning("Only its size will show if a file such as %a changes.", str(unstamped[0]))
    run = _FolderRun(request, files)
    try:
        return run.finish()
    except EngineMismatchError as error:
        announce_redo(error, files)
        run.distrust_engine()
        return run.finish()


class _FolderRun:
    def __init__(self, request: Request, files: Sequence[InputFile]) -> None:
        self._request, self._files, self._job = request, files, request.job
        self._folders = [DatasetFolder(location) for location in request.locations]
        self._folder, self._datasets = self._folders[0], request.job.output_names
        self._indexed = set(self._folder.read_index() or ())
        stored = self._folder.read_plan()
        self._parts = self._plan_parts(self._earlier(self._folder, stored))
        self._plan = Plan(
            job=digest(self._job.options),
            options=self._options(self._folder),
            datasets=self._datasets,
            parts=[Part(each.name, list(map(part_input, each.shares))) for each in self._parts],
        )
        for folder in self._folders[1:]:
            self._check_holdout(folder, stored)
        if stored and stored.distrusts_engine:
            self.distrust_engine()
        else:
            self._write_plan(self._plan)

    def distrust_engine(self) -> None:
        """From now until the next index, in this run and any other, only the reference counts."""
        self._job = replace(self._job, engine_refusal=DISTRUSTED)
        self._write_plan(msgspec.structs.replace(self._plan, distrusts_engine=True))
        if self._indexed:
            logger.warning(
                "The %d part(s) in the index of %a are not made again. To rule out the engine "
                "there too, write a new folder with --engine reference.",
                len(self._indexed),
                self._folder.location,
            )

    def finish(self) -> Summary:
        index, count = self._request.shard or (0, 1)
        own = self._parts[index::count]  # in turns, so that new parts too are spread over shards
        lacking = self._to_make(own)
        scheduler = self._make(lacking)
        # A server is asked with every request whether the file is still the same.
        check_unchanged(
            [each for part in lacking for each in part.shares if not each.file.is_remote]
        )
        missing = self._missing()
        if missing:
            manifests = [self._joined(folder, own) for folder in self._folders]
        else:
            manifests = self._write_indexes()
        prefixes = [[folder.dataset(name) for name in self._datasets] for folder in self._folders]
        summary = Summary.of(self._job, scheduler, prefixes, manifests)
        if missing:  # the list of skipped records comes with the index
            summary = replace(summary, skipped_file=None)
        return replace(
            summary, parts=len(self._parts), made_parts=len(lacking), missing_parts=len(missing)
        )

    def _options(self, folder: DatasetFolder) -> dict[str, Any]:
        side = {} if folder is self._folder else {"holds": "the held-out records"}
        return self._job.options | side | {_SIZE_LIMIT: self._job.reading.max_document_bytes}

    def _write_plan(self, plan: Plan) -> None:
        for folder in reversed(self._folders):
            wanted = msgspec.structs.replace(plan, options=self._options(folder))
            if folder.read_plan() != wanted:
                folder.write_plan(wanted)

    def _earlier(self, folder: DatasetFolder, stored: Plan | None) -> Earlier:
        """What the folder holds. A first try that got no document written binds nobody."""
        parts, finished = [], []
        if stored:
            missing = {part.name for part in folder.missing(stored)}
            finished = [part.name for part in stored.parts if part.name not in missing]
            counts = (_manifests(folder, name, stored.datasets)[:1] for name in finished)
            if any(manifest.counts.documents for found in counts for manifest in found):
                self._check_options(folder, stored, finished)
                parts = stored.parts
            elif stored.job != digest(self._job.options) and folder.read_index() is None:
                for name in finished:
                    folder.remove_part(name, stored.datasets)
        return Earlier(
            location=folder.location,
            parts=parts,
            finished=set(finished),
            indexed=self._indexed,
            input_checksums=lambda part: (
                _manifests(folder, part.name, self._datasets)[0].input_checksums
            ),
        )

    def _check_options(self, folder: DatasetFolder, stored: Plan, finished: list[str]) -> None:
        there, here = stored.options, self._options(folder)
        differing = sorted(name for name in there | here if there.get(name) != here.get(name))
        if differing == [_SIZE_LIMIT] and here[_SIZE_LIMIT] > there.get(_SIZE_LIMIT, 0):
            manifests = (
                each for name in finished for each in _manifests(folder, name, stored.datasets)
            )
            if not any(manifest.counts.skipped for manifest in manifests):
                return  # the lower limit has left its mark on no part
        if differing:
            found = "; ".join(
                f"{name} is {json.dumps(there.get(name))} there "
                f"and {json.dumps(here.get(name))} here"
                for name in differing
            )
            what = "another tokenizer" if "tokenizer" in differing else "other options"
            raise MismatchError(
                f"{folder.location} was made with {what}: {found}. Run it as before, or write to "
                "another folder."
            )

    def _check_holdout(self, folder: DatasetFolder, main: Plan | None) -> None:
        known = {part.name for part in [*self._plan.parts, *(main.parts if main else ())]}
        earlier = self._earlier(folder, folder.read_plan())
        if earlier.parts and known.isdisjoint(earlier.finished):
            raise MismatchError(
                f"{folder.location} holds the held-out records of another corpus. Give each "
                "output its own --holdout-output."
            )

    def _plan_parts(self, earlier: Earlier) -> list[Assignment]:
        request = self._request
        total = bytes_in(map(Share.whole, self._files))
        part_bytes = request.part_bytes or default_part_bytes(total)
        too_many = ConfigError(
            f"With --part-bytes {part_bytes:,}, this folder would have more than the "
            f"{MAX_DATASETS:,} datasets that Megatron can blend. Raise it."
        )
        if not earlier.parts and total // part_bytes > 100 * MAX_DATASETS:
            raise too_many
        parts = plan_parts(
            self._files,
            earlier,
            job=digest(self._job.options),
            part_bytes=part_bytes,
            reading=self._job.reading,
            follow_changes=request.follow_changes,
        )
        if len(parts) > MAX_DATASETS:
            raise too_many
        return parts

    def _to_make(self, parts: Sequence[Assignment]) -> list[Assignment]:
        """Those that a folder lacks, once what this run cannot take over has been removed."""
        lacking = set()
        for folder in self._folders:
            missing = {part.name for part in folder.missing(self._plan)}
            for name in (part.name for part in parts):
                if name not in missing and not self._can_keep(self._job, folder, name):
                    folder.remove_part(name, self._datasets)
                    missing.add(name)
            lacking |= missing
        return [part for part in parts if part.name in lacking]

    def _can_keep(self, job: Job, folder: DatasetFolder, name: str) -> bool:
        if name in self._indexed:
            return True
        manifests = _manifests(folder, name, self._datasets)
        return bool(manifests) and job.can_reuse(manifests)

    def _make(self, parts: Sequence[Assignment]) -> Scheduler:
        request = self._request
        total = sum(part.stored_bytes for part in parts)
        scheduler = Scheduler(request.start_executor, request.progress, total)
        if parts:
            self._job.prepare()
            folders = [DatasetFolder(absolute(folder.location)) for folder in self._folders]
            work = _InFolder(Worker(self._job, folders, is_lasting=True))
            with closing(scheduler.in_order(work, parts, ahead=math.inf)) as made:
                for _ in made:
                    if request.shard is None:  # a shard may have drawn the one bad file
                        request.check_skipped_so_far(scheduler)
        return scheduler

    def _missing(self) -> set[str]:
        """The parts that still stand between the folders and their indexes."""
        stored = self._folder.read_plan()
        if stored is None or _names(stored.parts) != _names(self._plan.parts):
            raise RunError(
                f"Another run has planned {self._folder.location} for other inputs or options. "
                "Let it finish, then run this one again."
            )
        missing = {part.name for folder in self._folders for part in folder.missing(stored)}
        if stored.distrusts_engine and not missing:
            missing = {
                name
                for folder in self._folders
                for name in set(_names(stored.parts)) - self._indexed
                if _manifests(folder, name, self._datasets)[0].engine != "reference"
            }
        return missing

    def _write_indexes(self) -> list[list[Manifest]]:
        if new := [part for part in self._parts if part.name not in self._indexed]:
            self._request.check_skipped([self._joined(each, new)[0] for each in self._folders])
        # The main folder comes last, so that its index vouches for the other.
        joined = [folder.write_index(self._plan) for folder in reversed(self._folders)]
        self._write_plan(self._plan)  # without distrust of the engine, which may be mended later
        return [[manifests[name] for name in self._datasets] for manifests in reversed(joined)]

    def _joined(self, folder: DatasetFolder, parts: Sequence[Assignment]) -> list[Manifest]:
        """For each dataset, one manifest of these parts. None at all if there are no parts."""
        found = (_manifests(folder, part.name, self._datasets) for part in parts)
        joined = (join_manifests(manifests) for manifests in zip(*filter(None, found), strict=True))
        return [manifest for manifest in joined if manifest]


@dataclass(frozen=True)
class _InFolder:
    """A worker that makes sure that it writes to the planned folder, not to one of that name."""

    worker: Worker

    def __call__(self, assignment: Assignment, report: Report) -> tuple[Tally, None]:
        for folder in self.worker.folders:
            if not is_dataset_folder(folder.location):
                raise RunError(
                    f"A worker cannot see {folder.location}. All nodes must share the output "
                    "folder: put it on a shared file system or in an object store."
                )
        return self.worker(assignment, report)


def _manifests(folder: DatasetFolder, part: str, datasets: Sequence[str]) -> list[Manifest]:
    """None at all for a part that is unfinished or damaged."""
    try:
        return folder.read_manifests(part, datasets) or []
    except (FileError, MismatchError):
        return []


def _names(parts: Sequence[Part]) -> list[str]:
    return [part.name for part in parts]
