"""Reading over a network, where a request may fail or stall and is then made again."""

import io
import logging
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from megatok.errors import MegatokError

logger = logging.getLogger("megatok")

T = TypeVar("T")

STALL_SECONDS, PATIENCE_SECONDS = 20.0, 55.0
ATTEMPTS, FIRST_PAUSE_SECONDS = 7, 0.25
_LONGEST_WAIT_SECONDS = 900
_LASTING_ERRORS = (
    MegatokError,
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    MemoryError,
    ValueError,
)
_VERSION_KEYS = "ETag etag generation blob_id mtime modify last_modified Last-Modified"


class Status(NamedTuple):
    size: int | None
    stamp: str
    """Changes when the file does. Empty if the server does not say."""
    has_ranges: bool = True
    is_folder: bool = False


FOLDER = Status(None, "", has_ranges=False, is_folder=True)
Listed = dict[str, Status | None]
"""The names in a folder. A file has None where it takes a request of its own to know more."""


def stamp_in(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS.split() if key in info), "")


def retried(call: Callable[[], T]) -> T:
    """Try again after ever longer pauses, for as long as the failure may be a passing one."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for attempt in range(ATTEMPTS - 1):
        try:
            return call()
        except _LASTING_ERRORS:
            raise
        except Exception as error:  # every file system has errors of its own
            asked = _asked_wait(error)
            if time.monotonic() > deadline or asked > _LONGEST_WAIT_SECONDS:
                raise
        if asked:
            logger.warning("The server asks for a pause. Waiting %d s.", asked)
        deadline += asked
        time.sleep(max(asked, FIRST_PAUSE_SECONDS * 2**attempt))
    return call()


def _asked_wait(error: Exception) -> float:
    """The seconds in a reply's Retry-After, or in the RateLimit that the Hub sends instead."""
    from urllib3 import Retry, exceptions

    headers = getattr(getattr(error, "response", None), "headers", {})
    if used_up := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1]) + 1
    try:
        return Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except exceptions.InvalidHeader:
        return 0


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
