"""Which files the inputs stand for: paths, folders, globs, fsspec URLs and standard input."""

import glob
import logging
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from megatok.errors import ConfigError, FileError, MegatokError
from megatok.files import first_line

logger = logging.getLogger("megatok")

STDIN = "-"
WORK_SUFFIX = ".partial"
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", *TEXT_SUFFIXES)
ARCHIVE_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Source:
    location: str
    size: int | None
    """None for a pipe, which can be read only once."""
    stamp: str = ""
    """Changes when the file does."""

    def __str__(self) -> str:
        return "standard input" if self.location == STDIN else self.location

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The raw file. Whatever fails while it is open is reported under its name."""
        try:
            if self.location == STDIN:
                yield sys.stdin.buffer
            elif _is_remote(self.location):
                system, path = _file_system(self.location)
                with system.open(path, "rb") as file:
                    yield file
            else:
                with Path(self.location).open("rb") as file:
                    yield file
        except (MegatokError, MemoryError):
            raise
        except Exception as error:  # every decompressor and file system has errors of its own
            raise FileError(
                f"Cannot read {self}: {first_line(error)} If it is cut short or corrupt, copy it "
                "again: part of a file is never used."
            ) from error

    def changed(self) -> bool:
        return self.size is not None and _expand(self.location) != [self]


def data_suffix(location: str) -> str:
    """A file's suffix, under that of its compression."""
    path = PurePosixPath(location.lower())
    return (path.with_suffix("") if path.suffix in ARCHIVE_SUFFIXES else path).suffix


def find_sources(inputs: Inputs) -> list[Source]:
    """The inputs in the order given, and the files of each folder or glob in sorted order."""
    names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not names:
        raise ConfigError("No input is given. Name a file, a folder, a glob, a URL or '-'.")
    sources = []
    for name in (os.fspath(name) for name in names):
        if not (found := _expand(name)):
            raise FileError(f"There is no input file at {name}. Check the path or pattern.")
        sources += found
    return sources


def _is_remote(location: str) -> bool:
    return "://" in location


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    return system, path


def _expand(name: str) -> list[Source]:
    if name == STDIN:
        return [Source(STDIN, None)]
    try:
        return _expand_remote(name) if _is_remote(name) else _expand_local(name)
    except Exception as error:  # among them fsspec's, which names the package that a URL needs
        raise FileError(f"Cannot list {name}: {first_line(error)}") from error


def _expand_local(name: str) -> list[Source]:
    def fail(error: OSError) -> None:  # os.walk would pass over an unreadable folder
        raise error

    path = Path(name).expanduser().absolute()
    matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    files: list[str] = []
    for match in matches:
        if Path(match).is_dir():
            walk = os.walk(match, onerror=fail, followlinks=True)
            files += _corpus_files(
                match, [f"{at}/{file}" for at, _, names in walk for file in names]
            )
        else:
            files.append(match)
    sources = []
    for file in dict.fromkeys(files):  # `**` matches a folder and also the files in it
        status = Path(file).stat()
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        sources.append(Source(file, size, f"{status.st_mtime_ns} {status.st_ctime_ns}"))
    return sources


def _expand_remote(url: str) -> list[Source]:
    system, path = _file_system(url)
    system.invalidate_cache()
    if system.isfile(path):
        found = {path: system.info(path)}
    elif system.isdir(path):
        listed = system.find(path, detail=True)
        found = {name: listed[name] for name in _corpus_files(path.rstrip("/"), list(listed))}
    else:
        found = dict(sorted(system.glob(path, detail=True).items()))
    versions = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified")
    return [
        Source(
            url if name == path else system.unstrip_protocol(name),
            info["size"],
            next((str(info[key]) for key in versions if key in info), ""),
        )
        for name, info in found.items()
        if info["type"] == "file"
    ]


def _corpus_files(folder: str, files: list[str]) -> list[str]:
    """A folder's files without those that lie beside a corpus, such as its README."""
    present = set(files)
    visible = sorted(file for file in files if not _is_hidden(file[len(folder) :], file, present))
    named_as_data = [
        file
        for file in visible
        if data_suffix(file) in _DATA_SUFFIXES or file.lower().endswith(ARCHIVE_SUFFIXES)
    ]
    taken = [
        file
        for file in named_as_data or visible
        if PurePosixPath(file).stem.upper() not in ("README", "LICENSE")
    ]
    if left_out := sorted(set(visible) - set(taken)):
        logger.warning(
            "Leaving out %d file(s) in %s that do not look like data, such as %r. "
            "A glob takes all that it matches.",
            len(left_out),
            folder,
            PurePosixPath(left_out[0]).name,
        )
    return taken


def _is_hidden(relative: str, file: str, present: set[str]) -> bool:
    """Dot files, the markers that Spark leaves, and our own output."""
    *folders, name = PurePosixPath(relative).parts
    stem, _, suffix = file.rpartition(".")
    return (
        name.startswith((".", "_SUCCESS", "_metadata", "_common_metadata"))
        or any(part.startswith(".") or part.endswith(WORK_SUFFIX) for part in folders)
        or (suffix in ("bin", "idx", "json", "skipped") and f"{stem}.idx" in present)
    )
