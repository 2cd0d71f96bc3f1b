"""Files that fsspec serves: in an object store, on a file server, or in a zip file."""

import os
import posixpath
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from megatok.errors import FileError
from megatok.io.remote import FOLDER, Listed, RemoteFile, Status, in_time, retried, stamp_in
from megatok.io.urls import is_http, is_remote
from megatok.secrecy import WEB_SCHEMES, Url

T = TypeVar("T")

_LEAST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 1 << 18, 16 << 20
_S3 = ("s3", "s3a")
# Others, such as FTP, have one connection for all requests.
_THREAD_SAFE = (*_S3, "gs", "gcs", "az", "abfs", "abfss", "msc", *WEB_SCHEMES)
# In an object store, folders need no making, and a file appears only once it is whole.
_FILE_SERVERS = ("ftp", "sftp", "ssh", "smb", "hdfs", "arrow_hdfs", "webhdfs")
# Kept for good: a forked worker that freed its parent's would close the parent's sockets.
_systems: dict[tuple[int, Url], Any] = {}


def file_system(location: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    import fsspec

    url = Url.of(location)
    host = "" if url.inner else url.address.partition("/")[0]
    key = (os.getpid(), url._replace(address=host))
    if key not in _systems:
        _systems[key] = fsspec.core.url_to_fs(location)[0]
    own_part = url._replace(scheme=f"{url.protocol}://", inner="")
    return _systems[key], _systems[key]._strip_protocol(str(own_part))


def forget_listings() -> None:
    for (process, _), system in list(_systems.items()):
        if process == os.getpid():
            system.invalidate_cache()


def takes_threads(location: str) -> bool:
    return Url.of(location).protocol in _THREAD_SAFE


def may_mix_versions(location: str) -> bool:
    """Whether a file that is replaced during a read goes unnoticed. S3 and the web refuse."""
    return is_remote(location) and not is_http(location) and Url.of(location).protocol not in _S3


def _ask(location: str, call: Callable[[Any, str], T], *, fresh: bool = True) -> T:
    if is_http(location):
        raise FileError(f"Cannot write {location} to a web server. Write to a path or a store.")

    def attempt() -> T:
        system, path = file_system(location)
        if fresh:
            system.invalidate_cache()  # other tasks write here too
        return call(system, path)

    return retried(attempt)


def status(location: str, *, fresh: bool) -> Status:
    def info(system: Any, path: str) -> Any:
        if Url.of(location).protocol == "hf":  # it lists a folder, and sits out a rate limit
            return system.info(path)
        try:
            return in_time(lambda: system.info(path))
        except PermissionError:
            # S3 says so of any absent key, if the user may list only a part of the bucket.
            infos = system.ls(path, detail=True)
            return next((each for each in infos if each["name"] == path), {"type": "directory"})

    return _status_of(_ask(location, info, fresh=fresh))


def _status_of(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory" or info["name"].endswith("/"):
        return FOLDER
    return Status(info["size"], stamp_in(info), info["size"] is not None)


def listed(folder: str, *, fresh: bool) -> Listed:
    infos = _ask(folder, lambda system, path: system.ls(path, detail=True), fresh=fresh)
    start, found = posixpath.join(file_system(folder)[1], ""), Listed()
    for info in infos:
        path = info["name"].rstrip("/")
        # A file lists itself, and so does an empty object that stands for the folder.
        if path.startswith(start) and found.get(name := path.removeprefix(start)) != FOLDER:
            found[name] = _status_of(info)
    return found


def read(location: str, start: int, stop: int | None) -> bytes:
    return bytes(_ask(location, lambda system, path: system.cat_file(path, start=start, end=stop)))


def put(location: str, upload: Callable[[Any, str], object]) -> None:
    """`upload` is given a file system and a path. The file appears whole."""

    def put_on_file_server(system: Any, path: str) -> None:
        folder, name = posixpath.split(path)
        partial = posixpath.join(folder, f".{name}.{secrets.token_hex(4)}.partial")
        system.makedirs(folder, exist_ok=True)
        upload(system, partial)
        system.mv(partial, path)

    _ask(location, put_on_file_server if Url.of(location).protocol in _FILE_SERVERS else upload)


def remove(location: str) -> None:
    def remove_file(system: Any, path: str) -> None:
        if Url.of(location).protocol in _FILE_SERVERS:
            system.info(path)  # for its FileNotFoundError: deleting gives the server's own errors
        system.rm_file(path)

    _ask(location, remove_file)


class StoreFile(RemoteFile):
    """A file that is read by ranges, which grow for as long as it is read in order."""

    def __init__(self, location: str, known: Status | None) -> None:
        self._location = location
        self._file: Any = None
        self._last_end, self._next_bytes = 0, _LEAST_REQUEST_BYTES
        super().__init__(known or status(location, fresh=True))

    def _fetch(self, wanted: int) -> bytes:
        start, size = self._position, max(min(wanted, _MOST_REQUEST_BYTES), _LEAST_REQUEST_BYTES)
        if start == self._last_end:
            size = self._next_bytes
        # After a failure, start small and with another file: a slow line looks like a stall.
        file, self._file = self._file, None
        self._last_end, self._next_bytes = start, _LEAST_REQUEST_BYTES
        if file is None:
            file = in_time(self._open)

        def read() -> bytes:
            file.seek(start)
            return bytes(file.read(size))

        content = in_time(read)
        self._file, self._last_end = file, start + len(content)
        self._next_bytes = min(2 * size, _MOST_REQUEST_BYTES)
        return content

    def _open(self) -> Any:
        system, path = file_system(self._location)
        system.invalidate_cache(path)
        file = system.open(path, "rb", cache_type="none")
        if details := getattr(file, "details", None):
            self._check_unchanged(_status_of(details))
        return file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
