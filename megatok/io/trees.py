"""Folders and globs, on a disk or behind a URL.

The standard library's glob and fsspec's take a folder that they cannot list for an empty one. Here
that is an error, since its documents would be lost.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from megatok.errors import FileError
from megatok.io import storage, stores
from megatok.io.remote import FOLDER, Listed, Status
from megatok.io.storage import join
from megatok.io.urls import is_http, is_remote, without_secrets
from megatok.secrecy import Url


def has_wildcard(pattern: str) -> bool:
    return re.search(r"\*" if is_http(pattern) else r"[*?[]", Url.of(pattern).address) is not None


class Tree:
    """One look at the file systems. All that it is told is kept, so nothing is asked twice."""

    def __init__(self) -> None:
        stores.forget_listings()
        self._statuses: dict[str, Status | None] = {}
        self._listings: dict[str, Listed] = {}

    def status(self, location: str) -> Status | None:
        if location not in self._statuses:
            found = storage.status(location, fresh=False)
            if found is None and not is_remote(location):
                _check_no_link(location)
            self._statuses[location] = found
        return self._statuses[location]

    def is_folder(self, location: str) -> bool:
        found = self.status(location)
        if found and found.size == 0 and is_remote(location) and not is_http(location):
            return bool(storage.listed(location, fresh=False))  # an object may stand for a folder
        return found == FOLDER

    def files_under(self, folder: str) -> list[str]:
        """At any depth, but for those in hidden folders; sorted, and relative to `folder`."""
        return sorted(
            relative + name
            for relative, listed in self._walk(folder)
            for name, found in listed.items()
            if found != FOLDER
        )

    def matches(self, pattern: str) -> dict[str, bool]:
        """The location `pattern` if there is one, or else all that fit it, sorted.

        With each comes whether it is a folder. As in a shell, a wildcard matches no hidden name,
        and ** matches any number of names.
        """
        if not (is_http(pattern) and has_wildcard(pattern)) and self.status(pattern):
            return {pattern: self.is_folder(pattern)}
        folder, steps = pattern, list[str]()
        while has_wildcard(folder):
            folder, step = storage.split(folder)
            steps.insert(0, step)
        if is_http(folder):
            folder = join(folder, "")  # only its last slash tells a web server's folder from a file
        found = set(self._fitting(folder, steps)) if steps else ()
        return {location: self.is_folder(location) for location in sorted(found)}

    def _fitting(self, location: str, steps: Sequence[str]) -> Iterator[str]:
        if not steps:
            yield location
            return
        if location and not self.is_folder(location):
            return
        step, *rest = steps
        if step == "**" and rest:
            for relative, _ in self._walk(location):
                yield from self._fitting(_below(location, relative), rest)
        elif step == "**":
            files = self._fitting(location, ["**", "*"])
            yield from (file for file in files if not self.is_folder(file))
        elif has_wildcard(step) or is_http(location):
            for name in self._listed(location):
                if fnmatchcase(name, step) and (step.startswith(".") or not name.startswith(".")):
                    yield from self._fitting(join(location, name), rest)
        elif self.status(inner := join(location, step)):
            yield from self._fitting(inner, rest)

    def _walk(self, top: str) -> Iterator[tuple[str, Listed]]:
        """Each visible folder, as `a/b/`, and what it holds. Follows links, but in no circle."""
        level = {"": {storage.identity(top)}}
        while level:
            folders = [_below(top, relative) for relative in level]
            listings = storage.overlapped(self._listed, folders, at=top)
            deeper = {}
            for (relative, above), listed in zip(level.items(), listings, strict=True):
                yield relative, listed
                for name, found in listed.items():
                    if found == FOLDER and not name.startswith("."):
                        real = storage.identity(join(top, relative + name))
                        if real not in above:
                            deeper[f"{relative}{name}/"] = above | {real}
            level = deeper

    def _listed(self, folder: str) -> Listed:
        if folder not in self._listings:
            if (listed := storage.listed(folder, fresh=False)) is None:
                raise FileError(f"Cannot list {without_secrets(folder)}: there is no such folder.")
            self._statuses |= {join(folder, name): found for name, found in listed.items() if found}
            self._listings[folder] = listed
        return self._listings[folder]


def _below(folder: str, relative: str) -> str:
    return join(folder, relative.rstrip("/")) if relative else folder


def _check_no_link(path: str) -> None:
    with storage.failure_to("read", path), suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(path)
        raise FileError(f"{path} is a link that leads nowhere. Mount its disk, or remove it.")
