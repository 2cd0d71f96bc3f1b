"""A dataset folder: parts that never change, and an index that lists them in order.

    DIR/plan.json     the parts that the last run set out to make, and the inputs of each
    DIR/parts/…       an ordinary pair for each part and dataset
    DIR/index.json    written when no part is missing. Without it, the folder is unfinished

Each file appears whole and each part's bytes follow from its name, so tasks need no lock.
"""

import logging
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from megatok.data.store.manifest import Manifest, join_manifests
from megatok.data.store.names import INDEX_FILE, PARTS_FOLDER, PLAN_FILE, SUFFIXES, prefix_of
from megatok.data.store.pairs import Listing, Pair
from megatok.data.store.sources import LineCounter
from megatok.data.store.staging import Staging, held, writing_to
from megatok.data.store.writer import skipped_lines
from megatok.errors import FileError, MismatchError, first_few
from megatok.io import storage
from megatok.io.files import parse_json
from megatok.io.urls import is_remote

logger = logging.getLogger("megatok")

FORMAT = 1
_START = re.compile(rb'\s*\{\s*"megatok"\s*:\s*"(plan|index)"')
_START_BYTES = 64
_MANIFESTS_AT_ONCE = 256
_NEEDED = (".idx", ".json", ".bin")
_STAGINGS = ".staging"
_PART_NAME = re.compile(r"[A-Za-z0-9-]+")


class PartInput(msgspec.Struct):
    location: str
    bytes: int | None
    stamp: str
    start: int
    stop: int


class Part(msgspec.Struct):
    name: str
    inputs: list[PartInput]


class Plan(msgspec.Struct, tag_field="megatok", tag="plan", kw_only=True):
    format: int = FORMAT
    job: str
    """A hash of the tokenizer and of the options that decide the bytes."""
    options: dict[str, Any]
    distrusts_engine: bool = False
    datasets: list[str]
    parts: list[Part]


class _IndexedPart(msgspec.Struct):
    name: str
    datasets: dict[str, Listing]


class _FolderIndex(msgspec.Struct, tag_field="megatok", tag="index", kw_only=True):
    format: int = FORMAT
    datasets: list[str]
    parts: list[_IndexedPart]


_File = TypeVar("_File", Plan, _FolderIndex)


def is_dataset_folder(location: str) -> bool:
    return any(_is_ours(storage.join(location, name)) for name in (INDEX_FILE, PLAN_FILE))


def is_plan_or_index(file: BinaryIO) -> bool:
    return bool(_START.match(file.read(_START_BYTES)))


def folder_holding(prefix: str) -> "DatasetFolder | None":
    """The dataset folder of which this pair is a part."""
    parent, name = storage.split(storage.split(storage.absolute(prefix))[0])
    return DatasetFolder(parent) if name == PARTS_FOLDER and is_dataset_folder(parent) else None


