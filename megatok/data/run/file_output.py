"""Writing one file for each dataset: workers write parts, and the main process joins them."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import msgspec

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.reader import lines_before, shares_of
from megatok.data.run.job import DISTRUSTED, Job, announce_redo, digest
from megatok.data.run.plan import Assignment, parts_in_order, total_bytes
from megatok.data.run.request import Request, Summary
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.worker import Worker, check_unchanged, stored_name
from megatok.data.store import names
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.manifest import Manifest, Shard, check_replaceable, library_versions
from megatok.data.store.pairs import Pair, check_pair
from megatok.data.store.storage import absolute
from megatok.data.store.workspace import Workspace, workspace_for
from megatok.data.store.writer import PairWriter
from megatok.errors import FileError, MismatchError
from megatok.files import write_atomically
from megatok.tokenizer.engines.encoder import EngineMismatchError

logger = logging.getLogger("megatok")

CHECKPOINT_SECONDS = 0.5

Shipment = list[dict[str, bytes]]
"""A part's files by their path in a folder, for each folder, or nothing if they lie there."""


class _State(msgspec.Struct):
    """What a checkpoint holds, beside the joined files."""

    joined_parts: int = 0
    distrusts_engine: bool = False


def write_files(request: Request, files: Sequence[InputFile]) -> Summary:
    with ExitStack() as workspaces:
        run = _FileRun(request, files, workspaces)
        try:
            return run.finish(request.job)
        except EngineMismatchError as error:
            announce_redo(error, files)
            return run.finish(replace(request.job, engine_refusal=DISTRUSTED))


class _FileRun:
    def __init__(self, request: Request, files: Sequence[InputFile], workspaces: ExitStack) -> None:
        self._request, self._files = request, files
        self._shares = shares_of(files, request.shard)
        self._joiners = []
        for side, location in enumerate(request.locations):
            prefixes = [
                names.prefix_of(location, name, request.shard) for name in request.job.output_names
            ]
            for prefix in prefixes:
                check_replaceable(prefix)
            workspace = workspaces.enter_context(
                workspace_for(location + names.shard_suffix(request.shard))
            )
            work = digest([self._work(), side])
            self._joiners.append(
                _Joiner(request.job, work, workspace, prefixes, self._lines_before)
            )

    def finish(self, job: Job) -> Summary:
        joiners = self._joiners
        if any(joiner.state.distrusts_engine for joiner in joiners):
            job = replace(job, engine_refusal=DISTRUSTED)
        job.prepare()
        for joiner in joiners:
            joiner.begin(job)
        scheduler = self._make_and_join(job)
        check_unchanged(self._shares)
        shard = self._shard()
        manifests = [joiner.manifests(shard) for joiner in joiners]
        self._request.check_skipped([each[0] for each in manifests])
        # The main output comes last, so that it vouches for the held-out one.
        for joiner, own in reversed(list(zip(joiners, manifests, strict=True))):
            joiner.publish(own)
        return Summary.of(job, scheduler, [joiner.prefixes for joiner in joiners], manifests)

    def _make_and_join(self, job: Job) -> Scheduler:
        request, joiners = self._request, self._joiners
        scheduler = Scheduler(request.start_executor, request.progress, total_bytes(self._shares))
        scheduler.reused.records = joiners[0].resumed_records
        made = scheduler.in_order(
            _Shipping(Worker(job, [joiner.parts for joiner in joiners])),
            parts_in_order(self._shares, request.part_bytes, job.reading),
            # A list, since every joiner must be asked: each removes what it cannot use.
            is_done=lambda part: False not in [joiner.has(part, job) for joiner in joiners],
        )
        with closing(made):
            for part, shipment in made:
                for joiner, shipped in zip_longest(joiners, shipment or ()):
                    joiner.join(part, shipped or {})
                request.check_skipped_so_far(scheduler)
        return scheduler

    def _work(self) -> list[object]:
        """All that a later run must have in common with this one to take up its parts."""
        request, job = self._request, self._request.job
        # A pipe gives other bytes each time, and some file systems cannot tell if a file does.
        if not all(file.size is not None and file.stamp for file in self._files):
            return [secrets.token_hex()]
        files = [(file.location, file.size, file.stamp) for file in self._files]
        cuts = [request.shard, request.part_bytes, job.reading.batch_bytes]
        return [
            ascii([files, cuts]),
            job.options,
            job.reading.max_document_bytes,
            library_versions(),
        ]

    def _shard(self) -> Shard | None:
        """What the shards of a job must agree on. Each node may have its own copy of the files."""
        if self._request.shard is None:
            return None
        files = [(PurePosixPath(stored_name(file)).name, file.size) for file in self._files]
        cut_files = {
            str(self._files.index(file)): file.sample_checksum()
            for file, held in self._shares
            if len(held) < (file.size or 0)
        }
        job = digest([self._request.job.options, files])
        return Shard(*self._request.shard, job=job, cut_files=cut_files)

    def _lines_before(self, file: str, byte: int) -> int:
        """Asked only if a shard skips a line of the file in whose middle it starts."""
        return lines_before(self._shares[0], self._request.job.reading)


