"""`--append`: telling the inputs that a folder holds already, under whatever name."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from megatok.data.reading.input_files import InputFile, Share
from megatok.data.run.folders.earlier import Earlier
from megatok.data.run.folders.groups import Group, Key, checksums_of
from megatok.data.run.worker import stored_name
from megatok.errors import MismatchError
from megatok.io.urls import is_remote

logger = logging.getLogger("megatok")


def without_copies(
    files: Sequence[InputFile], groups: Sequence[Group], earlier: Earlier
) -> list[InputFile]:
    """The files, less those that repeat another of them or one of the folder's inputs."""
    planned = {key.name for group in groups for key in group.keys}
    held = _Held(groups, earlier)
    files = list({stored_name(file): file for file in files}.values())
    sizes = Counter(file.size for file in files)
    first_with: dict[object, str] = {}
    kept, copies = [], []
    for file in files:
        name = original = stored_name(file)
        if sizes[file.size] > 1 and not file.is_remote:
            original = first_with.setdefault((file.size, Share.whole(file).checksum()), name)
        if original == name:
            original = held.original_of(file) if name not in planned else name
        if original == name or name in planned:
            kept.append(file)
        else:
            copies.append((name, original))
    if copies:
        logger.warning(
            "%d input(s) are left out as copies: %a has the content of %a.", len(copies), *copies[0]
        )
    return kept


class _Held:
    """A folder's inputs by size. Only a file of a size that is among them has to be read."""

    def __init__(self, groups: Sequence[Group], earlier: Earlier) -> None:
        self._earlier = earlier
        self._unread: dict[int | None, list[tuple[Group, Key]]] = defaultdict(list)
        for group in groups:
            if all(part.name in earlier.ever_finished for part in group.parts):
                for key in group.keys:
                    self._unread[group.inputs_of(key)[0].bytes].append((group, key))
        self._by_size: dict[int | None, _OfOneSize] = {}

    def original_of(self, file: InputFile) -> str:
        """The name under which the folder holds the file's content, or else its own."""
        if file.size not in self._by_size:
            self._by_size[file.size] = _OfOneSize(self._unread[file.size], self._earlier)
        return self._by_size[file.size].original_of(file)


class _OfOneSize:
    def __init__(self, inputs: Sequence[tuple[Group, Key]], earlier: Earlier) -> None:
        self._by_base_name = {PurePosixPath(key.name).name: key.name for _, key in inputs}
        self._by_stamp = {group.inputs_of(key)[0].stamp: key.name for group, key in inputs}
        self._by_checksums = {group.checksums(key, earlier): key.name for group, key in inputs}
        cuts = (group.inputs_of(key) for group, key in inputs)
        self._cuts = {tuple(each.start for each in ranges): ranges for ranges in cuts}

    def original_of(self, file: InputFile) -> str:
        name = stored_name(file)
        alike = self._by_base_name.get(PurePosixPath(name).name)
        alike = alike or (file.stamp and self._by_stamp.get(file.stamp))
        if alike and (file.is_remote or is_remote(alike)):  # whose content has no checksum
            raise MismatchError(
                f"{name} seems to be {alike}, which the folder holds: they agree in size, and in "
                "name or date. Leave it out, or copy it to another name if it is new."
            )
        for ranges in () if file.is_remote else self._cuts.values():
            if original := self._by_checksums.get(checksums_of(file, ranges)):
                return original
        return name