@dataclass(frozen=True)
class DatasetFolder:
    location: str
    durable: bool = True
    """False for parts that only wait to be joined, where they are checked."""

    def prefix(self, part: str, dataset: str) -> str:
        return storage.join(self.parts_folder, prefix_of(part, dataset))

    def dataset(self, dataset: str) -> str:
        """The name by which a user chooses one of its datasets."""
        return storage.join(self.location, dataset)

    def read_plan(self) -> Plan | None:
        return self._read(PLAN_FILE, Plan)

    def write_plan(self, plan: Plan) -> None:
        """Called before any part is written, since it claims the folder."""
        names = storage.entries(self.location)
        for name in (PLAN_FILE, INDEX_FILE):
            if name in names and not _is_ours(storage.join(self.location, name)):
                raise self._taken(name)
        visible = [name for name in storage.entries(self.parts_folder) if not name.startswith(".")]
        if visible and not is_dataset_folder(self.location):
            raise self._taken(PARTS_FOLDER)
        self._write(PLAN_FILE, plan)

    def missing(self, plan: Plan) -> list[Part]:
        present = storage.entries(self.parts_folder)
        return [part for part in plan.parts if _lacks(present, part.name, plan.datasets)]

    @contextmanager
    def staging(self, part: str) -> Iterator[Staging]:
        """A staging of its own for each attempt at a part, so that attempts may race."""
        staging = Staging(self.stagings / f"{part}.{secrets.token_hex(8)}", durable=self.durable)
        try:
            with writing_to(self.location):
                staging.folder.mkdir(parents=True)
                with held(staging.folder):  # which tells `clean` that it is in use
                    yield staging
        finally:
            staging.close()
            shutil.rmtree(staging.folder, ignore_errors=True)

    def read_manifests(self, part: str, datasets: Sequence[str]) -> list[Manifest]:
        """None at all if the part is unfinished, or if its files do not fit together."""
        pairs = [Pair(self.prefix(part, dataset)) for dataset in datasets]
        try:
            for pair in pairs:
                _manifest_of(pair)
                pair.open_sources()
        except (FileError, MismatchError):
            return []
        return list(map(_manifest_of, pairs))

    def manifests_in_turn(self, parts: Sequence[str], dataset: str) -> Iterator[Manifest]:
        """Of finished parts. Only some are held at once, since each describes the vocabulary."""
        for first in range(0, len(parts), _MANIFESTS_AT_ONCE):
            some = parts[first : first + _MANIFESTS_AT_ONCE]
            pairs = [Pair(self.prefix(part, dataset)) for part in some]
            yield from storage.overlapped(_manifest_of, pairs, at=self.location)

    def remove_part(self, part: str, datasets: Sequence[str]) -> None:
        for suffix in reversed(SUFFIXES):
            for dataset in datasets:
                storage.remove(self.prefix(part, dataset) + suffix)

    def read_index(self) -> list[str] | None:
        """The names of the parts that it lists."""
        index = self._read(INDEX_FILE, _FolderIndex)
        return [part.name for part in index.parts] if index else None

    def write_index(self, plan: Plan) -> dict[str, Manifest]:
        """Finish the folder, of which no part may be missing. Gives each dataset's manifest."""
        parts, joined = [_IndexedPart(part.name, {}) for part in plan.parts], {}
        names = [part.name for part in parts]

        def listed(dataset: str) -> Iterator[Manifest]:
            for part, manifest in zip(parts, self.manifests_in_turn(names, dataset), strict=True):
                part.datasets[dataset] = Listing.of(manifest)
                yield manifest

        for dataset in plan.datasets:
            whole = join_manifests(listed(dataset))
            if whole is None:
                raise FileError(
                    f"The parts in {self.location} were made by different tokenizers. "
                    "Choose an empty folder."
                )
            joined[dataset] = whole
        first = plan.datasets[0]
        if joined[first].counts.skipped:
            self._gather_skipped(first, names)
        else:
            storage.remove(self.skipped_file(first))
        self._write(INDEX_FILE, _FolderIndex(datasets=plan.datasets, parts=parts))
        self._remove_stagings(set(names))
        return joined

    def skipped_file(self, dataset: str) -> str:
        return f"{self.dataset(dataset)}.skipped"

    def open(self) -> dict[str, list[Pair]]:
        """The pairs of each dataset, in order. Raises if the folder is unfinished."""
        index, plan = self._read(INDEX_FILE, _FolderIndex), self.read_plan()
        if index is None:
            raise FileError(f"{self.location} is unfinished: {self._what_is_missing(plan)}")
        # A store lists a thousand names to a request, so there a lost file shows when it is read.
        if not is_remote(self.location):
            self._check_present(index)
        if plan and [part.name for part in plan.parts] != [part.name for part in index.parts]:
            logger.warning(
                "%a is read as it was before its last update, which is unfinished: %s",
                self.location,
                self._what_is_missing(plan),
            )
        return self._pairs_in(index)

    def current_pairs(self) -> set[str]:
        """The names of the pairs that its index lists, or that an unfinished update has planned."""
        lists: list[Plan | _FolderIndex | None] = [
            self.read_plan(),
            self._read(INDEX_FILE, _FolderIndex),
        ]
        return {
            prefix_of(part.name, dataset)
            for each in filter(None, lists)
            for part in each.parts
            for dataset in each.datasets
        }

    def pairs_before(self, name: str) -> list[Pair]:
        """Those that the index lists before the pair of this name, in the same dataset."""
        index = self._read(INDEX_FILE, _FolderIndex)
        for pairs in self._pairs_in(index).values() if index else ():
            for number, pair in enumerate(pairs):
                if storage.split(pair.prefix)[1] == name:
                    return pairs[:number]
        return []

    def _check_present(self, index: _FolderIndex) -> None:
        present = storage.entries(self.parts_folder)
        lost = [file for part in index.parts for file in _lacks(present, part.name, index.datasets)]
        if lost:
            raise FileError(
                f"{self.location} lacks {len(lost)} file(s) that its index lists: "
                f"{first_few([f'{PARTS_FOLDER}/{file}' for file in lost])}. "
                "Copy them again, or run the same 'megatok preprocess' again."
            )

    def _pairs_in(self, index: _FolderIndex) -> dict[str, list[Pair]]:
        return {
            dataset: [
                Pair(self.prefix(part.name, dataset), part.datasets.get(dataset))
                for part in index.parts
            ]
            for dataset in index.datasets
        }

    @property
    def parts_folder(self) -> str:
        return storage.join(self.location, PARTS_FOLDER)

    @property
    def stagings(self) -> Path:
        if is_remote(self.location):
            return storage.upload_folder(self.parts_folder)
        return Path(self.parts_folder, _STAGINGS)

    def _read(self, name: str, shape: type[_File]) -> _File | None:
        file = storage.join(self.location, name)
        start = storage.read_start(file, _START_BYTES)
        if start is None:
            return None
        if not _START.match(start):
            raise self._taken(name)
        found = parse_json(storage.read(file), shape, newest=FORMAT, source=file)
        # Names become paths, at which files are read and deleted.
        if not found.datasets or not found.parts:
            raise FileError(f"{file} is damaged: it lists no parts. Copy it again.")
        odd = [part.name for part in found.parts if not _PART_NAME.fullmatch(part.name)]
        if odd := odd + [dataset for dataset in found.datasets if "/" in dataset]:
            raise FileError(f"{file} is damaged: {odd[0]!r} cannot be a name. Copy it again.")
        return found

    def _write(self, name: str, content: Plan | _FolderIndex) -> None:
        storage.write(storage.join(self.location, name), msgspec.json.encode(content) + b"\n")

    def _taken(self, name: str) -> FileError:
        return FileError(
            f"{storage.join(self.location, name)} is damaged, or was not made by megatok. "
            "Move it away, or choose another folder."
        )

    def _what_is_missing(self, plan: Plan | None) -> str:
        missing = self.missing(plan) if plan else []
        if not plan or not missing:
            return f"it has no {INDEX_FILE} for its parts. Run the same 'megatok preprocess' again."
        described = [f"{part.name} ({_described(part.inputs)})" for part in missing]
        return (
            f"it lacks {len(missing)} of its {len(plan.parts)} parts: {first_few(described)}. "
            "Run the same 'megatok preprocess' again, or those of its shards that did not finish."
        )

    def _gather_skipped(self, dataset: str, parts: Sequence[str]) -> None:
        """Only with all parts at hand can a line in a range be counted from the top of its file."""
        with self.staging(dataset) as staging:
            counter, spool = LineCounter(), staging.spool("skipped")
            for part in parts:
                pair = Pair(self.prefix(part, dataset))
                for line in skipped_lines(pair.prefix, pair.manifest, counter):
                    spool.append(line)
            staging.publish({self.skipped_file(dataset): spool})

    def _remove_stagings(self, finished: set[str]) -> None:
        """Those that killed workers left. A live one can only be redoing a finished part."""
        for name in storage.entries(str(self.stagings)):
            if name.partition(".")[0] in finished:
                shutil.rmtree(self.stagings / name, ignore_errors=True)
        with suppress(OSError):
            self.stagings.rmdir()


def _is_ours(file: str) -> bool:
    return bool(_START.match(storage.read_start(file, _START_BYTES) or b""))


def _lacks(present: dict[str, bool], part: str, datasets: Sequence[str]) -> list[str]:
    needed = (prefix_of(part, dataset) + suffix for dataset in datasets for suffix in _NEEDED)
    return [file for file in needed if file not in present]


def _manifest_of(pair: Pair) -> Manifest:
    if pair.manifest is None:
        raise FileError(f"{pair.prefix}.json is missing. Run the same 'megatok preprocess' again.")
    return pair.manifest


def _described(inputs: Sequence[PartInput]) -> str:
    if not inputs:
        return "no input"
    first = inputs[0]
    start = f" from byte {first.start:,}" if first.start else ""
    more = f" and {len(inputs) - 1} more" if len(inputs) > 1 else ""
    return first.location + start + more
