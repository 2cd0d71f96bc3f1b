"""Writing one file for each dataset: workers write parts, and the main process joins them."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.reader import lines_before, shares_of
from megatok.data.run.job import DISTRUSTED, Job, announce_redo, digest
from megatok.data.run.joining import Joiner
from megatok.data.run.parts import Assignment, parts_in_order, total_bytes
from megatok.data.run.request import Request
from megatok.data.run.schedule import Report, Scheduler, Tally
from megatok.data.run.summary import Summary
from megatok.data.run.worker import Worker, check_unchanged, stored_name
from megatok.data.store import names
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.manifest import Shard, check_replaceable, library_versions
from megatok.data.store.workspace import workspace_for
from megatok.tokenizer.engines.encoder import EngineMismatchError

Shipment = list[dict[str, bytes]]
"""A part's files by their path in a folder, for each folder, or nothing if they lie there."""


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
        # A pipe gives other bytes each time, and some file systems cannot tell if a file does.
        self._can_resume = all(file.size is not None and file.stamp for file in files)
        self._work = digest(self._facts()) if self._can_resume else secrets.token_hex(16)
        job, shard = request.job, request.shard
        self._joiners = []
        for side, location in enumerate(request.locations):
            prefixes = [names.prefix_of(location, name, shard) for name in job.output_names]
            for prefix in prefixes:
                check_replaceable(prefix)
            workspace = workspaces.enter_context(
                workspace_for(location + names.shard_suffix(shard))
            )
            work = f"{self._work}-{side}"
            self._joiners.append(Joiner(job, work, workspace, prefixes, self._lines_before))

    def finish(self, job: Job) -> Summary:
        joiners = self._joiners
        if any(joiner.state.distrusts_engine for joiner in joiners):
            job = replace(job, engine_refusal=DISTRUSTED)
        job.prepare()
        for joiner in joiners:
            joiner.begin(job)
        try:
            scheduler = self._make_and_join(job)
            check_unchanged(self._shares)
            shard = self._shard()
            manifests = [joiner.manifests(shard) for joiner in joiners]
            self._request.check_skipped([each[0] for each in manifests])
        except BaseException:
            if not self._can_resume:
                for joiner in joiners:
                    joiner.discard()
            raise
        # The main output comes last, so that it vouches for the held-out one.
        for joiner, own in reversed(list(zip(joiners, manifests, strict=True))):
            joiner.publish(own)
        return Summary.of(job, scheduler, [joiner.prefixes for joiner in joiners], manifests)

    def _make_and_join(self, job: Job) -> Scheduler:
        request, joiners = self._request, self._joiners
        scheduler = Scheduler(request.start_executor, request.progress, total_bytes(self._shares))
        scheduler.reused.records = joiners[0].resumed_records
        parts = parts_in_order(self._shares, request.part_bytes, job.reading)
        made = scheduler.in_order(
            _Shipping(Worker(job, [joiner.parts for joiner in joiners])),
            # Named for the job, so that a stray worker of another cannot slip a part in.
            (replace(part, name=f"{part.name}-{self._work[:12]}") for part in parts),
            # A list, since every joiner must be asked: each removes what it cannot use.
            is_done=lambda part: False not in [joiner.has(part, job) for joiner in joiners],
        )
        with closing(made):
            for part, shipment in made:
                for joiner, shipped in zip_longest(joiners, shipment or ()):
                    joiner.join(part, shipped or {})
                request.check_skipped_so_far(scheduler)
        return scheduler

    def _facts(self) -> list[object]:
        """All that decides the parts: their bytes, and where they are cut."""
        request, reading = self._request, self._request.job.reading
        files = [(file.location, file.size, file.stamp) for file in self._files]
        sizes = [request.shard, request.part_bytes, reading.batch_bytes, reading.max_document_bytes]
        return [ascii(files), sizes, request.job.options, library_versions()]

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
