"""What earlier runs have left in a dataset folder, and whether this run may add to it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from megatok.data.store.folder import DatasetFolder, Part
from megatok.data.store.manifest import Manifest, read_manifest
from megatok.data.store.names import PLAN_FILE
from megatok.errors import FileError, MismatchError

SIZE_LIMIT = "max_document_bytes"
"""The one option in a plan that a later run may raise, since a run that it stops says to."""


def first_name(part: str) -> str:
    """A part's name without the ending that it got when it was made again."""
    return "-".join(part.split("-")[:3])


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
        self._listed_as = {first_name(name): name for name in self.indexed}
        self._checksums: dict[str, list[str]] = {}

    def is_indexed(self, part: str) -> bool:
        """Whether the index lists it, or the part that it replaces."""
        return first_name(part) in self._listed_as

    @cached_property
    def parts(self) -> Sequence[Part]:
        """Those that bind this run. A first try that got no document written binds nobody."""
        for name in sorted(self.ever_finished):
            manifests = self.manifests(name)
            if self.plan and (
                not manifests or manifests[0].counts.documents + manifests[0].counts.held_out
            ):
                return self.plan.parts
        return []

    def binds_as(self, other: "Earlier") -> bool:
        return (self.plan, self.indexed, self.parts) == (other.plan, other.indexed, other.parts)

    def manifests(self, part: str) -> list[Manifest]:
        """None at all for a part that is unfinished or damaged."""
        return self.folder.read_manifests(part, self.plan.datasets) if self.plan else []

    def input_checksums(self, part: str) -> list[str]:
        """Even if its other files are damaged. Empty if no manifest tells."""
        if self.plan and part not in self._checksums:
            name = self._listed_as.get(first_name(part), part)
            with suppress(FileError):
                manifest = read_manifest(self.folder.prefix(name, self.plan.datasets[0]))
                self._checksums[part] = manifest.input_checksums if manifest else []
        return self._checksums.get(part, [])

    def check_options(self, here: Mapping[str, Any]) -> None:
        if self.plan is None or not self.parts:
            return
        there = self.plan.options
        differing = sorted(name for name in {*there, *here} if there.get(name) != here.get(name))
        if differing == [SIZE_LIMIT] and here[SIZE_LIMIT] > there.get(SIZE_LIMIT, 0):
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

    def remove_failed_try(self, planned: Sequence[str]) -> None:
        """Clear away the empty parts that a run with other options left before it failed."""
        if self.plan and not self.parts and not self.indexed:
            for name in self.finished.difference(planned):
                self.folder.remove_part(name, self.plan.datasets)
