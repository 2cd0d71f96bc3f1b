"""Where a tokenizer's or a model's files are: at a path, on the Hub or at an http(s) URL."""

import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urldefrag, urlsplit

from megatok.errors import FileError, first_line, library_failure
from megatok.io.files import MAX_FILE_BYTES, cache_folder, existing_path, write_atomically

CONNECT_SECONDS, READ_SECONDS, LOCK_SECONDS = 10, 60, 600
DOWNLOAD_ATTEMPTS, RETRY_SECONDS = 4, 0.25
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:/(?P<file>.+))?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """What a name stands for. If it is neither a `path` nor a `repo`, it is a URL."""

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
                return _first_on_hub(self.repo, wanted, self.revision)
        if self.path is None:
            return _download(self.name)
        if not self.is_folder:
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

    def _asking_the_hub(self) -> AbstractContextManager[None]:
        return library_failure(
            FileError,
            f"{self.repo} is no path here, and the Hub did not serve it",
            "Check the path, or the name, revision and access token.",
        )


def locate(name: str | os.PathLike[str], *, revision: str | None = None) -> Location:
    """Tell a URL, a path and `OWNER/NAME[/FILE]` apart, without using the network."""
    name = os.fspath(name)
    if name.startswith(("http://", "https://")):
        return Location(name)
    if path := existing_path(name):
        return Location(str(path), path=path)
    if (hub := _HUB_NAME.fullmatch(name)) and ("/" in name or not Path(name).suffix):
        return Location(name, repo=hub["repo"], file_in_repo=hub["file"], revision=revision)
    raise FileError(
        f"There is no file or folder {name}. Give a path, a Hub name or an http(s) URL."
    )


def _first_on_hub(repo: str, names: Sequence[str], revision: str | None) -> Path | None:
    """The cache is asked first, so that a cached tokenizer needs no network."""
    import huggingface_hub

    # Each answer is a path, a note that the repository has no such file, or None for unknown.
    cached = {
        name: huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
        for name in names
    }
    for found in cached.values():
        if isinstance(found, str):
            return Path(found)
    for name in (name for name in names if cached[name] is None):
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
        except huggingface_hub.errors.EntryNotFoundError as error:
            if not _says_absent(error):
                raise
    return None


def _says_absent(error: Exception) -> bool:
    """Whether the Hub answered. The library takes a mirror's plain 404 for a lost connection."""
    replies = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(reply, "status_code", None) == 404 for reply in replies)


def _download(location: str) -> Path:
    from filelock import FileLock, Timeout

    url, fragment = urldefrag(location)
    pinned = re.fullmatch(r"sha256=([0-9a-f]{64})", fragment.lower())
    if fragment and not pinned:
        raise FileError(f"Cannot read '#{fragment}' in the URL. Write #sha256= and 64 hex digits.")
    folder = cache_folder() / "downloads" / hashlib.sha256(location.encode()).hexdigest()[:32]
    path = folder / (re.sub(r"[^\w.-]", "_", Path(urlsplit(url).path).name).strip(".") or "file")
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so the next in line takes over.
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not path.exists():
                _download_with_retries(url, path, pinned[1] if pinned else None)
    except Timeout as error:
        raise FileError(f"Another process has been downloading {url} for too long.") from error
    except OSError as error:
        raise FileError(f"Cannot use the cache {folder}: {error}. Set MEGATOK_CACHE.") from error
    return path


def _download_with_retries(url: str, path: Path, sha256: str | None) -> None:
    import requests

    # urllib3's own retries stop at the headers; a body that breaks off needs another try too.
    for attempt in range(1, DOWNLOAD_ATTEMPTS + 1):
        try:
            with requests.get(url, stream=True, timeout=(CONNECT_SECONDS, READ_SECONDS)) as reply:
                reply.raise_for_status()
                _store(reply.iter_content(1 << 20), url, path, sha256)
                return
        except requests.RequestException as error:
            status = None if error.response is None else error.response.status_code
            if attempt == DOWNLOAD_ATTEMPTS or status not in (None, *_RETRIED_STATUSES):
                raise FileError(
                    f"Cannot download {url}: {first_line(error)} Check the URL, or give a path."
                ) from error
            time.sleep(RETRY_SECONDS * 2**attempt)


def _store(chunks: Iterator[bytes], url: str, path: Path, sha256: str | None) -> None:
    digest = hashlib.sha256()
    with write_atomically(path) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > MAX_FILE_BYTES:
                raise FileError(f"{url} is over {MAX_FILE_BYTES >> 30} GiB. Is it the right URL?")
        if sha256 not in (None, digest.hexdigest()):
            raise FileError(
                f"{url} has SHA-256 {digest.hexdigest()}, not {sha256}. Check the URL and the hash."
            )
