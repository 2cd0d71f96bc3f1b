"""Writing one file for each dataset: workers write parts, and the main process joins them."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, product
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.reader import lines_before, shares_of
from megatok.data.run.job import Job, digest, redone_if_caught
from megatok.data.run.joining import Joiner
from megatok.data.run.parts import Assignment, parts_in_order, total_bytes
from megatok.data.run.request import Request
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.summary import Summary
from megatok.data.run.worker import Worker, check_unchanged, stored_name
from megatok.data.store import names
from megatok.data.store.datasets import manifest_of_all_shards
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.manifest import (
    Input,
    Shard,
    check_replaceable,
    library_versions,
    read_manifest,
)
from megatok.data.store.workspace import workspace_for
from megatok.errors import MegatokError, MismatchError
from megatok.io import storage

logger = logging.getLogger("megatok")

Shipment = dict[str, bytes]
"""A part's files by their paths, or nothing if they lie there already."""


def write_files(request: Request, files: Sequence[InputFile]) -> Summary:
    with ExitStack() as workspaces:
        return redone_if_caught(_FileRun(request, files, workspaces).finish, request.job, files)


class _FileRun:
    """With a holdout there are two outputs, each with a workspace."""

    def __init__(self, request: Request, files: Sequence[InputFile], workspaces: ExitStack) -> None:
        self._request, self._files, shard = request, files, request.shard
        self._shares = shares_of(files, shard)
        # A pipe gives other bytes each time, and some file systems cannot tell if a file does.
        self._can_resume = all(file.size is not None and file.stamp for file in files)
        self._facts = self._what_decides_parts() if self._can_resume else secrets.token_hex()
        self._prefixes = [
            [names.prefix_of(location, name, shard) for name in request.job.output_names]
            for location in request.locations
        ]
        for prefix in chain(*self._prefixes):
            check_replaceable(prefix)
        self._workspaces = [
            workspaces.enter_context(workspace_for(location + names.shard_suffix(shard)))
            for location in request.locations
        ]
        for main, *held_out in zip(*self._prefixes, strict=True):
            for prefix in held_out:
                self._check_own_holdout(prefix, main)

    def finish(self, job: Job) -> Summary:
        if self._workspaces[0].job == self._name_of_work(job.distrusting_engine()):
            job = job.distrusting_engine()
        job.prepare()
        found_work = self._workspaces[0].holds_work()
        for side, workspace in enumerate(self._workspaces):
            workspace.start(self._name_of_work(job, side))
        joiner = Joiner(job, self._workspaces, self._lines_before)
        try:
            scheduler = self._make_and_join(job, joiner, found_work=found_work)
            check_unchanged(self._shares)
            manifests, shard = joiner.manifests(), self._shard(job)
            for manifest in chain(*manifests):
                manifest.shard = shard
            self._request.check_skipped([each[0] for each in manifests])
            if shard is None:
                self._request.check_whole(manifests)
        except BaseException:
            if not self._can_resume:
                for workspace in self._workspaces:
                    workspace.clear()
            raise
        joiner.publish(self._prefixes, manifests)
        if shard:
            self._check_all_shards()
        return Summary.of(job, scheduler, self._prefixes, manifests)

    def _make_and_join(self, job: Job, joiner: Joiner, *, found_work: bool) -> Scheduler:
        request = self._request
        scheduler = Scheduler(request.start_executor, request.progress, total_bytes(self._shares))

        def name_of(number: int) -> str:
            """With the job in it, so that a stray worker of another cannot slip a part in."""
            return f"part-{number:05d}-{self._name_of_work(job)[:12]}"

        def take(part: Assignment, shipment: Shipment) -> None:
            for path, content in shipment.items():
                storage.write(path, content)
            joiner.join(part.name)
            if not self._can_resume:
                joiner.remove(part.name)
            request.check_skipped_so_far(scheduler)

        parts = parts_in_order(self._shares, request.part_bytes, job.reading, name_of)
        if joined := joiner.resume(map(name_of, count())):
            scheduler.reused.stored_bytes = sum(part.stored_bytes for part in islice(parts, joined))
            scheduler.reused.records = joiner.manifests()[0][0].counts.records
            logger.info("Resuming after %s records.", f"{scheduler.reused.records:,}")
        elif found_work:
            logger.info("Starting afresh: the unfinished work here is another job's, or damaged.")
        work = partial(_make_or_ship, Worker(job, [each.parts for each in self._workspaces]))
        scheduler.run(work, parts, take, found=lambda part: {} if joiner.has(part.name) else None)
        return scheduler

    def _check_all_shards(self) -> None:
        """After publishing, so that of two that end together at least one sees the other."""
        found = [list(map(manifest_of_all_shards, side)) for side in self._prefixes]
        if None in chain(*found):
            return
        try:
            self._request.check_whole([list(filter(None, side)) for side in found])
        except MegatokError:  # without this shard, nothing takes the set for a dataset
            for suffix, prefix in product(reversed(names.SUFFIXES), chain(*self._prefixes)):
                storage.remove(prefix + suffix)
            raise

    def _check_own_holdout(self, held_out: str, main: str) -> None:
        """It may replace only what was held out of the output that it replaces, or of this run."""
        if not storage.exists(f"{held_out}.idx"):
            return
        inputs = {Input(stored_name(file), file.size) for file, _ in self._shares}
        own = (inputs, self._request.job.tokenizer.fingerprint, self._request.job.holdout)
        if (found := _origin(held_out)) is None or found not in (own, _origin(main)):
            raise MismatchError(
                f"{held_out} holds the held-out records of another corpus, or other data. Give "
                "each output its own --holdout-output."
            )

    def _name_of_work(self, job: Job, side: int = 0) -> str:
        """Stands for all that a later run must have in common with this one to take up its work."""
        return digest([self._facts, job.distrusts_engine, side])

    def _what_decides_parts(self) -> str:
        """Their bytes, and where they are cut."""
        request, reading = self._request, self._request.job.reading
        files = [(file.location, file.size, file.stamp) for file in self._files]
        sizes = [request.shard, request.part_bytes, reading.batch_bytes, reading.max_document_bytes]
        return digest([ascii(files), sizes, request.job.options, library_versions()])

    def _shard(self, job: Job) -> Shard | None:
        """What the shards of a job must agree on. Each node may have its own copy of the files."""
        if self._request.shard is None:
            return None
        files = [(PurePosixPath(stored_name(file)).name, file.size) for file in self._files]
        cut_files = {
            str(self._files.index(file)): file.sample_checksum()
            for file, held in self._shares
            if len(held) < (file.size or 0)
        }
        name = digest([job.options, files])
        return Shard(*self._request.shard, name, cut_files, job.distrusts_engine)

    def _lines_before(self, file: str, byte: int) -> int:
        """Asked only if a shard skips a line of the file in whose middle it starts."""
        return lines_before(self._shares[0], self._request.job.reading)


def _origin(prefix: str) -> tuple[set[Input], str, float | None] | None:
    """What the two sides of a holdout have in common."""
    manifest = read_manifest(prefix)
    if manifest is None or manifest.policy is None:
        return None
    fraction = (manifest.policy.selection or {}).get("holdout")
    return set(manifest.inputs), manifest.tokenizer.fingerprint, fraction


def _make_or_ship(worker: Worker, part: Assignment, report: Report) -> tuple[Tally, Shipment]:
    """A worker sends its part back if it runs on a node that does not share the folder."""
    if all(Path(folder.location).is_dir() for folder in worker.folders):
        return worker(part, report)[0], {}
    with TemporaryDirectory() as root:
        folders = {
            DatasetFolder(f"{root}/{side}"): each for side, each in enumerate(worker.folders)
        }
        tally, _ = replace(worker, folders=list(folders))(part, report)
        return tally, {
            str(file).replace(local.location, wanted.location, 1): file.read_bytes()
            for local, wanted in folders.items()
            for file in Path(local.location).glob("*/part-*")
        }
