"""Folders and globs, on a disk or behind a URL.

The standard library's glob and fsspec's take a folder that they cannot list for an empty one. Here
that is an error, since its documents would be lost.
"""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megatok.data.reading.input_files import InputFile, local_status
from megatok.io import remote
from megatok.io.remote import Status

LISTING_THREADS = 16
_WILDCARD = re.compile(r"[*?[]")


class Tree(ABC):
    """A file system. Paths are spelled with slashes, and a folder's has none at its end."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def names_in(self, folder: str) -> list[str]: ...

    @abstractmethod
    def files_under(self, folder: str) -> list[str]:
        """At any depth, but for those in hidden folders, and relative to `folder`."""

    @abstractmethod
    def file(self, path: str) -> InputFile: ...

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}" if folder else name

    def matches(self, folder: str, pattern: str) -> list[str]:
        """The path `pattern` below `folder` if there is one, or else all that fit it, sorted."""
        if self.exists(path := self.join(folder, pattern) if pattern else folder):
            return [path]
        steps = pattern.split("/")
        while steps and not _WILDCARD.search(steps[0]):
            folder = self.join(folder, steps.pop(0))
        return sorted(self._fitting(folder, steps)) if steps else []

    def _fitting(self, path: str, steps: Sequence[str]) -> Iterator[str]:
        if not steps:
            yield path
        elif not self.is_folder(path):
            return
        elif steps[0] == "**":
            files = [tuple(file.split("/")) for file in self.files_under(path)]
            below = {names[:depth] for names in files for depth in range(len(names) + 1)}
            for names in below:
                if _fits(names, steps):
                    yield self.join(path, "/".join(names)) if names else path
        elif _WILDCARD.search(steps[0]):
            for name in self.names_in(path):
                if _fits([name], steps[:1]):
                    yield from self._fitting(self.join(path, name), steps[1:])
        elif self.exists(inner := self.join(path, steps[0])):
            yield from self._fitting(inner, steps[1:])


def _fits(names: Sequence[str], steps: Sequence[str]) -> bool:
    """As in a shell, a wildcard matches no hidden name, and ** matches any number of names."""
    if not names:
        return all(step == "**" for step in steps)
    if not steps:
        return False
    is_visible = steps[0].startswith(".") or not names[0].startswith(".")
    if steps[0] == "**":
        return _fits(names, steps[1:]) or (is_visible and _fits(names[1:], steps))
    return is_visible and fnmatchcase(names[0], steps[0]) and _fits(names[1:], steps[1:])


class Disk(Tree):
    def exists(self, path: str) -> bool:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_folder(self, path: str) -> bool:
        # A link that leads nowhere is an error too: it may stand for a disk that is not mounted.
        return self.exists(path) and stat.S_ISDIR(Path(path).stat().st_mode)

    def names_in(self, folder: str) -> list[str]:
        return [entry.name for entry in os.scandir(folder)]

    def files_under(self, folder: str) -> list[str]:
        return list(self._walk(Path(folder), "", ()))

    def _walk(self, folder: Path, relative: str, above: tuple[Path, ...]) -> Iterator[str]:
        """Follows links, but not in a circle."""
        if (real := folder.resolve()) in above:
            return
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield relative + entry.name
            elif not entry.name.startswith("."):
                yield from self._walk(Path(entry), f"{relative}{entry.name}/", (*above, real))

    def file(self, path: str) -> InputFile:
        size, stamp, has_ranges = local_status(path)
        return InputFile(path, size, stamp, has_ranges=has_ranges)


class Store(Tree):
    """What fsspec serves. All that a listing tells is kept, so that no file is asked for again."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._system, self.path = remote.file_system(url)
        self._system.invalidate_cache()
        self._known: dict[str, dict[str, Any] | None] = {}

    def _info(self, path: str) -> dict[str, Any] | None:
        if path not in self._known:
            try:
                info = remote.retried(lambda: remote.in_time(lambda: self._system.info(path)))
            except (FileNotFoundError, NotADirectoryError):
                info = None
            except PermissionError:
                # S3 says so of any absent key, if the user may list only a part of the bucket.
                info = self._info_by_listing(path)
            self._known[path] = info
        return self._known[path]

    def _info_by_listing(self, path: str) -> dict[str, Any] | None:
        try:
            listed = remote.retried(lambda: self._system.ls(path, detail=True))
        except FileNotFoundError:
            return None
        return next((info for info in listed if info["name"] == path), {"type": "directory"})

    def exists(self, path: str) -> bool:
        return self._info(path) is not None

    def is_folder(self, path: str) -> bool:
        if (info := self._info(path)) is None:
            return False
        if info["type"] == "directory" or info["size"] != 0:
            return bool(info["type"] == "directory")
        try:  # in an object store, an empty object may stand for the folder of the same name
            return bool(self.names_in(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def names_in(self, folder: str) -> list[str]:
        return list(self._children(folder))

    def files_under(self, folder: str) -> list[str]:
        """Level by level. fsspec's own walk drops the errors of subfolders, whatever it is told."""
        files, level = [], [""]
        with ThreadPoolExecutor(LISTING_THREADS if self._system.async_impl else 1) as pool:
            while level:
                paths = [self.join(folder, each) if each else folder for each in level]
                listed, level = zip(level, pool.map(self._children, paths), strict=True), []
                for parent, children in listed:
                    for name, is_folder in children.items():
                        if not is_folder:
                            files.append(self.join(parent, name))
                        elif not name.startswith("."):
                            level.append(self.join(parent, name))
        return files

    def _children(self, folder: str) -> dict[str, bool]:
        """For each name in a folder, whether it is a folder itself."""
        start, children = self.join(folder, ""), dict[str, bool]()
        for info in remote.retried(lambda: self._system.ls(folder, detail=True)):
            path = info["name"].rstrip("/")
            if path.startswith(start) and not children.get(name := path.removeprefix(start)):
                children[name] = info["type"] == "directory" or info["name"].endswith("/")
                self._known[path] = {"type": "directory"} if children[name] else info
        return children

    def file(self, path: str) -> InputFile:
        if (info := self._info(path)) is None:
            raise FileNotFoundError(path)
        location = self._url if path == self.path else self._system.unstrip_protocol(path)
        size, stamp, _ = Status.of(info)
        return InputFile(location, size, stamp, (self._url, path), has_ranges=size is not None)


class Site(Store):
    """A web server. Its folders are pages of links, which tell no sizes."""

    def _info(self, path: str) -> dict[str, Any] | None:
        if "*" in path:
            return None
        if self.path.startswith(path):
            return {"type": "directory"}
        if path not in self._known:
            self.names_in(path.rpartition("/")[0])
        return self._known.get(path)

    def file(self, path: str) -> InputFile:
        return http_file(path)


def http_file(url: str) -> InputFile:
    size, stamp, has_ranges = remote.http_status(url)
    return InputFile(url, size, stamp, has_ranges=has_ranges and size is not None)
