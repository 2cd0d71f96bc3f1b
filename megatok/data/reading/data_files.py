"""Which of a folder's files are the corpus, and which only lie beside it."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import BinaryIO

import msgspec

from megatok.data.reading.input_files import InputTree
from megatok.data.store import names
from megatok.data.store.folder import is_plan_or_index
from megatok.data.store.manifest import is_manifest
from megatok.data.store.workspace import MARKER
from megatok.errors import FileError
from megatok.io.storage import join
from megatok.io.urls import without_secrets

logger = logging.getLogger("megatok")

ARCHIVE_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson"], "jsonl"),
    **dict.fromkeys(["txt", "text", "md", "rst"], "text"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **{name: name for name in ("parquet", "csv", "tsv")},
}
_SPARK_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")
_ABOUT_THE_DATA = re.compile(
    r"(readme|license)(\.\w+)?|(md5|sha\d+|check)sums?(\.txt)?|dataset_(infos?|dict)\.json"
)
_SAVED_STATE, _SAVED_INFO = "state.json", "dataset_info.json"
_MAX_STATE_BYTES = 64 << 20


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """What `datasets.save_to_disk` writes."""

    files: list[_SavedFile] = msgspec.field(name="_data_files")


def format_by_name(location: str) -> str | None:
    """What a file's suffix says that it holds, under that of its compression."""
    name = location.lower().rpartition("/")[2]
    if name.endswith(ARCHIVE_SUFFIXES):
        name = name.rpartition(".")[0]
    return _FORMATS.get(name.rpartition(".")[2]) if "." in name else None


def data_files(tree: InputTree, folder: str, input_format: str) -> list[str]:
    """In sorted order. Whatever is left out and might be data is named in a warning."""
    files = [file for file in tree.files_under(folder) if not _is_marker(file)]
    files = _without_our_output(tree, folder, files)
    files = _without_saved_extras(tree, folder, files)
    plausible = [file for file in files if not _is_accessory(file)]
    if named_as_data := list(filter(_is_named_as_data, plausible)):
        plausible = _without_side_files(named_as_data, input_format)
    if left_out := sorted(set(files) - set(plausible)):
        logger.warning(
            "Leaving out %d file(s) in %s that do not look like its data, such as %s. "
            "A glob takes all that it matches.",
            len(left_out),
            without_secrets(folder),
            ", ".join(map(repr, left_out[:5])),
        )
    return [join(folder, file) for file in plausible]


def _is_marker(file: str) -> bool:
    name = file.rpartition("/")[2]
    return name.startswith(".") or name in _SPARK_MARKERS


def _is_accessory(file: str) -> bool:
    """A README or the like, or what an unfinished Spark job left."""
    *folders, name = file.split("/")
    return "_temporary" in folders or _ABOUT_THE_DATA.fullmatch(name.lower()) is not None


def _is_named_as_data(file: str) -> bool:
    return format_by_name(file) is not None or file.lower().endswith(ARCHIVE_SUFFIXES)


def _without_side_files(files: list[str], input_format: str) -> list[str]:
    """Text files and spreadsheets that lie beside or above another kind of data describe it."""
    kinds = {file: _kind(format_by_name(file)) for file in files}
    below = defaultdict[str, Counter[str]](Counter)
    for file, kind in kinds.items():
        for folder in _folders_of(file):
            below[folder][kind] += 1

    def is_data(file: str) -> bool:
        kind, near = kinds[file], below[file.rpartition("/")[0]]
        if kind in ("records", _kind(input_format)):
            return True
        commonest = "text" if near["text"] > near["spreadsheet"] else "spreadsheet"
        return not near["records"] and kind == commonest

    return list(filter(is_data, files))


def _kind(input_format: str | None) -> str:
    if input_format in ("csv", "tsv", "tsv-unquoted"):
        return "spreadsheet"
    return "text" if input_format == "text" else "records"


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
