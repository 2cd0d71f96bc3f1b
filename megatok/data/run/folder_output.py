"""Writing a dataset folder: workers write the parts, and the run that finds all done the index."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.earlier import SIZE_LIMIT, Earlier
from megatok.data.run.job import Job, digest, redone_if_caught
from megatok.data.run.parts import Assignment, bytes_in, default_part_bytes
from megatok.data.run.planning import part_input, plan_parts
from megatok.data.run.request import Request
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.summary import Summary
from megatok.data.run.worker import Worker, check_unchanged
from megatok.data.store.blend import MAX_DATASETS
from megatok.data.store.folder import DatasetFolder, Part, Plan, is_dataset_folder
from megatok.data.store.manifest import Manifest, join_manifests
from megatok.errors import ConfigError, MismatchError, RunError
from megatok.io import storage

logger = logging.getLogger("megatok")

_HOPELESS_PARTS = 1_000_000  # in one file: so many are refused before they are listed
_SLOW_FILE_BYTES = 100 << 20


def write_folder(request: Request, files: Sequence[InputFile]) -> Summary:
    for file in files:
        if file.size is None:
            raise ConfigError(
                f"A dataset folder records the files that it holds, and {file} can be read only "
                "once. Save it to a file, or use --output-prefix."
            )
    if unstamped := [file for file in files if not file.stamp]:
        logger.warning("Only its size will show if a file such as %a changes.", str(unstamped[0]))
    return redone_if_caught(
        lambda job: _FolderRun(request, job, files).finish(), request.job, files
    )


class _FolderRun:
    """Making one writes the plan. With a holdout there are two folders, with the same parts."""

    def __init__(self, request: Request, job: Job, files: Sequence[InputFile]) -> None:
        self._request, self._job, self._datasets = request, job, job.output_names
        self._folders = [DatasetFolder(location) for location in request.locations]
        self._folder, job_name = self._folders[0], digest(job.options)
        main, *holdouts = found = list(map(Earlier, self._folders))
        for earlier in found:
            earlier.check_options(self._options(earlier.folder))
        self._indexed = main.indexed
        self._parts = self._plan_parts(files, main, job_name)
        self._plan = Plan(
            job=job_name,
            options=self._options(self._folder),
            datasets=self._datasets,
            parts=[Part(each.name, list(map(part_input, each.shares))) for each in self._parts],
        )
        known = _names([*(main.plan.parts if main.plan else ()), *self._plan.parts])
        for holdout in holdouts:
            if holdout.parts and not holdout.finished.issubset(known):
                raise MismatchError(
                    f"{holdout.folder.location} holds the held-out records of another corpus. "
                    "Give each output its own --holdout-output."
                )
        for earlier in found:
            earlier.remove_failed_try(job_name)
        if job.distrusts_engine or (main.plan and main.plan.distrusts_engine):
            self._distrust_engine()
        else:
            self._write_plan(self._plan)

    def _distrust_engine(self) -> None:
        """From now until the next index, in this run and any other, only the reference counts."""
        self._job = self._job.distrusting_engine()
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
        if missing := self._missing(lacking):
            manifests = [self._joined(folder, _names(own)) for folder in self._folders]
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
        return self._job.options | side | {SIZE_LIMIT: self._job.reading.max_document_bytes}

    def _write_plan(self, plan: Plan) -> None:
        for folder in reversed(self._folders):
            wanted = msgspec.structs.replace(plan, options=self._options(folder))
            if folder.read_plan() != wanted:
                folder.write_plan(wanted)

    def _plan_parts(
        self, files: Sequence[InputFile], earlier: Earlier, job: str
    ) -> list[Assignment]:
        total = bytes_in(map(Share.whole, files))
        part_bytes = self._request.part_bytes or default_part_bytes(total)
        too_many = ConfigError(
            f"With --part-bytes {part_bytes:,}, this folder would have more than the "
            f"{MAX_DATASETS:,} datasets that Megatron can blend. Raise it."
        )
        if max(file.size or 0 for file in files) // part_bytes > _HOPELESS_PARTS:
            raise too_many
        parts = plan_parts(
            files,
            earlier,
            job=job,
            part_bytes=part_bytes,
            reading=self._job.reading,
            follow_changes=self._request.follow_changes,
        )
        if len(parts) > MAX_DATASETS:
            raise too_many
        return parts

    def _to_make(self, parts: Sequence[Assignment]) -> list[Assignment]:
        """Those that a folder lacks, once what this run cannot take over has been removed."""
        lacking = set()
        for now in map(Earlier, self._folders):
            lacking |= set(_names(parts)) - now.finished
            unindexed = list(now.finished.intersection(_names(parts)) - now.indexed)
            for name, manifests in zip(unindexed, now.manifests_of(unindexed), strict=True):
                if not manifests or not all(map(self._job.can_reuse, manifests)):
                    now.folder.remove_part(name, self._datasets)
                    lacking.add(name)
        return [part for part in parts if part.name in lacking]

    def _make(self, parts: Sequence[Assignment]) -> Scheduler:
        request = self._request
        shares = [share for part in parts for share in part.shares]
        scheduler = Scheduler(request.start_executor, request.progress, bytes_in(shares))
        if not parts:
            return scheduler
        if request.shard is None and request.part_bytes is None:
            _warn_of_a_lone_file(shares)
        self._job.prepare()
        folders = [DatasetFolder(storage.absolute(folder.location)) for folder in self._folders]
        work = partial(_make_in_folder, Worker(self._job, folders, is_lasting=True))

        def take(part: Assignment, nothing: None) -> None:
            if request.shard is None:  # a shard may have drawn the one bad file
                request.check_skipped_so_far(scheduler)

        scheduler.run(work, parts, take, ahead=math.inf)
        # A server has been asked with every request whether its file is still the same.
        check_unchanged([share for share in shares if not share.file.is_remote])
        return scheduler

    def _missing(self, made: Sequence[Assignment]) -> set[str]:
        """The parts that still stand between the folders and their indexes."""
        found, planned = list(map(Earlier, self._folders)), _names(self._parts)
        plan = found[0].plan
        if plan is None or _names(plan.parts) != planned:
            raise RunError(
                f"Another run has planned {self._folder.location} for other inputs or options. "
                "Let it finish, then run this one again."
            )
        missing = {name for now in found for name in planned if name not in now.finished}
        if lost := missing.intersection(_names(made)):
            raise RunError(
                f"A worker wrote {min(lost)}, but it is not in {self._folder.location}. Choose a "
                "folder that all processes share, and that no other run is clearing."
            )
        if plan.distrusts_engine:
            for now in found:
                new = list(now.finished - now.indexed)
                for name, manifests in zip(new, now.manifests_of(new), strict=True):
                    if any(manifest.engine != "reference" for manifest in manifests):
                        missing.add(name)
        return missing

    def _write_indexes(self) -> list[list[Manifest]]:
        if new := [name for name in _names(self._parts) if name not in self._indexed]:
            self._request.check_skipped([self._joined(each, new)[0] for each in self._folders])
        # The main folder comes last, so that its index vouches for the other.
        joined = [folder.write_index(self._plan) for folder in reversed(self._folders)]
        self._write_plan(self._plan)  # without distrust of the engine, which may be mended later
        return [[manifests[name] for name in self._datasets] for manifests in reversed(joined)]

    def _joined(self, folder: DatasetFolder, parts: Sequence[str]) -> list[Manifest]:
        """For each dataset, one manifest of these parts. None at all if there are no parts."""
        read = partial(folder.read_manifests, datasets=self._datasets)
        found = filter(None, storage.overlapped(read, parts, at=folder.location))
        return list(filter(None, map(join_manifests, zip(*found, strict=True))))


def _make_in_folder(worker: Worker, part: Assignment, report: Report) -> tuple[Tally, None]:
    """A worker makes sure that it writes to the planned folder, not to one of that name."""
    for folder in worker.folders:
        if not is_dataset_folder(folder.location):
            raise RunError(
                f"A worker cannot see {folder.location}. All nodes must share the output "
                "folder: put it on a shared file system or in an object store."
            )
    return worker(part, report)


def _warn_of_a_lone_file(shares: Sequence[Share]) -> None:
    file, held = max(shares, key=lambda share: len(share.bytes))
    if len(held) == file.size and len(held) > max(bytes_in(shares) // 2, _SLOW_FILE_BYTES):
        logger.warning(
            "%a is one part, so one worker has most of the work. Split it, or use "
            "--output-prefix, where all workers can share an archive.",
            str(file),
        )


def _names(parts: Sequence[Part | Assignment]) -> list[str]:
    return [part.name for part in parts]
