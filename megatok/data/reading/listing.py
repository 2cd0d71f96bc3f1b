"""Which files the inputs stand for: paths, folders, globs, URLs and standard input."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from megatok.data.reading.data_files import ARCHIVE_SUFFIXES, data_files
from megatok.data.reading.input_files import STDIN, InputFile
from megatok.data.reading.trees import LISTING_THREADS, Disk, Site, Store, Tree, http_file
from megatok.errors import ConfigError, FileError, MegatokError, first_line
from megatok.io.urls import is_http, is_remote, without_secrets

logger = logging.getLogger("megatok")

_GivenInput = str | os.PathLike[str] | InputFile
Inputs = _GivenInput | Iterable[_GivenInput]

_THREAD_SAFE_URLS = ("s3://", "gs://", "gcs://", "az://", "abfs://", "http://", "https://")
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?![a-z])")


def find_inputs(inputs: Inputs, *, input_format: str = "auto") -> list[InputFile]:
    """The inputs in the order given, and the files of each folder or glob in sorted order."""
    given = [inputs] if isinstance(inputs, str | os.PathLike | InputFile) else list(inputs)
    if not given or "" in given:  # an unset shell variable would stand for the current folder
        raise ConfigError("No input is given. Name a file, a folder, a glob, a URL or '-'.")
    expand = partial(_files_of, input_format=input_format)
    if len(given) > 1 and all(str(each).startswith(_THREAD_SAFE_URLS) for each in given):
        with ThreadPoolExecutor(LISTING_THREADS) as pool:  # each takes a round trip
            groups = list(pool.map(expand, given))
    else:
        groups = list(map(expand, given))
    files = [file for group in groups for file in group]
    _warn_of_repeats(files)
    if empty := [str(file) for file in files if file.size == 0]:
        logger.warning("%d input file(s) are empty, such as %r.", len(empty), empty[0])
    return files


def _files_of(given: _GivenInput, *, input_format: str) -> list[InputFile]:
    if isinstance(given, InputFile):
        return [given]
    name = os.fspath(given)
    if name == STDIN:
        return [InputFile(STDIN, None, has_ranges=False)]
    try:
        files = _expand(name, input_format)
    except MegatokError:
        raise
    except Exception as error:  # among them fsspec's, which names the package that a URL needs
        raise FileError(f"Cannot list {without_secrets(name)}: {first_line(error)}") from error
    if not files:
        raise FileError(
            f"There is no input file at {without_secrets(name)}. Check the path or pattern."
        )
    _warn_of_mixed_splits(name, files)
    return files


def _expand(name: str, input_format: str) -> list[InputFile]:
    address = name.partition("?")[0]
    if is_http(name) and "*" not in address and not address.endswith("/"):
        return [http_file(name)]
    tree, folder, pattern = _locate(name)
    paths: list[str] = []
    for match in tree.matches(folder, pattern):
        paths += data_files(tree, match, input_format) if tree.is_folder(match) else [match]
    return [tree.file(path) for path in dict.fromkeys(paths)]  # ** matches a folder and its files


def _locate(name: str) -> tuple[Tree, str, str]:
    """The file system, a folder that is taken as it is, and the pattern below it."""
    name = name if "::" in name else name.removeprefix("file://")
    if not is_remote(name):
        path = Path(name).expanduser()
        return Disk(), path.anchor or str(Path.cwd()), "/".join(path.relative_to(path.anchor).parts)
    if is_http(name):
        scheme, _, host, pattern = name.split("/", 3)
        return Site(name), f"{scheme}//{host}", pattern.rstrip("/")
    store = Store(name)
    return store, "/" if store.path.startswith("/") else "", store.path.strip("/")


def _warn_of_repeats(files: Sequence[InputFile]) -> None:
    """Overlapping patterns, a link and its target, or a file and its archive. It may be meant."""
    seen: dict[str, int] = {}
    repeats = []
    for number, file in enumerate(files):
        name = file.location if file.is_remote else os.path.realpath(file.location)
        name = name.rpartition(".")[0] if name.lower().endswith(ARCHIVE_SUFFIXES) else name
        if seen.setdefault(name, number) != number:
            repeats.append((str(files[seen[name]]), str(file)))
    if repeats:
        logger.warning(
            "%d input file(s) seem to repeat another, as with %r and %r. All are read.",
            len(repeats),
            *repeats[0],
        )


def _warn_of_mixed_splits(name: str, files: Sequence[InputFile]) -> None:
    paths = [str(file) for file in files]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    examples: dict[bool, str] = {}
    for path in paths:
        if split := _SPLIT.search(path[shared:].lower()):
            examples.setdefault(split[0].startswith("train"), path[shared:])
    if len(examples) > 1:
        logger.warning(
            "%s seems to hold several splits, such as %r and %r. All are read. To keep them "
            "apart, name one split's files with a glob.",
            without_secrets(name),
            examples[True],
            examples[False],
        )
