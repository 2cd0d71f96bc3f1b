"""The inputs of a folder's plan, each with the parts that hold it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.folders.earlier import Earlier
from megatok.data.run.worker import stored_name
from megatok.data.store.folder import Part, PartInput
from megatok.errors import FileError


class Key(NamedTuple):
    """What makes an input the same one from run to run."""

    name: str
    repeat: int
    """A file that is named twice is read twice."""


@dataclass
class Group:
    """Parts that stay or go together: one of whole files, or all the ranges of one file."""

    keys: list[Key]
    parts: list[Part] = field(default_factory=list)

    def inputs_of(self, key: Key) -> list[PartInput]:
        """What each of the parts holds of that file."""
        place = self._places[key]
        return [part.inputs[place] for part in self.parts]

    def holds(self, key: Key, file: InputFile, earlier: Earlier) -> bool:
        """Whether `file` has the content that the parts read from the input `key`."""
        return self.checksums(key, earlier) == checksums_of(file, self.inputs_of(key))

    def checksums(self, key: Key, earlier: Earlier) -> tuple[str, ...]:
        """As the parts noted them. An unfinished part has none."""
        place = self._places[key]
        noted = [earlier.input_checksums(part.name)[place : place + 1] for part in self.parts]
        return tuple(checksum for each in noted for checksum in each)

    @cached_property
    def _places(self) -> dict[Key, int]:
        return {key: place for place, key in enumerate(self.keys)}


def checksums_of(file: InputFile, ranges: Iterable[PartInput]) -> tuple[str, ...]:
    return tuple(Share(file, range(each.start, each.stop)).checksum() for each in ranges)


def by_key(files: Sequence[InputFile]) -> dict[Key, InputFile]:
    repeats = Counter[str]()
    return {_next_key(stored_name(file), repeats): file for file in files}


def groups_of(earlier: Earlier) -> list[Group]:
    groups: list[Group] = []
    repeats = Counter[str]()
    for part in earlier.parts:
        if not groups or all(each.start == 0 for each in part.inputs):
            groups.append(Group([_next_key(each.location, repeats) for each in part.inputs]))
        groups[-1].parts.append(part)
    for group in groups:
        if not _covers_its_files(group):  # a wrong digit would lose documents in silence
            raise FileError(
                f"The plan in {earlier.folder.location} is damaged at {group.parts[0].name}. "
                "Copy it again, or write to another folder."
            )
    return groups


def _next_key(name: str, repeats: Counter[str]) -> Key:
    repeats[name] += 1
    return Key(name, repeats[name])


def _covers_its_files(group: Group) -> bool:
    if {len(part.inputs) for part in group.parts} != {len(group.keys)} or not group.keys:
        return False
    for ranges in zip(*(part.inputs for part in group.parts), strict=True):
        starts, stops = [each.start for each in ranges], [each.stop for each in ranges]
        is_one_file = len({(each.location, each.bytes) for each in ranges}) == 1
        has_gaps = [0, *stops] != [*starts, ranges[0].bytes or 1]
        if not is_one_file or has_gaps or stops != sorted(stops):
            return False
    return True
