"""An input file, wherever it lies, and the share of it that one worker reads."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import xxhash

from megatok.errors import FileError, MegatokError, RecordError, RunError
from megatok.io import hub, storage, stores
from megatok.io.remote import Status
from megatok.io.trees import Tree
from megatok.io.urls import cause_of, is_remote, public_name

STDIN = "-"
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 12
_CHECKSUM_STEP_BYTES = 1 << 18  # few enough to stay in the processor's cache


@dataclass(frozen=True)
class InputFile:
    location: str
    size: int | None
    """None for a pipe, which can be read only once."""
    stamp: str = ""
    """Changes when the file does. Empty where the file system cannot tell."""
    has_ranges: bool = True
    """Whether it can be read from the middle without reading all that comes before."""
    pinned_url: str | None = None
    """For a file on the Hub, the web address at which this version of it stays."""

    def __str__(self) -> str:
        return "standard input" if self.location == STDIN else public_name(self.location)

    def __repr__(self) -> str:
        return f"InputFile({str(self)!r})"

    @property
    def name(self) -> str:
        """The last step of its path."""
        return storage.split(self.location)[1]

    @property
    def is_remote(self) -> bool:
        return is_remote(self.location)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The raw file. Whatever fails while it is open is reported under its name."""
        try:
            if self.location == STDIN:
                yield sys.stdin.buffer
                return
            with self._open() as file:
                if not self.is_remote:
                    self.check_size(os.fstat(file.fileno()).st_size)
                yield file
            if stores.may_mix_versions(self.location) and self.changed():
                raise ValueError("it changed during the run")
        except MegatokError:
            raise
        except MemoryError:
            raise RunError(f"Memory ran out while reading {self}. Lower --workers.") from None
        except (ConnectionError, TimeoutError) as error:
            raise FileError(
                f"Cannot fetch {self}, after several tries: {cause_of(error, self.location)} Run "
                "the same command again once the server answers."
            ) from None
        except Exception as error:  # every decompressor and file system has errors of its own
            raise FileError(
                f"Cannot read {self}: {cause_of(error, self.location)} If it is cut short or "
                "corrupt, copy it again: part of a file is never used."
            ) from None

    def read(self, limit: int) -> bytes:
        """The content of a file that is expected to be small."""
        with self.open() as file:
            content = file.read(min(limit, self.size or limit) + 1)
        if len(content) > limit:
            raise FileError(f"{self} is over {limit:,} bytes. Is it the right file?")
        return content

    def _open(self) -> BinaryIO:
        if self.pinned_url:
            return hub.open_pinned(self.pinned_url, self.size)
        return storage.open_file(self.location, Status(self.size, self.stamp, self.has_ranges))

    def check_size(self, found: int) -> None:
        if self.size and found != self.size:
            raise FileError(
                f"{self} had {self.size:,} bytes, and now gives {found:,}. It changed during the "
                "run, or this machine has another copy. Start the run again."
            )

    def changed(self) -> bool:
        """Whether it is another file, or none, since it was listed."""
        if self.size is None or self.pinned_url:
            return False
        found = storage.status(self.location)
        return found is None or (found.size, found.stamp) != (self.size, self.stamp)

    def checksum(self, part: range) -> str:
        """Stands for the content of those bytes. A server's stamp does, with no second download."""
        if self.is_remote:
            return self.stamp
        steps = part[::_CHECKSUM_STEP_BYTES]
        return self._hash([(at, min(_CHECKSUM_STEP_BYTES, part.stop - at)) for at in steps])

    def sample_checksum(self) -> str:
        """Of places spread over the file: a quick way to tell that two copies differ."""
        size = self.size or 0
        if size <= _SAMPLES * _SAMPLE_BYTES or not self.has_ranges:
            return self._hash([(0, _SAMPLES * _SAMPLE_BYTES)])
        starts = (number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for number in range(_SAMPLES))
        return self._hash([(start, _SAMPLE_BYTES) for start in starts])

    def _hash(self, starts_and_sizes: list[tuple[int, int]]) -> str:
        digest = xxhash.xxh3_64(seed=self.size or 0)
        with self.open() as file:
            for start, size in starts_and_sizes:
                file.seek(start)
                digest.update(file.read(size))
        return digest.hexdigest()


class InputTree(Tree):
    def __init__(self) -> None:
        super().__init__()
        self._commits = hub.Commits()

    def file(self, location: str) -> InputFile:
        with storage.failure_to("read", location):
            if (found := self.status(location)) is None:
                raise FileNotFoundError("there is no such file")
            has_ranges = found.has_ranges and found.size is not None
            pinned_url = self._commits.pinned_url(location)
        return InputFile(location, found.size, found.stamp, has_ranges, pinned_url)


ParseFiles = Callable[..., Sequence[dict[str, Any] | RecordError | None]]


@dataclass(frozen=True, kw_only=True, repr=False)
class Bundle(InputFile):
    """Small files that make records together, such as a motion clip's captions and its codes."""

    files: tuple[InputFile, ...]
    parse: ParseFiles
    """Given each file's content, gives an entry for each line of the first. None is a blank one."""

    def changed(self) -> bool:
        return any(file.changed() for file in self.files)

    def checksum(self, part: range) -> str:
        return " ".join(file.checksum(range(file.size or 0)) for file in self.files)

    def sample_checksum(self) -> str:
        return " ".join(file.sample_checksum() for file in self.files)


def bundle(files: Sequence[InputFile], parse: ParseFiles) -> Bundle:
    stamps = [file.stamp for file in files]
    size, stamp = sum(file.size or 0 for file in files), " ".join(stamps) if all(stamps) else ""
    return Bundle(files[0].location, size, stamp, files=tuple(files), parse=parse)


class Share(NamedTuple):
    """A range of a file's bytes. Ranges that cover a file hold each of its records once.

    A line belongs to the share in which it starts. A Parquet row group, and a file that can be
    read only from its start, belong to the share that holds their middle.
    """

    file: InputFile
    bytes: range

    @classmethod
    def whole(cls, file: InputFile) -> "Share":
        return cls(file, range(file.size or 1))  # an empty text file is a document too

    @property
    def holds_middle(self) -> bool:
        return (self.file.size or 0) // 2 in self.bytes

    def checksum(self) -> str:
        return self.file.checksum(self.bytes)
