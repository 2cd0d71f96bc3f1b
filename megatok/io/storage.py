"""The few operations on files that datasets need, at a path or at an fsspec URL.

They are those that an object store has: read a range, list, put a whole file, and delete.
"""

import fnmatch
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from megatok.errors import FileError, library_failure
from megatok.io.files import write_atomically
from megatok.io.remote import file_system, retried
from megatok.io.urls import is_remote, without_secrets

T = TypeVar("T")
R = TypeVar("R")

PathOrUrl = str | os.PathLike[str]

_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES = 1 << 20, 16 << 20
_REQUESTS_AT_ONCE = 32
_WILDCARD = re.compile(r"[*?[]")
_mappings: WeakValueDictionary[tuple[int, int, int], Any] = WeakValueDictionary()


def as_location(given: PathOrUrl) -> str:
    """A user's path or URL, in the form that the other functions take."""
    return os.path.expanduser(os.fspath(given).removeprefix("file://"))  # noqa: PTH111


def absolute(location: str) -> str:
    return location if is_remote(location) else str(Path(location).absolute())


def identity(location: str) -> str:
    """Equal for two names of one file."""
    return location if is_remote(location) else os.path.realpath(location)


def split(location: str) -> tuple[str, str]:
    """The folder and the name. Unlike pathlib, this keeps the two slashes of a URL."""
    return os.path.split(location.rstrip("/"))


def join(folder: str, name: str) -> str:
    return os.path.join(folder, name)  # noqa: PTH118 - see `split`


def size(location: str) -> int | None:
    """None if there is no such file."""
    with _failure_to("read", location), suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(location):
            info = _remotely(location, lambda system, path: system.info(path))
            return int(info["size"]) if info["type"] == "file" else None
        status = Path(location).stat()
        return status.st_size if stat.S_ISREG(status.st_mode) else None
    return None


def exists(location: str) -> bool:
    return size(location) is not None


def read(location: str, start: int = 0, stop: int | None = None) -> bytes:
    """A range of a file's bytes, which must all be there."""
    if start == stop:
        return b""
    with _failure_to("read", location):
        if is_remote(location):
            content: bytes = _remotely(
                location, lambda system, path: system.cat_file(path, start=start, end=stop)
            )
        else:
            with Path(location).open("rb") as file:
                file.seek(start)
                content = file.read(-1 if stop is None else stop - start)
    if stop is not None and len(content) != stop - start:
        raise _cut_short(location, stop)
    return content


def read_start(location: str, count: int) -> bytes | None:
    """A file's first bytes, or all if it has fewer. None if there is no such file."""
    found = size(location)
    return None if found is None else read(location, 0, min(found, count))


def mapped(path: str, start: int, stop: int) -> memoryview:
    """A range of a local file. All share one mapping of it, which holds no file descriptor."""
    import numpy as np
    import pyarrow as pa  # Python's own mmap keeps a descriptor open for each mapping

    with _failure_to("read", path), Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < stop:
            raise _cut_short(path, stop)
        key = (status.st_dev, status.st_ino, status.st_size)
        mapping = _mappings.get(key)
        if mapping is None:
            with pa.memory_map(f"/dev/fd/{file.fileno()}") as opened:
                mapping = _mappings[key] = np.frombuffer(opened.read_buffer(), np.uint8)
    return memoryview(mapping.data)[start:stop]


def blocks(location: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """A range, a block at a time. All blocks but the last are whole multiples of 1 MiB."""
    if stop is None:
        stop = size(location)
    if stop is None:
        raise FileError(f"{without_secrets(location)} is missing. Copy or make it again.")
    step = _REMOTE_BLOCK_BYTES if is_remote(location) else _LOCAL_BLOCK_BYTES
    for first in range(start, stop, step):
        yield read(location, first, min(first + step, stop))


def lines(location: str) -> Iterator[bytes]:
    rest = b""
    for block in blocks(location):
        *whole, rest = (rest + block).split(b"\n")
        yield from whole
    if rest:
        yield rest


def entries(folder: str) -> dict[str, bool]:
    """The names in a folder, sorted, and whether each is a folder. Empty if it is no folder."""
    with _failure_to("list", folder), suppress(FileNotFoundError, NotADirectoryError):
        if not is_remote(folder):
            with os.scandir(folder or ".") as listed:
                return dict(sorted((entry.name, entry.is_dir()) for entry in listed))
        own_path = file_system(folder)[1].rstrip("/")
        infos = _remotely(folder, lambda system, path: system.ls(path, detail=True))
        return dict(
            sorted(
                (split(info["name"])[1], info["type"] == "directory")
                for info in infos
                if info["name"].rstrip("/") != own_path  # a file lists itself, and so does a marker
            )
        )
    return {}


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def matches(pattern: str) -> dict[str, bool]:
    """As `entries`, for a glob. The glob module would pass over a folder that it cannot read."""
    parent, name = split(pattern)
    folders = [parent]
    if has_wildcard(parent):
        folders = [found for found, is_folder in matches(parent).items() if is_folder]
    return {
        join(folder, entry): is_folder
        for folder in folders
        for entry, is_folder in entries(folder).items()
        if fnmatch.fnmatchcase(entry, name) and (name.startswith(".") or not entry.startswith("."))
    }


def write(location: str, content: bytes) -> None:
    """A small file, which appears whole."""
    with _failure_to("write", location):
        if is_remote(location):
            _remotely(location, lambda system, path: system.pipe_file(path, content))
        else:
            with write_atomically(Path(location)) as file:
                file.write(content)


def move(local: Path, location: str) -> None:
    """Give a finished local file its place, where it appears whole."""
    with _failure_to("write", location):
        if is_remote(location):
            _remotely(location, lambda system, path: system.put_file(str(local), path))
            local.unlink()
        else:
            local.replace(location)


def remove(location: str) -> None:
    with _failure_to("remove", location), suppress(FileNotFoundError):
        if is_remote(location):
            _remotely(location, lambda system, path: system.rm_file(path))
        else:
            Path(location).unlink()


def local_stand_in(url: str) -> Path:
    """The local folder where files for this URL wait to be uploaded. It is the user's alone."""
    root = Path(tempfile.gettempdir(), f"megatok-{os.getuid()}")
    with _failure_to("make", str(root)):
        root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise FileError(f"{root} belongs to another user. Set TMPDIR to another folder.")
    return root / hashlib.sha256(os.fsencode(url)).hexdigest()[:32]


def overlapped(call: Callable[[T], R], items: Sequence[T], *, at: str) -> list[R]:
    """`map`, with many requests under way at once if the files are `at` a URL."""
    if not is_remote(at) or len(items) < 2:
        return list(map(call, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(call, items))


def _remotely(url: str, call: Callable[[Any, str], T]) -> T:
    system, path = file_system(url)
    system.invalidate_cache()  # other tasks write here too
    return retried(lambda: call(system, path))


def _cut_short(location: str, stop: int) -> FileError:
    return FileError(
        f"{without_secrets(location)} ends before byte {stop:,}. It is cut short, or was "
        "replaced while it was read: copy or make it again."
    )


def _failure_to(verb: str, location: str) -> AbstractContextManager[None]:
    what = f"Cannot {verb} {without_secrets(location)}"
    return library_failure(FileError, what, "Mend that, and run the same command again.")
