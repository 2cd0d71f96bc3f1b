"""Writing a dataset folder: workers write the parts, and the run that finds all done the index."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.folders.earlier import SIZE_LIMIT, Earlier
from megatok.data.run.folders.planning import PlannedPart, plan_parts
from megatok.data.run.job import Job, digest, redone_if_caught
from megatok.data.run.parts import Assignment, bytes_in
from megatok.data.run.request import Request
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.summary import Summary
from megatok.data.run.worker import Worker, check_unchanged
from megatok.data.store.folder import DatasetFolder, Part, Plan, is_dataset_folder
from megatok.data.store.manifest import Manifest, join_manifests
from megatok.errors import ConfigError, FileError, MismatchError, RunError
from megatok.io import storage
from megatok.tokenizer.engines.engine import EngineMismatchError

logger = logging.getLogger("megatok")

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

    def attempt(job: Job) -> Summary:
        run = _FolderRun(request, job, files)
        while not run.write_plan():
            run = _FolderRun(request, job, files)
        return run.finish()

    return redone_if_caught(attempt, request.job, files)


class _FolderRun:
    """With a holdout there are two folders, with the same parts."""

    def __init__(self, request: Request, job: Job, files: Sequence[InputFile]) -> None:
        self._folders = [DatasetFolder(location) for location in request.locations]
        self._found = list(map(Earlier, self._folders))
        main, *holdouts = self._found
        if main.plan and main.plan.distrusts_engine and main.plan.job == digest(job.options):
            job = job.distrusting_engine()
        self._request, self._job, self._datasets = request, job, job.output_names
        self._folder = main.folder
        for earlier in self._found:
            earlier.check_options(self._options(earlier.folder))
        self._parts = plan_parts(request, job, files, self._found)
        known = _names([*(main.plan.parts if main.plan else ()), *self._parts])
        for holdout in holdouts:
            if holdout.parts and not holdout.finished.issubset(known):
                raise MismatchError(
                    f"{holdout.folder.location} holds the held-out records of another corpus. "
                    "Give each output its own --holdout-output."
                )

    def write_plan(self) -> bool:
        """False if another run has got further meanwhile, which this one must take into account."""
        for earlier, now in zip(self._found, map(Earlier, self._folders), strict=True):
            if now.plan != self._plan(now.folder) and not now.binds_as(earlier):
                return False
        for earlier in reversed(self._found):
            earlier.remove_failed_try(_names(self._parts))
            if (plan := self._plan(earlier.folder)) != earlier.plan:
                earlier.folder.write_plan(plan)
        return True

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

    def _plan(self, folder: DatasetFolder) -> Plan:
        return Plan(
            job=digest(self._job.options),
            options=self._options(folder),
            distrusts_engine=self._job.distrusts_engine,
            datasets=self._datasets,
            parts=[Part(part.name, part.inputs) for part in self._parts],
        )

    def _to_make(self, parts: Sequence[PlannedPart]) -> list[Assignment]:
        """Those that a folder lacks, or holds damaged, or that this run cannot take over."""
        found = list(map(Earlier, self._folders))

        def is_lacking(part: PlannedPart) -> bool:
            lacks = False
            for now in found:
                manifests = now.manifests(part.name) if part.name in now.finished else []
                is_usable = part.name in now.indexed or all(map(self._job.can_reuse, manifests))
                if not is_usable and part.shares:
                    now.folder.remove_part(part.name, self._datasets)
                lacks = lacks or not manifests or not is_usable
            return lacks

        verdicts = storage.overlapped(is_lacking, parts, at=self._folder.location)
        assignments = []
        for part in compress(parts, verdicts):
            if part.shares is None:
                raise FileError(
                    f"{part.name} of {self._folder.location} must be made again, and for that its "
                    f"inputs must be named, such as {part.inputs[0].location}. Name them too."
                )
            assignments.append(Assignment(part.name, part.shares))
        return assignments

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
        _check_local_files(shares)
        return scheduler

    def _missing(self, made: Sequence[Assignment]) -> set[str]:
        """The parts that still stand between the folders and their indexes."""
        self._check_alone()
        plan = self._plan(self._folder)
        missing = {part.name for folder in self._folders for part in folder.missing(plan)}
        if lost := missing.intersection(_names(made)):
            raise RunError(
                f"A worker wrote {min(lost)}, but it is not in {self._folder.location}. Choose a "
                "folder that all processes share, and that no other run is clearing."
            )
        return missing

    def _check_alone(self) -> None:
        """Raise if a run with other parts has planned or finished the folder meanwhile."""
        plan, planned = self._folder.read_plan(), _names(self._parts)
        if plan and plan.distrusts_engine and not self._job.distrusts_engine:
            raise EngineMismatchError("In another shard, the engine differed from the reference.")
        listed = set(self._folder.read_index() or ()) - self._found[0].indexed
        if plan is None or _names(plan.parts) != planned or not listed.issubset(planned):
            raise RunError(
                f"Another run has planned {self._folder.location} for other inputs or options. "
                "Let it finish, then run this one again."
            )

    def _write_indexes(self) -> list[list[Manifest]]:
        if new := [part for part in self._parts if not self._found[0].is_indexed(part.name)]:
            # Another shard may have failed on this, after it had finished its parts.
            _check_local_files([share for part in new for share in part.shares or ()])
            joined = [self._joined(folder, _names(new)) for folder in self._folders]
            self._request.check_skipped([each[0] for each in joined])
            if len(new) == len(self._parts):
                self._request.check_whole(joined)
        # The main folder comes last, so that its index vouches for the other.
        indexed = [folder.write_index(self._plan(folder)) for folder in reversed(self._folders)]
        try:
            self._check_alone()  # of two runs that race, at least one sees the other
        except RunError:
            self._restore_indexes()
            raise
        return [[manifests[name] for name in self._datasets] for manifests in reversed(indexed)]

    def _restore_indexes(self) -> None:
        """Those of a later run, if that finished just before this one wrote its own."""
        for folder in reversed(self._folders):
            if (plan := folder.read_plan()) and not folder.missing(plan):
                folder.write_index(plan)

    def _joined(self, folder: DatasetFolder, parts: Sequence[str]) -> list[Manifest]:
        """For each dataset, one manifest of these parts. None at all if there are no parts."""
        joined = (join_manifests(folder.manifests_in_turn(parts, name)) for name in self._datasets)
        return list(filter(None, joined))


def _check_local_files(shares: Sequence[Share]) -> None:
    """A server is asked whether its file is still the same while it is read."""
    check_unchanged([share for share in shares if not share.file.is_remote])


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


def _names(parts: Sequence[Part | PlannedPart | Assignment]) -> list[str]:
    return [part.name for part in parts]
