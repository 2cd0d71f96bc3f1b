"""Fetching files from a path, the Hub or a URL, and writing files that appear whole."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urldefrag, urlsplit

from megatok.errors import FileError, MegatokError

MAX_FILE_BYTES = 1 << 30  # the largest real vocabularies take some 35 MB
CONNECT_SECONDS, READ_SECONDS, LOCK_SECONDS = 10, 60, 600
DOWNLOAD_ATTEMPTS, RETRY_SECONDS = 4, 0.25
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)(?:/(?P<file>.+))?", re.ASCII)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # not from the file system: requests' errors are OSErrors too
            raise
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_bytes(path: Path) -> bytes:
    """The content of a small file, such as a vocabulary or a manifest."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Is it the right file?")
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if content.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file. Run 'git lfs pull' beside it.")
    if not content:
        raise FileError(f"{path} is empty. Copy or download it again.")
    return content


def read_text(path: Path) -> str:
    """A small text file as editors save it: UTF-8 or UTF-16, with or without BOM and CRLF."""
    content = read_bytes(path)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not UTF-8 text (byte {error.start:,}). It may be cut short, or another "
            "kind of file: check the path and the tokenizer type."
        ) from error


def cache_folder() -> Path:
    """Where downloads and conversions are kept."""
    if chosen := os.environ.get("MEGATOK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatok")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def existing_path(location: str | os.PathLike[str]) -> Path | None:
    """`location` with `~` expanded, if something is there. Unlike pathlib, this never raises."""
    path = os.path.expanduser(location)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def is_hub_name(location: str) -> bool:
    """Whether `location` is no path here, and has the form OWNER/NAME or OWNER/NAME/FILE."""
    return not existing_path(location) and _HUB_NAME.fullmatch(location) is not None


def fetch(location: str, *, names: Sequence[str] = (), revision: str | None = None) -> Path:
    """A local copy of the file at `location`.

    If that is a folder or a Hub repository, the first of `names` in it is taken.
    """
    if is_url(location):
        return _download(location)
    path = existing_path(location)
    if path and path.is_dir():
        for name in names:
            if (found := existing_path(path / name)) and found.is_file():
                return found
        raise FileError(f"The folder {path} holds none of {', '.join(names)}. Name the file.")
    if path:
        return path
    hub = _HUB_NAME.fullmatch(location)
    if hub is None or ("/" not in location and Path(location).suffix):
        raise FileError(f"There is no file {location}. Give a path, a Hub name or an http(s) URL.")
    repo, names = hub["repo"], [hub["file"]] if hub["file"] else names
    if found := find_on_hub(repo, names, revision=revision):
        return found
    raise FileError(
        f"There is no file {location}, and the Hub serves none of {', '.join(names)} for {repo}. "
        "Check the path, or the name, revision and access token."
    )


def find_on_hub(repo: str, names: Sequence[str], *, revision: str | None) -> Path | None:
    """The first of `names` in the Hub's cache, or else on the Hub. None if it has none of them."""
    import huggingface_hub

    try:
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
    except Exception as error:  # its HTTP client, and so its errors, differ between versions
        raise FileError(
            f"{repo} is no path here, and the Hub did not serve it: {first_line(error)} Check the "
            "path, or the name, revision and access token."
        ) from error
    return None


def _says_absent(error: Exception) -> bool:
    """Whether the Hub answered. The library takes a mirror's plain 404 for a lost connection."""
    replies = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(reply, "status_code", None) == 404 for reply in replies)


def is_library_failure(error: BaseException) -> bool:
    """Whether a library gave up on its input. A Rust panic is that too, but is no Exception."""
    if isinstance(error, MegatokError | MemoryError):
        return False
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def first_line(error: BaseException) -> str:
    """A library's error as one sentence, to quote in ours."""
    line = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return line.rstrip(".") + "."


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
