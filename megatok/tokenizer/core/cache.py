"""What was worked out about a tokenizer, kept on disk so that the next start need not repeat it.

An entry is named after all that decides it, our own code included, so none is ever out of date. One
that is missing, damaged or cannot be written only costs time.
"""

import importlib.metadata
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import xxhash

from megatok.errors import FileError
from megatok.io.files import cache_folder, write_atomically

T = TypeVar("T")

MAX_CACHE_BYTES = 2 << 30
_FEWEST_BYTES_WORTH_KEEPING = 100_000  # a smaller vocabulary is worked out in a few milliseconds
_CHECKSUM_BYTES = 16
_LOCK_SECONDS = 600
_DECIDING_CODE = ("**/*.py", "**/*.json", "**/*.jinja")


class Entry(Generic[T]):
    """The place of a value of type `shape`, which `facts` decide. msgspec must know their types."""

    def __init__(self, kind: str, shape: Any, *facts: object) -> None:
        key = msgspec.msgpack.encode([_code_digest(), *facts], order="deterministic")
        self.path = cache_folder() / "derived" / f"{kind}-{xxhash.xxh3_128_hexdigest(key)}"
        self._shape, self._is_large = shape, len(key) >= _FEWEST_BYTES_WORTH_KEEPING

    def read(self) -> T | None:
        try:
            stored = memoryview(self.path.read_bytes())
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != xxhash.xxh3_128_digest(content):
            return None
        with suppress(OSError):
            os.utime(self.path)  # so that what is in use is the last to be dropped
        value: T = msgspec.msgpack.decode(content, type=self._shape)
        return value

    def write(self, value: T) -> None:
        content = msgspec.msgpack.encode(value)
        with suppress(FileError, OSError):
            with write_atomically(self.path) as file:
                file.write(xxhash.xxh3_128_digest(content) + content)
            _drop_oldest(self.path.parent)

    def get(self, make: Callable[[], T]) -> T:
        """The stored value, or else that of `make`, which is kept if the facts are large."""
        if not self._is_large:
            return make()
        value = self.read()
        if value is None:
            value = make()
            self.write(value)
        return value

    def locked(self) -> AbstractContextManager[object]:
        """For work so long that other processes had better wait for its result."""
        from filelock import FileLock

        lock = FileLock(f"{self.path}.lock", timeout=_LOCK_SECONDS, fallback_to_soft=False)
        held = ExitStack()
        with suppress(OSError):  # without a lock, each process does the work
            held.enter_context(lock)
        return held


@cache
def installed_version(library: str) -> str | None:
    """It is read without importing the library."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def _code_digest() -> bytes:
    """A version number would not do: a checkout changes under the same one."""
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in _DECIDING_CODE for path in package.glob(pattern))
    return xxhash.xxh3_128_digest(b"".join(path.read_bytes() for path in paths))


def _drop_oldest(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.iterdir()]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
