"""What earlier runs have left in a dataset folder, and whether this run may add to it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from megatok.data.store.folder import DatasetFolder, Part
from megatok.data.store.manifest import Manifest
from megatok.data.store.names import PLAN_FILE
from megatok.errors import FileError, MismatchError
from megatok.io import storage

SIZE_LIMIT = "max_document_bytes"
"""The one option in a plan that a later run may raise, since a run that it stops says to."""


class Earlier:
    """The folder as this run found it."""

    def __init__(self, folder: DatasetFolder) -> None:
        self.folder = folder
        self.indexed = set(folder.read_index() or ())
        self.plan = folder.read_plan()
        if self.indexed and self.plan is None:
            raise FileError(
                f"{folder.location} has lost its {PLAN_FILE}, which says what it was made of. "
                "Copy that back, or write to another folder."
            )
        self.finished: set[str] = set()
        if self.plan:
            missing = {part.name for part in folder.missing(self.plan)}
            self.finished = {part.name for part in self.plan.parts} - missing
        self.ever_finished = self.finished | self.indexed
        """Also those that the index lists, but whose files have been lost since."""

    @cached_property
    def parts(self) -> Sequence[Part]:
        """Those that bind this run. A first try that got no document written binds nobody."""
        for name in sorted(self.ever_finished):
            manifests = self.manifests(name)
            if self.plan and (not manifests or manifests[0].counts.documents):
                return self.plan.parts
        return []

    def manifests(self, part: str) -> list[Manifest]:
        """None at all for a part that is unfinished or damaged."""
        try:
            return (self.plan and self.folder.read_manifests(part, self.plan.datasets)) or []
        except (FileError, MismatchError):
            return []

    def manifests_of(self, parts: Sequence[str]) -> list[list[Manifest]]:
        return storage.overlapped(self.manifests, parts, at=self.folder.location)

    def check_options(self, here: Mapping[str, Any]) -> None:
        if self.plan is None or not self.parts:
            return
        there = self.plan.options
        differing = sorted(name for name in {*there, *here} if there.get(name) != here.get(name))
        if differing == [SIZE_LIMIT] and self._may_raise(there.get(SIZE_LIMIT), here[SIZE_LIMIT]):
            return
        if differing:
            found = "; ".join(
                f"{name} is {json.dumps(there.get(name))} there "
                f"and {json.dumps(here.get(name))} here"
                for name in differing
            )
            what = "another tokenizer" if "tokenizer" in differing else "other options"
            raise MismatchError(
                f"{self.folder.location} was made with {what}: {found}. Run it as before, or "
                "write to another folder."
            )

    def remove_failed_try(self, job: str) -> None:
        """Clear away the empty parts that a run with other options left before it failed."""
        if self.plan and self.plan.job != job and not self.parts and not self.indexed:
            for name in self.finished:
                self.folder.remove_part(name, self.plan.datasets)

    def _may_raise(self, old: object, new: int) -> bool:
        """Only if the lower limit can have left its mark on no part."""
        if not isinstance(old, int) or new < old:
            return False
        found = self.manifests_of(list(self.finished))
        return not any(manifest.counts.skipped for manifests in found for manifest in manifests)
