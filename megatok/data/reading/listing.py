"""Which files the inputs stand for: paths, folders, globs, URLs and standard input."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from functools import partial

from megatok.data.reading.data_files import ARCHIVE_SUFFIXES, data_files
from megatok.data.reading.input_files import STDIN, InputFile, InputTree
from megatok.data.reading.stored.files import (
    StoredFile,
    are_of_pairs,
    is_stored_folder,
    stored_files,
)
from megatok.data.store.names import without_suffix
from megatok.errors import ConfigError, FileError
from megatok.io import storage, stores
from megatok.io.trees import has_wildcard
from megatok.io.urls import normalized, without_secrets
from megatok.secrecy import Url

logger = logging.getLogger("megatok")

_GivenInput = str | os.PathLike[str] | InputFile
Inputs = _GivenInput | Iterable[_GivenInput]

_SPLIT = re.compile(r"(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?![a-z])")


def find_inputs(inputs: Inputs, *, input_format: str = "auto") -> list[InputFile]:
    """The inputs in the order given, and the files of each folder or glob in sorted order."""
    given = [inputs] if isinstance(inputs, str | os.PathLike | InputFile) else list(inputs)
    if not given or "" in given:  # an unset shell variable would stand for the current folder
        raise ConfigError("No input is given. Name a file, a folder, a glob, a URL or '-'.")
    given = _without_siblings(given)
    expand = partial(_files_of, tree=InputTree(), input_format=input_format)
    if all(stores.takes_threads(str(each)) for each in given):  # each takes a round trip
        groups = storage.overlapped(expand, given, at=str(given[0]))
    else:
        groups = list(map(expand, given))
    files = [file for group in groups for file in group]
    _warn_of_repeats(files)
    if empty := [
        str(file) for file in files if file.size == 0 and not isinstance(file, StoredFile)
    ]:
        logger.warning("%d input file(s) are empty, such as %r.", len(empty), empty[0])
    return files


def _without_siblings(given: Sequence[_GivenInput]) -> list[_GivenInput]:
    """A shell expands `out/web*` to several files of each pair, and its .idx stands for all."""
    spelled = set(map(str, given))
    return [
        each
        for each in given
        if str(each).endswith(".idx") or f"{without_suffix(str(each))}.idx" not in spelled
    ]


def _files_of(given: _GivenInput, *, tree: InputTree, input_format: str) -> list[InputFile]:
    if isinstance(given, InputFile):
        return [given]
    name = normalized(given)
    if name == STDIN:
        return [InputFile(STDIN, None, has_ranges=False)]
    locations: list[str] = []
    for match, is_folder in tree.matches(name).items():
        location = storage.absolute(match)
        if is_folder and not has_wildcard(name) and is_stored_folder(location):
            return stored_files(location)
        locations += data_files(tree, location, input_format) if is_folder else [location]
    if not Url.of(name).query and are_of_pairs(locations) and (stored := stored_files(name)):
        return stored
    files = list(map(tree.file, dict.fromkeys(locations)))  # **/* matches a folder and its files
    if not files:
        raise FileError(
            f"There is no input file at {without_secrets(name)}. Check the path or pattern."
        )
    _warn_of_mixed_splits(name, files)
    return files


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
