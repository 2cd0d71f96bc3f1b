"""The few operations on files that megatok needs, at a path or at a URL.

They are those that an object store has: read a range, list, put a whole file, and delete.
"""

import hashlib
import io
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from weakref import WeakValueDictionary

from megatok.errors import FileError, MegatokError
from megatok.io import stores, web
from megatok.io.files import write_atomically
from megatok.io.remote import FOLDER, Listed, Status
from megatok.io.urls import cause_of, is_http, is_remote, normalized, without_secrets
from megatok.secrecy import Url

T = TypeVar("T")
R = TypeVar("R")

PathOrUrl = str | os.PathLike[str]

_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES = 1 << 20, 16 << 20
_REQUESTS_AT_ONCE = 32
_mappings: WeakValueDictionary[tuple[int, int, int], Any] = WeakValueDictionary()


def as_location(given: PathOrUrl) -> str:
    """A user's name for a dataset or an output, in the form that the other functions take."""
    location = normalized(given)
    if Url.of(location).query:
        raise FileError(
            f"{without_secrets(location)} has a query or signature, which is for one file, and a "
            "dataset is several. Name it without, or copy it to a folder."
        )
    return location


def absolute(location: str) -> str:
    return location if is_remote(location) else str(Path(location).absolute())


def identity(location: str) -> str:
    """Equal for two names of one file."""
    return without_secrets(location) if is_remote(location) else os.path.realpath(location)


def split(location: str) -> tuple[str, str]:
    """The folder and the name. Unlike pathlib, this keeps a URL's two slashes, and its query."""
    url = Url.of(location)
    folder, name = os.path.split(url.address.rstrip("/"))
    return str(url._replace(address=folder)), name


def join(folder: str, name: str) -> str:
    url = Url.of(folder)
    return str(url._replace(address=os.path.join(url.address, name)))  # noqa: PTH118 - see `split`


def status(location: str, *, fresh: bool = True) -> Status | None:
    """None if nothing is there. Unless `fresh`, a store may answer from an earlier listing."""
    with failure_to("read", location), suppress(FileNotFoundError, NotADirectoryError):
        if is_http(location):
            return web.status(location)
        if is_remote(location):
            return stores.status(location, fresh=fresh)
        found = os.stat(location)  # noqa: PTH116 - a Path costs as much again
        if stat.S_ISDIR(found.st_mode):
            return FOLDER
        size = found.st_size if stat.S_ISREG(found.st_mode) else None
        return Status(size, f"{found.st_mtime_ns} {found.st_ctime_ns}", size is not None)
    return None


def size(location: str) -> int | None:
    """None if there is no such file."""
    found = status(location)
    return None if found is None else found.size


def exists(location: str) -> bool:
    return size(location) is not None


def open_file(location: str, known: Status | None = None, start: int = 0) -> BinaryIO:
    """Open for reading from `start`. A remote file must stay as it is `known` to be."""
    if not is_remote(location):
        file: BinaryIO = open(location, "rb")  # noqa: PTH123, SIM115
    elif is_http(location):
        file = io.BufferedReader(web.HttpFile(location, known, start=start))
    else:
        file = io.BufferedReader(stores.StoreFile(location, known))
    if start:
        file.seek(start)
    return file


def read(location: str, start: int = 0, stop: int | None = None) -> bytes:
    """A range of a file's bytes, which must all be there."""
    if start == stop:
        return b""
    with failure_to("read", location):
        if is_remote(location) and not is_http(location):
            content = stores.read(location, start, stop)
        else:
            with open_file(location, start=start) as file:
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

    with failure_to("read", path), Path(path).open("rb") as file:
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


def listed(folder: str, *, fresh: bool = True) -> Listed | None:
    """None if there is no such folder. `fresh` is as for `status`."""
    with failure_to("list", folder), suppress(FileNotFoundError, NotADirectoryError):
        if is_http(folder):
            return web.listed(folder)
        if is_remote(folder):
            return stores.listed(folder, fresh=fresh)
        with os.scandir(folder or ".") as found:
            return {entry.name: FOLDER if entry.is_dir() else None for entry in found}
    return None


def entries(folder: str) -> dict[str, bool]:
    """The names in a folder, sorted, and whether each is a folder. Empty if it is no folder."""
    return {name: found == FOLDER for name, found in sorted((listed(folder) or {}).items())}


def write(location: str, content: bytes) -> None:
    """A small file, which appears whole."""
    with failure_to("write", location):
        if is_remote(location):
            stores.put(location, lambda system, path: system.pipe_file(path, content))
        else:
            with write_atomically(Path(location)) as file:
                file.write(content)


def move(local: Path, location: str) -> None:
    """Give a finished local file its place, where it appears whole."""
    with failure_to("write", location):
        if is_remote(location):
            stores.put(location, lambda system, path: system.put_file(str(local), path))
            local.unlink()
        else:
            local.replace(location)


def remove(location: str) -> None:
    with failure_to("remove", location), suppress(FileNotFoundError):
        if is_remote(location):
            stores.remove(location)
        else:
            Path(location).unlink()


def upload_folder(url: str) -> Path:
    """The local folder where files for this URL wait to be uploaded. It is the user's alone."""
    root = Path(tempfile.gettempdir(), f"megatok-{os.getuid()}")
    with failure_to("make", str(root)):
        root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise FileError(f"{root} belongs to another user. Set TMPDIR to another folder.")
    return root / hashlib.sha256(os.fsencode(url)).hexdigest()[:32]


def overlapped(call: Callable[[T], R], items: Sequence[T], *, at: str) -> list[R]:
    """`map`, with many requests under way at once if the server `at` that location allows it."""
    if len(items) < 2 or not stores.takes_threads(at):
        return list(map(call, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(call, items))


def _cut_short(location: str, stop: int) -> FileError:
    return FileError(
        f"{without_secrets(location)} ends before byte {stop:,}. It is cut short, or was "
        "replaced while it was read: copy or make it again."
    )


@contextmanager
def failure_to(verb: str, location: str) -> Iterator[None]:
    try:
        yield
    except (MegatokError, MemoryError):
        raise
    except Exception as error:  # every file system has errors of its own
        raise FileError(
            f"Cannot {verb} {without_secrets(location)}: {cause_of(error, location)} Mend that, "
            "and run the same command again."
        ) from None
