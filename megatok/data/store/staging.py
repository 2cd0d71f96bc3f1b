"""Output on its way: local files that are only appended to, until they get their names."""

import fcntl
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from megatok.data.store.indexed import Section
from megatok.data.store.names import SUFFIXES
from megatok.errors import FileError, RunError
from megatok.io import storage
from megatok.io.urls import without_secrets

SPOOL_SUFFIX = ".spool"


class Spool:
    """A file that is only appended to, with a running checksum.

    If it `resumes`, what an earlier run left in it is there to `keep`, until `cut` drops the rest.
    """

    def __init__(self, path: Path, *, resumes: bool = False) -> None:
        self.path, self.size = path, 0
        self._file, self._digest = path.open("ab"), xxhash.xxh3_128()
        if not resumes:
            self.cut()

    def ahead(self, dtype: DTypeLike, count: int) -> Section:
        """The next items of those that an earlier run left."""
        section = Section(str(self.path), np.dtype(dtype), self.size, count)
        if section.end > self.path.stat().st_size:
            raise FileError(f"{self.path} is cut short.")
        return section

    def keep(self, count: int) -> None:
        for block in storage.blocks(str(self.path), self.size, self.size + count):
            self._digest.update(block)
        self.size += count

    def cut(self) -> None:
        # ext4 takes a file that is cut to nothing for a replacement, and hurries it to the disk.
        if self._file.seek(0, os.SEEK_END) != self.size:
            self._file.truncate(self.size)

    def append(self, content: bytes | memoryview | NDArray[Any]) -> None:
        buffer = content.data if isinstance(content, np.ndarray) else content
        self.size += self._file.write(buffer)
        self._digest.update(buffer)

    def flush(self) -> None:
        self._file.flush()

    def checksum(self) -> str:
        return self._digest.hexdigest()

    def blocks(self) -> Iterator[bytes]:
        self._file.flush()
        return storage.blocks(str(self.path), 0, self.size)

    def lines(self) -> Iterator[bytes]:
        self._file.flush()
        return storage.lines(str(self.path))

    def section(self, dtype: type[np.generic]) -> Section:
        self._file.flush()
        return Section(str(self.path), np.dtype(dtype), 0, self.size // np.dtype(dtype).itemsize)

    def check_alone(self) -> None:
        """Raise if another process has written to this file, or replaced it."""
        self._file.flush()
        ours = os.fstat(self._file.fileno())
        if ours.st_size != self.size or not os.path.samestat(ours, self.path.stat()):
            raise RunError(
                f"Another run has written to {self.path.parent}, so nothing was published. "
                "Wait for it, or choose another output."
            )

    def write_back(self) -> None:
        """Send it on its way to the disk, without waiting for that."""
        self._file.flush()
        if sys.platform == "linux":  # or terabytes of output would churn through the page cache
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.write_back()

    def close(self) -> None:
        with suppress(OSError):  # if the disk is full, the error under way says so
            self._file.close()


Files = Mapping[str, Spool | None]
"""What to publish, by location. A file that maps to None must not be there afterwards."""


class Staging:
    """A local folder of spools. If it is `durable`, what it publishes survives a power cut."""

    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        self.folder, self._durable = folder, durable
        self._spools: dict[str, Spool] = {}

    def spool(self, name: str, *, resumes: bool = False) -> Spool:
        if name not in self._spools:
            self._spools[name] = Spool(self.folder / (name + SPOOL_SUFFIX), resumes=resumes)
        return self._spools[name]

    def publish(self, files: Files) -> None:
        self._settle(files)
        for location in in_order(files):
            if spool := files[location]:
                storage.move(spool.path, location)

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()
        self._spools.clear()

    def _settle(self, files: Files) -> None:
        for spool in filter(None, files.values()):
            spool.check_alone()
            if self._durable:
                spool.sync()


def in_order(locations: Mapping[str, object]) -> list[str]:
    """The order of publishing."""
    return sorted(locations, key=lambda location: SUFFIXES.index(Path(location).suffix))


@contextmanager
def held(folder: Path) -> Iterator[bool]:
    """Locks a folder until the block or the process ends. Gives False if another has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_ours = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # also where the file system has no locks, and so cannot tell
            is_ours = False
        yield is_ours
    finally:
        os.close(descriptor)


@contextmanager
def writing_to(output: str) -> Iterator[None]:
    """Reports a full or forbidden disk under the name that the user gave."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        at = f" ({error.filename})" if error.filename else ""
        raise FileError(
            f"Cannot write under {without_secrets(output)}: {error.strerror}{at}. Once there is "
            "room and access, the same command goes on from where it got to."
        ) from error
