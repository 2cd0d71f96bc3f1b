"""Reading over a network, where a request may fail or stall and is then made again."""

import io
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple, TypeVar

from megatok.errors import MegatokError

T = TypeVar("T")

STALL_SECONDS, PATIENCE_SECONDS = 20.0, 55.0
ATTEMPTS, FIRST_PAUSE_SECONDS = 7, 0.25
_LEAST_REQUEST_BYTES, _MOST_REQUEST_BYTES = 1 << 18, 16 << 20
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_LASTING_ERRORS = (
    MegatokError,
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    ImportError,
    MemoryError,
    ValueError,
)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified")


class Status(NamedTuple):
    size: int | None
    stamp: str
    """Changes when the file does. Empty if the server does not say."""
    has_ranges: bool = True

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Status":
        """From what fsspec tells about a file."""
        return cls(info["size"], _stamp_in(info))


def _stamp_in(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if key in info), "")


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    return _file_system(url, os.getpid())


@cache
def _file_system(url: str, process: int) -> tuple[Any, str]:
    """Kept for good: a forked worker that freed its parent's would close the parent's sockets."""
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    return system, path


def retried(call: Callable[[], T]) -> T:
    """Try again after ever longer pauses, for as long as the failure may be a passing one."""
    started = time.monotonic()
    for attempt in range(ATTEMPTS - 1):
        try:
            return call()
        except _LASTING_ERRORS:
            raise
        except Exception:  # every file system has errors of its own
            if time.monotonic() - started > PATIENCE_SECONDS:
                raise
        time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
    return call()


def in_time(call: Callable[[], T]) -> T:
    """fsspec has no time-out that all its file systems share, so a stalled call is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(STALL_SECONDS)
    if not outcome.done():
        raise TimeoutError(f"the server gave no answer for {STALL_SECONDS:g} s")
    return outcome.result()


class RemoteFile(io.RawIOBase):
    """A file that goes on from where it was when its connection fails."""

    def __init__(self, status: Status) -> None:
        self._status, self._position = status, 0
        self._ahead = memoryview(b"")

    @abstractmethod
    def _fetch(self, wanted: int) -> bytes:
        """The next bytes, which may be more or fewer than `wanted`."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._status.size or 0}
        if (position := bases[whence] + offset) != self._position:
            self._position, self._ahead = position, memoryview(b"")
        return position

    def readinto(self, buffer: Any) -> int:
        if self._status.size is not None and self._position >= self._status.size:
            return 0
        if not self._ahead:
            self._ahead = memoryview(retried(lambda: self._fetch(len(buffer))))
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        return count

    def _check_unchanged(self, found: Status) -> None:
        known = self._status
        is_restamped = found.stamp and known.stamp and found.stamp != known.stamp
        if is_restamped or found.size != known.size:
            raise ValueError("it changed during the run")


class StoreFile(RemoteFile):
    """A file that fsspec reads by ranges, which grow for as long as it is read in order."""

    def __init__(self, url: str, path: str, status: Status) -> None:
        super().__init__(status)
        self._url, self._path = url, path
        self._file: Any = None
        self._last_end, self._next_bytes = 0, _LEAST_REQUEST_BYTES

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
        system, _ = file_system(self._url)
        system.invalidate_cache(self._path)
        file = system.open(self._path, "rb", cache_type="none")
        if details := getattr(file, "details", None):
            self._check_unchanged(Status.of(details))
        return file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


class HttpFile(RemoteFile):
    """One request streams the file from the place last sought. fsspec's needs ranges."""

    def __init__(self, url: str, status: Status) -> None:
        super().__init__(status)
        self._url = url
        self._reply: Any = None
        self._reply_position = 0

    def _fetch(self, wanted: int) -> bytes:
        try:
            if self._reply is None or self._reply_position != self._position:
                self._connect()
            return self._receive(wanted)
        except BaseException:
            self._disconnect()
            raise

    def _connect(self) -> None:
        self._disconnect()
        self._reply = _get(self._url, f"{self._position}-")
        found = _status_in(self._reply)
        self._check_unchanged(found)
        self._reply_position = self._position if found.has_ranges else 0
        while self._reply_position < self._position:
            if not self._receive(min(self._position - self._reply_position, _MOST_REQUEST_BYTES)):
                raise ConnectionError("the server sent less than before")

    def _receive(self, wanted: int) -> bytes:
        from urllib3.exceptions import HTTPError

        try:
            content: bytes = self._reply.raw.read(wanted)
        except HTTPError as error:
            raise ConnectionError(f"the answer stalled or broke off ({error})") from None
        if not content and self._status.size is not None:
            raise ConnectionError("the answer broke off")
        self._reply_position += len(content)
        return content

    def _disconnect(self) -> None:
        if self._reply is not None:
            self._reply.close()
        self._reply = None

    def close(self) -> None:
        self._disconnect()
        super().close()


def http_status(url: str) -> Status:
    """Asked with GET, since a signed URL allows no other method."""
    with retried(lambda: _get(url, "0-0")) as reply:
        return _status_in(reply)


def _get(url: str, byte_range: str) -> Any:
    import fsspec.config
    import requests

    configured = fsspec.config.conf.get(url.partition(":")[0], {}).get("headers", {})
    headers = {**configured, "Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
    try:
        reply = requests.get(url, headers=headers, stream=True, timeout=STALL_SECONDS)
    except (requests.ConnectionError, requests.Timeout) as error:
        raise ConnectionError(re.sub(r"\?\S*", "", str(error))) from None  # a query may be secret
    if reply.ok or reply.status_code == 416:  # an empty file has no byte to give
        return reply
    reply.close()
    answer = f"the server answers {reply.status_code} {reply.reason}"
    if reply.status_code in _RETRIED_STATUSES:
        raise ConnectionError(answer)
    raise FileNotFoundError(answer) if reply.status_code == 404 else PermissionError(answer)


def _status_in(reply: Any) -> Status:
    stamp = _stamp_in(reply.headers)
    if reply.status_code == 416:
        return Status(0, stamp)
    has_ranges = reply.status_code == 206
    size = reply.headers.get("Content-Range" if has_ranges else "Content-Length", "")
    size = size.rpartition("/")[2]
    return Status(int(size) if size.isdigit() else None, stamp, has_ranges)
