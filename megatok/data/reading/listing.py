"""Which files the inputs stand for: paths, folders, globs, URLs and standard input."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial

from megatok.data.reading.data_files import data_files
from megatok.data.reading.file_names import Splits, stem_and_format, without_compression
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
    identities = {file.location: _identity(file) for file in files}
    _check_overlaps(given, groups, identities)
    _warn_of_repeats(files, identities)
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
    if has_wildcard(name):
        _check_glob(without_secrets(name), [str(file) for file in files])
    return files


def _check_overlaps(
    given: Sequence[_GivenInput], groups: Sequence[list[InputFile]], identities: dict[str, str]
) -> None:
    """To read a file twice, a user names it outright, or repeats its folder or glob."""
    seen: dict[str, tuple[str, InputFile, bool]] = {}
    for name, files in dict(zip(map(str, given), groups, strict=True)).items():
        is_outright = len(files) == 1 and files[0].name == storage.split(name)[1]
        for file in files:
            found = (name, file, is_outright)
            first_name, first, was_outright = seen.setdefault(identities[file.location], found)
            is_meant = is_outright or was_outright or (first_name == name and has_wildcard(name))
            if first is not file and file.size != 0 and not is_meant:
                raise FileError(
                    f"The inputs overlap: {first}, from {without_secrets(first_name)}, is {file}, "
                    f"from {without_secrets(name)}. Leave one out. To read files again, name each "
                    "of them, or give the very same input twice."
                )


def _identity(file: InputFile) -> str:
    return file.location if file.is_remote else os.path.realpath(file.location)


def _warn_of_repeats(files: Sequence[InputFile], identities: dict[str, str]) -> None:
    """What is named twice, or beside its archive, by a user who probably means it."""
    seen: dict[str, int] = {}
    repeats = []
    for number, file in enumerate(files):
        name = without_compression(identities[file.location])
        if seen.setdefault(name, number) != number:
            repeats.append((str(files[seen[name]]), str(file)))
    if repeats:
        logger.warning(
            "%d input file(s) seem to repeat another, as with %r and %r. All are read.",
            len(repeats),
            *repeats[0],
        )


def _check_glob(glob: str, files: Sequence[str]) -> None:
    """It may take more than was thought. Among texts and code, train.py is no split."""
    records = (file for file in files if stem_and_format(file)[1] not in ("text", None))
    if clash := next(filter(None, map(Splits().clash, records)), None):
        raise FileError(
            f"{glob} takes several splits, such as {clash[0][0]!r} and {clash[1][0]!r}. Give a "
            "glob for each split that you mean, or name the files."
        )
    taken = set(files)
    for file in files:
        if (plain := without_compression(file)) != file and plain in taken:
            raise FileError(
                f"{glob} takes both {plain!r} and its archive {file!r}. End the glob in the "
                "suffix that you mean, or name the files."
            )
