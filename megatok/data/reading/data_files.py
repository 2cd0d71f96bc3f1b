"""Which of a folder's files are the corpus, and which only lie beside it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO

import msgspec

from megatok.data.reading.file_names import OneCorpus, is_accessory, is_marker, stem_and_format
from megatok.data.reading.input_files import InputTree
from megatok.data.store import names
from megatok.data.store.folder import is_plan_or_index
from megatok.data.store.manifest import is_manifest
from megatok.data.store.workspace import MARKER
from megatok.errors import FileError
from megatok.io.storage import join
from megatok.io.urls import without_secrets

logger = logging.getLogger("megatok")

_SAVED_STATE, _SAVED_INFO = "state.json", "dataset_info.json"
_MAX_STATE_BYTES = 64 << 20


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """What `datasets.save_to_disk` writes."""

    files: list[_SavedFile] = msgspec.field(name="_data_files")


def data_files(tree: InputTree, folder: str, input_format: str) -> list[str]:
    """In sorted order. A README and its like are left out, and all else must be one corpus."""
    files = [file for file in tree.files_under(folder) if not is_marker(file)]
    files = _without_our_output(tree, folder, files)
    files = _without_saved_extras(tree, folder, files)
    data = [file for file in files if not is_accessory(file)]
    shown = without_secrets(folder)
    corpus = OneCorpus(shown, input_format, partial(join, shown))
    for file in data:
        corpus.add(file)
    if copies := next(_copies(data), None):
        raise corpus.refusal("the same data twice", *copies)
    if left_out := sorted(set(files) - set(data)):
        logger.warning(
            "Leaving out %d file(s) in %s that are not its data, such as %s.",
            len(left_out),
            shown,
            ", ".join(map(repr, left_out[:5])),
        )
    return [join(folder, file) for file in data]


def _copies(files: list[str]) -> Iterator[tuple[str, str]]:
    """A file beside its archive or its conversion, or a folder beside its tar archive."""
    inside = {folder: file for file in files for folder in _folders_of(file)}
    seen: dict[str, str] = {}
    for file in files:
        stem, named = stem_and_format(file)
        if named == "tar" and stem in inside:
            yield inside[stem], file
        if seen.setdefault(stem, file) != file:
            yield seen[stem], file


def _folders_of(file: str) -> Iterable[str]:
    while file:
        file = file.rpartition("/")[0]
        yield file


def _without_saved_extras(tree: InputTree, folder: str, files: list[str]) -> list[str]:
    """A `save_to_disk` folder lists its data. Its other Arrow files are caches of `map`."""
    present = set(files)
    listed: dict[str, set[str]] = {}
    for file in files:
        saved, _, name = file.rpartition("/")
        if name == _SAVED_STATE and join(saved, _SAVED_INFO) in present:
            state = tree.file(join(folder, file))
            try:
                data = msgspec.json.decode(state.read(_MAX_STATE_BYTES), type=_SavedState).files
            except (ValueError, RecursionError) as error:
                raise FileError(f"{state} is damaged: {error}. Save the dataset again.") from error
            listed[saved] = {join(saved, each.filename) for each in data}
            if missing := listed[saved] - present:
                raise FileError(f"{state} lists {min(missing)!r}, which is missing. Copy it again.")

    def is_extra(file: str) -> bool:
        saved, _, name = file.rpartition("/")
        if saved not in listed:
            return name == "dataset_dict.json" and bool(listed)
        is_its_own = name in (_SAVED_STATE, _SAVED_INFO) or name.endswith(".arrow")
        return is_its_own and file not in listed[saved]

    return [file for file in files if not is_extra(file)]


def _without_our_output(tree: InputTree, folder: str, files: list[str]) -> list[str]:
    """Told by content where a name is not enough: a corpus may have an index.json too."""
    present = set(files)

    def passes(file: str, test: Callable[[BinaryIO], bool]) -> bool:
        with tree.file(join(folder, file)).open() as content:
            return test(content)

    our_files, our_folders = set(), set()
    for file in files:
        parent, _, name = file.rpartition("/")
        if name == MARKER and parent.endswith(names.WORK_SUFFIX):
            our_folders.add(parent)
        elif name in (names.PLAN_FILE, names.INDEX_FILE) and passes(file, is_plan_or_index):
            our_files.add(file)
            our_folders.add(join(parent, names.PARTS_FOLDER))
        elif name.endswith(".skipped") and join(parent, names.INDEX_FILE) in present:
            our_files.add(file)
        elif (prefix := names.without_suffix(file)) and f"{prefix}.idx" in present:
            is_users = name.endswith(".json") and not passes(file, is_manifest)
            if not is_users:
                our_files.add(file)
    outside = (file for file in files if our_folders.isdisjoint(_folders_of(file)))
    return [file for file in outside if file not in our_files]
