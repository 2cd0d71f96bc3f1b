"""Planning the parts of a dataset folder, so that those it has stay and new files get new ones."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.folders.appending import without_copies
from megatok.data.run.folders.changes import kept_groups
from megatok.data.run.folders.earlier import SIZE_LIMIT, Earlier, first_name
from megatok.data.run.folders.groups import Group, Key, by_key, groups_of
from megatok.data.run.job import Job, digest
from megatok.data.run.parts import bytes_in, default_part_bytes, pack
from megatok.data.run.request import Request
from megatok.data.run.worker import stored_name
from megatok.data.store.folder import PartInput
from megatok.data.store.indexed import MAX_DATASETS
from megatok.errors import ConfigError
from megatok.io import storage


class PlannedPart(NamedTuple):
    name: str
    inputs: list[PartInput]
    shares: list[Share] | None
    """None if not all of its inputs are at hand, as under --append."""

    @classmethod
    def of(cls, name: str, shares: list[Share]) -> "PlannedPart":
        return cls(name, list(map(_part_input, shares)), shares)


def plan_parts(
    request: Request, job: Job, files: Sequence[InputFile], found: Sequence[Earlier]
) -> list[PlannedPart]:
    """The parts of the folders `found`: first those of the index, then the rest by their inputs.

    So documents keep their numbers when a folder grows, and the order in a fresh folder does not
    depend on how often its run was interrupted.
    """
    earlier = found[0]
    groups = groups_of(earlier)
    current = by_key(without_copies(files, groups, earlier) if request.append else files)
    parts: list[PlannedPart] = []
    waiting: dict[Key, Group] = {}
    placed: set[Key] = set()
    for group in kept_groups(groups, current, earlier, request):
        if earlier.is_indexed(group.parts[0].name) or not all(key in current for key in group.keys):
            parts += _parts_of(group, current)
            placed.update(group.keys)
        else:
            waiting |= dict.fromkeys(group.keys, group)
    outdated = _outdated([*parts, *_all_parts(waiting, current)], job, found)

    part_bytes = request.part_bytes or default_part_bytes(bytes_in(map(Share.whole, files)))
    rest = (key for key in current if key not in placed)
    for is_planned, keys in groupby(rest, key=waiting.__contains__):
        if is_planned:
            parts += _all_parts({key: waiting[key] for key in keys}, current)
            continue
        for shares in pack((Share.whole(current[key]) for key in keys), part_bytes, job.reading):
            content = digest([job.options, _terms(job), list(map(_part_input, shares))])[:12]
            parts.append(PlannedPart.of(f"part-{len(parts):05d}-{content}", shares))
            if len(parts) > MAX_DATASETS:
                raise ConfigError(
                    f"With --part-bytes {part_bytes:,}, this folder would have more than the "
                    f"{MAX_DATASETS:,} datasets that Megatron can blend. Raise it."
                )
    # A finished part never changes, so one that is made again gets a new name.
    ending = digest(_terms(job))[:6]
    return [
        part._replace(name=f"{first_name(part.name)}-{ending}") if part.name in outdated else part
        for part in parts
    ]


def _terms(job: Job) -> list[object]:
    """What may change during a folder's life, though a part's bytes can depend on it."""
    return [job.reading.max_document_bytes, job.distrusts_engine]


def _outdated(parts: Sequence[PlannedPart], job: Job, found: Sequence[Earlier]) -> set[str]:
    """Those that a caught engine, or a lower limit on a record's size, may have left a mark on."""
    plan = found[0].plan
    if plan is None or [plan.options.get(SIZE_LIMIT), plan.distrusts_engine] == _terms(job):
        return set()
    is_raised = plan.options.get(SIZE_LIMIT) != job.reading.max_document_bytes

    def is_outdated(part: PlannedPart) -> bool:
        for manifests in (earlier.manifests(part.name) for earlier in found):
            if not manifests:  # a run on the old terms may be about to finish it
                return True
            if job.distrusts_engine and manifests[0].engine not in ("reference", "copy"):
                return True
            if is_raised and manifests[0].counts.skipped and part.shares:
                return True
        return False

    verdicts = storage.overlapped(is_outdated, parts, at=found[0].folder.location)
    return {part.name for part, verdict in zip(parts, verdicts, strict=True) if verdict}


def _all_parts(groups: dict[Key, Group], current: dict[Key, InputFile]) -> Iterator[PlannedPart]:
    """Each group's parts, in the place of its first input."""
    for key, group in groups.items():
        if key == group.keys[0]:
            yield from _parts_of(group, current)


def _parts_of(group: Group, current: dict[Key, InputFile]) -> Iterator[PlannedPart]:
    for part in group.parts:
        if all(key in current for key in group.keys):
            pairs = zip(group.keys, part.inputs, strict=True)
            shares = [Share(current[key], range(each.start, each.stop)) for key, each in pairs]
            yield PlannedPart.of(part.name, shares)
        else:
            yield PlannedPart(part.name, part.inputs, None)


def _part_input(share: Share) -> PartInput:
    file, held = share
    return PartInput(stored_name(file), file.size, file.stamp, held.start, held.stop)
