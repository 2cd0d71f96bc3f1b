"""Planning the parts of a dataset folder, so that those it has stay and new files get new ones."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.options import Reading
from megatok.data.run.earlier import Earlier
from megatok.data.run.job import digest
from megatok.data.run.parts import Assignment, pack
from megatok.data.run.worker import stored_name
from megatok.data.store.folder import Part, PartInput
from megatok.errors import FileError, MismatchError

logger = logging.getLogger("megatok")


class _Key(NamedTuple):
    """What makes an input the same one from run to run."""

    name: str
    repeat: int
    """A file that is named twice is read twice."""


@dataclass
class _Group:
    """Parts that stay or go together: one of whole files, or all the ranges of one file."""

    keys: list[_Key]
    parts: list[Part] = field(default_factory=list)


def plan_parts(
    files: Sequence[InputFile],
    earlier: Earlier,
    *,
    job: str,
    part_bytes: int,
    reading: Reading,
    follow_changes: bool,
) -> list[Assignment]:
    """The folder's parts: first those of its index, then the rest in the order of their inputs.

    So documents keep their numbers when a folder grows, and the order in a fresh folder does not
    depend on how often its run was interrupted.
    """
    repeats = Counter[str]()
    current = {_next_key(stored_name(file), repeats): file for file in files}
    kept = _unchanged_groups(earlier, current, follow_changes=follow_changes)
    group_of = {key: group for group in kept for key in group.keys}
    indexed = {group.keys[0] for group in kept if group.parts[0].name in earlier.indexed}
    parts = [
        assignment
        for group in kept
        if group.keys[0] in indexed
        for assignment in _assignments(group, current)
    ]
    rest = (key for key in current if key not in group_of or group_of[key].keys[0] not in indexed)
    for is_planned, keys in groupby(rest, key=group_of.__contains__):
        if is_planned:
            for key in keys:
                if key == group_of[key].keys[0]:
                    parts += _assignments(group_of[key], current)
        else:
            for shares in pack((Share.whole(current[key]) for key in keys), part_bytes, reading):
                content = digest([job, list(map(part_input, shares))])[:12]
                parts.append(Assignment(f"part-{len(parts):05d}-{content}", shares))
    return parts


def part_input(share: Share) -> PartInput:
    file, held = share
    return PartInput(stored_name(file), file.size, file.stamp, held.start, held.stop)


def _next_key(name: str, repeats: Counter[str]) -> _Key:
    repeats[name] += 1
    return _Key(name, repeats[name])


def _groups(earlier: Earlier) -> list[_Group]:
    groups: list[_Group] = []
    repeats = Counter[str]()
    for part in earlier.parts:
        if not groups or all(each.start == 0 for each in part.inputs):
            groups.append(_Group([_next_key(each.location, repeats) for each in part.inputs]))
        groups[-1].parts.append(part)
    for group in groups:
        if not _covers_its_files(group):  # a wrong digit would lose documents in silence
            raise FileError(
                f"The plan in {earlier.folder.location} is damaged at {group.parts[0].name}. "
                "Copy it again, or write to another folder."
            )
    return groups


def _covers_its_files(group: _Group) -> bool:
    if {len(part.inputs) for part in group.parts} != {len(group.keys)} or not group.keys:
        return False
    for ranges in zip(*(part.inputs for part in group.parts), strict=True):
        starts, stops = [each.start for each in ranges], [each.stop for each in ranges]
        is_one_file = len({(each.location, each.bytes) for each in ranges}) == 1
        has_gaps = [0, *stops] != [*starts, ranges[0].bytes or 1]
        if not is_one_file or has_gaps or stops != sorted(stops):
            return False
    return True


def _assignments(group: _Group, current: dict[_Key, InputFile]) -> Iterator[Assignment]:
    for part in group.parts:
        pairs = zip(group.keys, part.inputs, strict=True)
        shares = [Share(current[key], range(each.start, each.stop)) for key, each in pairs]
        yield Assignment(part.name, shares)


def _unchanged_groups(
    earlier: Earlier, current: dict[_Key, InputFile], *, follow_changes: bool
) -> list[_Group]:
    kept, changes, dropped = [], [], []
    for group in _groups(earlier):
        finished = [part.name for part in group.parts if part.name in earlier.ever_finished]
        if removed := [key.name for key in group.keys if key not in current]:
            changes += [f"{name} is no longer among the inputs" for name in removed]
        elif not (changed := _changed_files(group, current, earlier)):
            kept.append(group)
            continue
        elif finished:  # else nothing has been made of it yet, as when a bad line was mended
            changes += [f"{name} has changed" for name in changed]
        dropped += finished
    if changes:
        more = f" (and {len(changes) - 1:,} more)" if len(changes) > 1 else ""
        found = f"Since {earlier.folder.location} was written, {changes[0]}{more}."
        if not follow_changes:
            raise MismatchError(
                f"{found} Put the inputs back, or add --follow-changes to make the folder hold "
                "them as they are now."
            )
        logger.warning("%s", found)
    if dropped:
        logger.warning(
            "%d finished part(s), such as %s, leave the dataset. Their files stay, since a "
            "training job may be reading them; delete them when none is.",
            len(dropped),
            dropped[0],
        )
    return kept


def _changed_files(group: _Group, current: dict[_Key, InputFile], earlier: Earlier) -> list[str]:
    planned = dict(zip(group.keys, group.parts[0].inputs, strict=True))
    if resized := [key.name for key, then in planned.items() if current[key].size != then.bytes]:
        return resized
    touched = {key for key, then in planned.items() if current[key].stamp != then.stamp}
    if not touched or any(part.name not in earlier.finished for part in group.parts):
        return sorted(key.name for key in touched)
    # A copy, a chmod or a touch changes the stamp too. Reading is much cheaper than encoding.
    changed = set()
    for part, assignment in zip(group.parts, _assignments(group, current), strict=True):
        manifests = earlier.manifests(part.name)
        noted = manifests[0].input_checksums if manifests else []
        checksums = dict(zip(group.keys, noted, strict=False))
        for key, share in zip(group.keys, assignment.shares, strict=True):
            if key in touched and share.checksum() != checksums.get(key):
                changed.add(key.name)
    return sorted(changed)