class _Joiner:
    """Joins parts, in order, into the files of one output prefix, and removes them."""

    def __init__(
        self,
        job: Job,
        work: str,
        workspace: Workspace,
        prefixes: list[str],
        lines_before: Callable[[str, int], int],
    ) -> None:
        self._outputs, self._datasets = job.outputs, job.output_names
        self._work, self._workspace, self._lines_before = work, workspace, cache(lines_before)
        self.prefixes = prefixes
        self.parts = replace(workspace.parts, location=absolute(workspace.parts.location))
        self.state = msgspec.convert(workspace.peek(self._work) or {}, _State)
        self.resumed_records = 0
        self._pairs: list[PairWriter] = []
        self._unsaved: list[str] = []
        self._saved_at = -math.inf

    def begin(self, job: Job) -> None:
        """Take up what an earlier run has joined, or else start with empty files."""
        workspace = self._workspace
        self.state.distrusts_engine = job.engine_refusal == DISTRUSTED
        is_redo = bool(self._pairs)
        if not is_redo and workspace.peek(self._work) and workspace.resume():
            self._pairs = self._open_pairs()
            manifests = [pair.joined_manifest() for pair in self._pairs]
            if manifests[0] and job.can_reuse(list(filter(None, manifests))):
                self.resumed_records = manifests[0].counts.records
                logger.info("Resuming after %s records.", f"{self.resumed_records:,}")
                return
        if not is_redo and workspace.holds_work():
            logger.info("Starting afresh: the unfinished work here is another job's, or damaged.")
        workspace.start(self._work)
        self._pairs, self.state.joined_parts, self.resumed_records = self._open_pairs(), 0, 0
        self._unsaved.clear()
        if self.state.distrusts_engine:
            self._checkpoint()

    def has(self, part: Assignment, job: Job) -> bool:
        """Whether the part is joined, or waits whole. If it is of no use, it is removed."""
        if part.number < self.state.joined_parts:
            return True
        try:
            if not (manifests := self.parts.read_manifests(part.name, self._datasets)):
                return False
            if job.can_reuse(manifests):
                for dataset in self._datasets:
                    check_pair(Pair(self.parts.prefix(part.name, dataset)))
                return True
        except (FileError, MismatchError):
            logger.info("Making %s again, since it is damaged.", part.name)
        self.parts.remove_part(part.name, self._datasets)
        return False

    def join(self, part: Assignment, shipped: dict[str, bytes]) -> None:
        for path, content in shipped.items():
            with write_atomically(Path(self.parts.location, path)) as file:
                file.write(content)
        if part.number == self.state.joined_parts:
            for pair, dataset in zip(self._pairs, self._datasets, strict=True):
                pair.add_pair(Pair(self.parts.prefix(part.name, dataset)), self._lines_before)
            self.state.joined_parts += 1
        self._unsaved.append(part.name)
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._checkpoint()

    def manifests(self, shard: Shard | None) -> list[Manifest]:
        joined = filter(None, (pair.joined_manifest() for pair in self._pairs))
        return [msgspec.structs.replace(manifest, shard=shard) for manifest in joined]

    def publish(self, manifests: Sequence[Manifest]) -> None:
        files = {}
        for pair, prefix, manifest in zip(self._pairs, self.prefixes, manifests, strict=True):
            files |= pair.finish(prefix, manifest)
        self._workspace.publish(files)

    def _open_pairs(self) -> list[PairWriter]:
        return [PairWriter(self._workspace, each.name, each.dtype) for each in self._outputs]

    def _checkpoint(self) -> None:
        """A part stays until the files that it went into are safely on disk."""
        self._workspace.checkpoint(self.state)
        while self._unsaved:
            self.parts.remove_part(self._unsaved.pop(), self._datasets)
        self._saved_at = time.monotonic()


@dataclass(frozen=True)
class _Shipping:
    """A worker that sends its part back if it runs on a node that does not share the folder."""

    worker: Worker

    def __call__(self, assignment: Assignment, report: Report) -> tuple[Tally, Shipment]:
        if all(Path(folder.location).is_dir() for folder in self.worker.folders):
            return self.worker(assignment, report)[0], []
        with ExitStack() as scratch:
            paths = [Path(scratch.enter_context(TemporaryDirectory())) for _ in self.worker.folders]
            worker = replace(self.worker, folders=[DatasetFolder(str(path)) for path in paths])
            return worker(assignment, report)[0], list(map(_contents, paths))


def _contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
