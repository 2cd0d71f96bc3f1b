"""Joining parts into the files of an output prefix, in a way that a later run can take up.

Once a part is joined, only its manifest and its list of skipped records stay. They are the only
record of progress: a part is joined if the next bytes of the joined files give its checksums.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from megatok.data.run.job import Job
from megatok.data.store.manifest import Manifest, read_manifest
from megatok.data.store.pairs import Pair, check_pair
from megatok.data.store.staging import Spool
from megatok.data.store.workspace import Workspace
from megatok.data.store.writer import CountLines, PairWriter
from megatok.errors import FileError, MismatchError


class Joiner:
    """Appends each part to the output in its turn. With a holdout, there are two workspaces."""

    def __init__(self, job: Job, workspaces: Sequence[Workspace], lines_before: CountLines) -> None:
        self._job, self._workspaces, self._lines_before = job, workspaces, lines_before
        self._writers = [
            [PairWriter(workspace, each.name, each.dtype, resumes=True) for each in job.outputs]
            for workspace in workspaces
        ]

    def resume(self, parts: Iterable[str]) -> int:
        """Take over the first parts, as far as an earlier run joined them. Gives their number."""
        joined = 0
        for part in parts:
            prefixes = self._prefixes(part)
            held = {writer: self._held_next(writer, at) for writer, at in prefixes.items()}
            manifests = {writer: manifest for writer, manifest in held.items() if manifest}
            if len(manifests) < len(held):
                break
            for writer, manifest in manifests.items():
                writer.keep(prefixes[writer], manifest, self._lines_before)
            joined += 1
        for writers in self._writers:
            for writer in writers:
                writer.drop_rest()
        return joined

    def has(self, part: str) -> bool:
        """Whether an earlier run left the part whole. What is of no use is removed."""
        if all(self._is_usable(Pair(prefix)) for prefix in self._prefixes(part).values()):
            return True
        self.remove(part)
        return False

    def join(self, part: str) -> None:
        for workspace in self._workspaces:
            workspace.check_owned()
        for writer, prefix in self._prefixes(part).items():
            writer.add_pair(Pair(prefix), self._lines_before)
            writer.write_back()
            for suffix in (".bin", ".idx", ".sources"):
                Path(prefix + suffix).unlink(missing_ok=True)

    def remove(self, part: str) -> None:
        for workspace in self._workspaces:
            workspace.parts.remove_part(part, self._job.output_names)

    def manifests(self) -> list[list[Manifest]]:
        """For each workspace, those of what has been joined."""
        return [list(filter(None, map(PairWriter.joined_manifest, own))) for own in self._writers]

    def publish(self, prefixes: list[list[str]], manifests: list[list[Manifest]]) -> None:
        """The main output comes last, so that it vouches for the held-out one."""
        for side, workspace in reversed(list(enumerate(self._workspaces))):
            files: dict[str, Spool | None] = {}
            for number, writer in enumerate(self._writers[side]):
                files |= writer.finish(prefixes[side][number], manifests[side][number])
            workspace.publish(files)

    def _prefixes(self, part: str) -> dict[PairWriter, str]:
        """Where the part lies for each writer."""
        return {
            writer: workspace.parts.prefix(part, name)
            for workspace, writers in zip(self._workspaces, self._writers, strict=True)
            for name, writer in zip(self._job.output_names, writers, strict=True)
        }

    def _held_next(self, writer: PairWriter, prefix: str) -> Manifest | None:
        """A part's manifest, if an earlier run joined that part next."""
        try:
            manifest = read_manifest(prefix)
        except (FileError, MismatchError):
            return None
        is_held = manifest and self._job.can_reuse(manifest) and writer.holds_next(manifest)
        return manifest if is_held else None

    def _is_usable(self, pair: Pair) -> bool:
        try:
            check_pair(pair)
            manifest = pair.manifest
        except (FileError, MismatchError):
            return False
        if manifest is None or manifest.counts.sequences != pair.sequences:
            return False
        return self._job.can_reuse(manifest)
