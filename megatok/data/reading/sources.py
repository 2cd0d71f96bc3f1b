"""Which files the inputs stand for: paths, folders, globs, fsspec URLs and standard input."""

import glob
import logging
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from megatok.data.store.manifest import is_manifest
from megatok.errors import ConfigError, FileError, MegatokError, RunError, first_line

logger = logging.getLogger("megatok")

STDIN = "-"
WORK_SUFFIX = ".partial"
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", *TEXT_SUFFIXES)
ARCHIVE_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_READ_AHEAD_BYTES = 16 << 20
_URL_SECRETS = re.compile(r"(?<=://)[^/@]*:[^/@]*@|\?.*")
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified")

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Source:
    location: str
    size: int | None
    """None for a pipe, which can be read only once."""
    stamp: str = ""
    """Changes when the file does."""
    remote: tuple[str, str] | None = None
    """The URL that led to it, and its path there. fsspec lists files without their host."""

    def __str__(self) -> str:
        return "standard input" if self.location == STDIN else without_secrets(self.location)

    @contextmanager
    def open(self, read_ahead: int = _READ_AHEAD_BYTES) -> Iterator[BinaryIO]:
        """The raw file. Whatever fails while it is open is reported under its name."""
        try:
            if self.location == STDIN:
                yield sys.stdin.buffer
            elif self.remote:
                url, path = self.remote
                system, _ = _file_system(url)  # held, since some close their files when freed
                with system.open(path, "rb", block_size=read_ahead) as file:
                    self.check_size(getattr(file, "size", None))
                    yield file
            else:
                with Path(self.location).open("rb") as file:
                    self.check_size(os.fstat(file.fileno()).st_size)
                    yield file
        except MegatokError:
            raise
        except MemoryError:
            raise RunError(f"Memory ran out while reading {self}. Lower --workers.") from None
        except Exception as error:  # every decompressor and file system has errors of its own
            raise FileError(
                f"Cannot read {self}: {first_line(error)} If it is cut short or corrupt, copy it "
                "again: part of a file is never used."
            ) from error

    def check_size(self, found: int | None) -> None:
        if self.size and found not in (None, self.size):
            raise FileError(
                f"{self} had {self.size:,} bytes, and now gives {found:,}. It changed during the "
                "run, or this machine has another copy. Start the run again."
            )

    def changed(self) -> bool:
        if self.size is None:
            return False
        now = _expand(*self.remote) if self.remote else _expand(self.location)
        return [(each.size, each.stamp) for each in now] != [(self.size, self.stamp)]


def without_secrets(location: str) -> str:
    """Without the password or signature that a URL may hold."""
    return _URL_SECRETS.sub("", location) if _is_remote(location) else location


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
            raise FileError(
                f"There is no input file at {without_secrets(name)}. Check the path or pattern."
            )
        sources += found
    _warn_of_repeats(sources)
    if empty := [str(source) for source in sources if source.size == 0]:
        logger.warning("%d input file(s) are empty, such as %r.", len(empty), empty[0])
    return sources


def _warn_of_repeats(sources: list[Source]) -> None:
    """Overlapping patterns, a link and its target, or a file and its archive. It may be meant."""
    seen: dict[str, Source] = {}
    repeats = []
    for source in sources:
        name = source.location if source.remote else os.path.realpath(source.location)
        name = name.rpartition(".")[0] if name.lower().endswith(ARCHIVE_SUFFIXES) else name
        if seen.setdefault(name, source) is not source:
            repeats.append((str(seen[name]), str(source)))
    if repeats:
        logger.warning(
            "%d input file(s) seem to repeat another, as with %r and %r. All are read.",
            len(repeats),
            *repeats[0],
        )


def _is_remote(location: str) -> bool:
    return "://" in location


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    return system, path


def _expand(name: str, path: str | None = None) -> list[Source]:
    """`path` takes the place of a URL's own."""
    if name == STDIN:
        return [Source(STDIN, None)]
    try:
        return _expand_remote(name, path) if _is_remote(name) else _expand_local(name)
    except Exception as error:  # among them fsspec's, which names the package that a URL needs
        raise FileError(f"Cannot list {without_secrets(name)}: {first_line(error)}") from error


def _expand_local(name: str) -> list[Source]:
    path = Path(name).expanduser()
    matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    files: list[str] = []
    for match in (Path(match).absolute() for match in matches):
        if match.is_dir():
            files += _corpus_files(str(match), list(_files_under(match)), open)
        else:
            files.append(str(match))
    sources = []
    for file in dict.fromkeys(files):  # `**` matches a folder and also the files in it
        status = Path(file).stat()
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        sources.append(Source(file, size, f"{status.st_mtime_ns} {status.st_ctime_ns}"))
    return sources


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Follows links, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if not entry.is_dir():
            yield entry.path
        elif not _is_hidden_folder(entry.name):
            yield from _files_under(Path(entry.path), (*above, real))


def _expand_remote(url: str, path: str | None) -> list[Source]:
    system, named = _file_system(url)
    path = path or named
    system.invalidate_cache()

    def under(folder: str) -> dict[str, Any]:
        listed = system.find(folder, detail=True)
        files = [name for name in listed if name != folder and not name.endswith("/")]
        return {name: listed[name] for name in _corpus_files(folder, files, system.open)}

    def at(name: str, info: dict[str, Any]) -> dict[str, Any]:
        if info["type"] == "directory" or name.endswith("/"):
            return under(name.rstrip("/"))
        # In an object store, an empty object may stand for the folder of the same name.
        return (info["size"] == 0 and under(name)) or {name: info}

    found = {}
    if not path.endswith("/") and system.isfile(path):
        found = at(path, system.info(path))
    elif system.isdir(path):
        found = under(path.rstrip("/"))
    else:
        for name, info in sorted(system.glob(path, detail=True).items()):
            found |= at(name, info)
    return [
        Source(
            url if name == named else system.unstrip_protocol(name),
            info["size"],
            next((str(info[key]) for key in _VERSION_KEYS if key in info), ""),
            (url, name),
        )
        for name, info in found.items()
    ]


def _corpus_files(folder: str, files: list[str], opener: Callable[[str, str], Any]) -> list[str]:
    """A folder's files without those that lie beside a corpus, such as its README."""
    present = set(files)

    def is_output(file: str) -> bool:
        stem, _, suffix = file.rpartition(".")
        if f"{stem}.idx" not in present or suffix != "json":
            return f"{stem}.idx" in present and suffix in ("bin", "idx", "skipped")
        with opener(file, "rb") as content:  # a corpus may share its name with an index
            return is_manifest(content)

    visible = sorted(f for f in files if not _is_hidden(f[len(folder) :]) and not is_output(f))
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


def _is_hidden(relative: str) -> bool:
    """Dot files, the markers that Spark leaves, and our own unfinished work."""
    *folders, name = PurePosixPath(relative).parts
    markers = (".", "_SUCCESS", "_metadata", "_common_metadata")
    return name.startswith(markers) or any(map(_is_hidden_folder, folders))


def _is_hidden_folder(name: str) -> bool:
    return name.startswith(".") or name.endswith(WORK_SUFFIX)
