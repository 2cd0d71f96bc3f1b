"""Where a tokenizer's or a model's files are: at a path, on the Hub or at a URL."""

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatok.errors import FileError, library_failure
from megatok.io.downloads import local_copy
from megatok.io.files import existing_path
from megatok.io.urls import is_remote, normalized

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:/(?P<file>.+))?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """What a name stands for: a `path`, or else a `repo` on the Hub."""

    name: str
    path: Path | None = None
    repo: str | None = None
    file_in_repo: str | None = None
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder or a whole repository, and not one file."""
        if self.path:
            return self.path.is_dir()
        return self.repo is not None and self.file_in_repo is None

    def fetch(self, names: Sequence[str] = ()) -> Path:
        """A local copy of this file, or of the first of `names` in this folder."""
        if found := self.find(names):
            return found
        if self.path:
            raise FileError(
                f"The folder {self.path} holds none of {', '.join(names)}. Name the file."
            )
        raise FileError(
            f"There is no file {self.name}, and the Hub serves none of "
            f"{self.file_in_repo or ', '.join(names)} for {self.repo}. Check the path, or the "
            "name, revision and access token."
        )

    def find(self, names: Sequence[str] = ()) -> Path | None:
        """As `fetch`, but None if there is no such file."""
        if self.repo:
            with self._asking_the_hub():
                wanted = [self.file_in_repo] if self.file_in_repo else names
                return self._first_on_hub(self.repo, wanted)
        if self.path is None or not self.is_folder:
            return self.path
        candidates = (existing_path(self.path / name) for name in names)
        return next((path for path in candidates if path and path.is_file()), None)

    def fetch_folder(self, patterns: Sequence[str]) -> Path:
        """This folder, or a local copy of the repository's files that match `patterns`."""
        if self.path:
            return self.path
        from huggingface_hub import snapshot_download

        with self._asking_the_hub():
            return Path(
                snapshot_download(self.name, revision=self.revision, allow_patterns=list(patterns))
            )

    def cached(self, name: str, cache_dir: str | None = None) -> Path | Literal["absent"] | None:
        """What the Hub's cache says of a file in this repository. None if it does not know."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repo or self.name, name, cache_dir, self.revision)
        if isinstance(found, str):
            return Path(found)
        return None if found is None else "absent"

    def _first_on_hub(self, repo: str, names: Sequence[str]) -> Path | None:
        """The cache is asked first, so that a cached tokenizer needs no network."""
        import huggingface_hub

        cached = {name: self.cached(name) for name in names}
        for found in cached.values():
            if isinstance(found, Path):
                return found
        for name in (name for name in names if cached[name] is None):
            try:
                return Path(huggingface_hub.hf_hub_download(repo, name, revision=self.revision))
            except huggingface_hub.errors.EntryNotFoundError as error:
                if not _says_absent(error):
                    raise
        return None

    def _asking_the_hub(self) -> AbstractContextManager[None]:
        return library_failure(
            FileError,
            f"{self.repo} is no path here, and the Hub did not serve it",
            "Check the path, or the name, revision and access token.",
        )


def locate(name: str | os.PathLike[str], *, revision: str | None = None) -> Location:
    """Tell a URL, a path and `OWNER/NAME[/FILE]` apart. What a URL names is downloaded."""
    name = normalized(name)
    if path := local_copy(name) if is_remote(name) else existing_path(name):
        return Location(str(path), path=path)
    if (hub := _HUB_NAME.fullmatch(name)) and ("/" in name or not Path(name).suffix):
        return Location(name, repo=hub["repo"], file_in_repo=hub["file"], revision=revision)
    raise FileError(f"There is no file or folder {name}. Give a path, a Hub name or a URL.")


def _says_absent(error: Exception) -> bool:
    """Whether the Hub answered. The library takes a mirror's plain 404 for a lost connection."""
    replies = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(reply, "status_code", None) == 404 for reply in replies)
