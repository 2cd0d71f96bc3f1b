"""Deleting withdrawn parts and abandoned work, as far as it is proven that megatok wrote them."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatok.data.store import names
from megatok.data.store.folder import DatasetFolder, is_dataset_folder
from megatok.data.store.manifest import Manifest, read_manifest
from megatok.data.store.pairs import checked_blocks
from megatok.data.store.staging import SPOOL_SUFFIX, held
from megatok.data.store.workspace import MARKER, workspace_for
from megatok.errors import FileError, RunError
from megatok.io import storage

_STAGING = re.compile(r".+\.[0-9a-f]{16}")


class Outcome(NamedTuple):
    location: str
    bytes: int
    kept_because: str | None = None


def clean(location: str, *, dry_run: bool = False) -> Iterator[Outcome]:
    """Deletes as it is iterated. `location` is a dataset folder, or holds one-file outputs."""
    entries = storage.entries(location)
    if not entries:
        raise FileError(f"There is no folder {location}, or it is empty. Check the path.")
    if is_dataset_folder(location):
        yield from _withdrawn_parts(DatasetFolder(location), dry_run=dry_run)
        yield from _stagings(DatasetFolder(location), dry_run=dry_run)
    for name in (name for name, is_folder in entries.items() if is_folder):
        inner = storage.join(location, name)
        if name.endswith(names.WORK_SUFFIX):
            yield _workspace(inner, dry_run=dry_run)
        elif is_dataset_folder(inner):
            yield Outcome(inner, 0, "it is a dataset folder of its own: name it to clean it")


def _withdrawn_parts(folder: DatasetFolder, *, dry_run: bool) -> Iterator[Outcome]:
    # The files first: a run plans a part before it writes it, so none of a live run's is missed.
    files_of = defaultdict(list)
    for name, is_folder in storage.entries(folder.parts_folder).items():
        if not is_folder:
            files_of[names.without_suffix(name) or name].append(name)
    current = folder.current_pairs()
    for pair in sorted(files_of.keys() - current):
        prefix = storage.join(folder.parts_folder, pair)
        files = [storage.join(folder.parts_folder, name) for name in files_of[pair]]
        size = sum(storage.size(file) or 0 for file in files)
        doubt = _doubt(prefix, files)
        if not (doubt or dry_run):
            # The manifest goes last, so that it still proves the rest after an interruption.
            for file in sorted(files, key=lambda file: file.endswith(".json")):
                storage.remove(file)
        yield Outcome(prefix, size, doubt)


def _doubt(prefix: str, files: list[str]) -> str | None:
    """The proof is a part's name, its manifest, and files with the checksums that that gives."""
    if not names.is_part(prefix):
        return "megatok gives no part that name"
    try:
        manifest = read_manifest(prefix)
    except FileError:
        manifest = None
    if manifest is None:
        return "it has no manifest to prove that megatok wrote it"
    if odd := [file for file in files if not _is_as_written(file, manifest)]:
        return f"{storage.split(odd[0])[1]} is not as megatok wrote it"
    return None


def _is_as_written(file: str, manifest: Manifest) -> bool:
    kind = file.rpartition(".")[2]
    if kind == "json":
        return True
    if kind == "skipped":  # a manifest has no checksum of that list, but counts its lines
        return sum(1 for _ in storage.lines(file)) == manifest.counts.skipped
    try:
        for _ in checked_blocks(file, manifest):
            pass
    except FileError:
        return False
    return True


def _stagings(folder: DatasetFolder, *, dry_run: bool) -> Iterator[Outcome]:
    """Those of a folder in a store lie on the machine that wrote them."""
    for name in storage.entries(str(folder.stagings)):
        path = folder.stagings / name
        inside = storage.entries(str(path))
        if not (_STAGING.fullmatch(name) and all(each.endswith(SPOOL_SUFFIX) for each in inside)):
            yield Outcome(str(path), 0, "megatok did not write it")
            continue
        with storage.failure_to("remove", str(path)), held(path) as is_abandoned:
            outcome = Outcome(str(path), _bytes_in(path))
            if is_abandoned and not dry_run:
                shutil.rmtree(path)
        yield outcome if is_abandoned else outcome._replace(kept_because="a run may be writing it")


def _workspace(folder: str, *, dry_run: bool) -> Outcome:
    path = Path(folder)
    if not (path / MARKER).is_file():
        return Outcome(folder, 0, "megatok did not write it")
    size = _bytes_in(path)
    if dry_run:
        return Outcome(folder, size)
    try:
        with workspace_for(folder.removesuffix(names.WORK_SUFFIX)) as workspace:
            workspace.clear()
    except RunError:
        return Outcome(folder, size, "a run is writing it")
    return Outcome(folder, size)


def _bytes_in(folder: Path) -> int:
    return sum(storage.size(str(file)) or 0 for file in folder.rglob("*"))
