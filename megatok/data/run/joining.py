"""Joining parts into the files of an output prefix, in a way that a later run can take up."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from megatok.data.run.job import DISTRUSTED, Job
from megatok.data.run.parts import Assignment
from megatok.data.store.manifest import Manifest, Shard
from megatok.data.store.pairs import Pair, check_pair
from megatok.data.store.staging import Spool
from megatok.data.store.workspace import Workspace
from megatok.data.store.writer import CountLines, PairWriter
from megatok.errors import FileError, MismatchError
from megatok.io.files import write_atomically
from megatok.io.storage import absolute

logger = logging.getLogger("megatok")

CHECKPOINT_SECONDS = 0.5


class _State(msgspec.Struct):
    """What a checkpoint holds, beside the joined files."""

    joined_parts: int = 0
    distrusts_engine: bool = False


class Joiner:
    """Appends each part to the output in its turn, and then removes it.

    `work` names all that a later run must have in common with this one to take up its work.
    """

    def __init__(
        self,
        job: Job,
        work: str,
        workspace: Workspace,
        prefixes: list[str],
        lines_before: CountLines,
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
        files: dict[str, Spool | None] = {}
        for pair, prefix, manifest in zip(self._pairs, self.prefixes, manifests, strict=True):
            files |= pair.finish(prefix, manifest)
        self._workspace.publish(files)

    def discard(self) -> None:
        self._workspace.start("")

    def _open_pairs(self) -> list[PairWriter]:
        return [PairWriter(self._workspace, each.name, each.dtype) for each in self._outputs]

    def _checkpoint(self) -> None:
        """A part stays until the files that it went into are safely on disk."""
        self._workspace.checkpoint(self.state)
        while self._unsaved:
            self.parts.remove_part(self._unsaved.pop(), self._datasets)
        self._saved_at = time.monotonic()
