"""The pairs of finished datasets, as input files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import xxhash

from megatok.data.reading.input_files import InputFile
from megatok.data.store import names
from megatok.data.store.datasets import Dataset, NoDatasetError, find_datasets, pairs_before
from megatok.data.store.folder import DatasetFolder, is_dataset_folder
from megatok.data.store.manifest import LineRange, Manifest, Policy, TokenizerRecord
from megatok.data.store.pairs import Pair
from megatok.data.store.sources import LineCounter
from megatok.errors import FileError
from megatok.io import storage
from megatok.io.urls import without_secrets

OWN_TOKENS = "dataset.tokens"
_PAIRS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class Form:
    """How a dataset's documents were made. Without a manifest, only its name is known."""

    name: str = field(compare=False)
    policy: Policy | None = None
    """Without the selection, which leaves no mark on a document."""
    tokenizer: TokenizerRecord | None = field(default=None, compare=False)

    @property
    def text_fields(self) -> list[str]:
        """A record has its text under `text`, and under the key that it was first read from."""
        return list({"text": None, (self.policy and self.policy.key) or "text": None})

    @property
    def own_fields(self) -> dict[str, str]:
        """Those that a kept field with other content may be named as, each with another name."""
        key = self.text_fields[-1]
        return {"tokens": OWN_TOKENS} | ({} if key == "text" else {"text": key})

    def is_text_inspected(self, columns: Sequence[str]) -> bool:
        return any(name in columns for name in self.text_fields)


@dataclass(frozen=True, kw_only=True, repr=False)
class StoredFile(InputFile):
    """A pair, under the name of its .bin. A document belongs to the range in which it starts."""

    form: Form
    mask_prefix: str | None
    earlier_lines: tuple[LineRange, ...]
    """Of the files that it read from the middle, what the pairs before it read."""

    @property
    def prefix(self) -> str:
        return self.location.removesuffix(".bin")

    def changed(self) -> bool:
        return _stamp(Pair(self.prefix)) != self.stamp

    def checksum(self, part: range) -> str:
        return self.stamp if self.form.tokenizer else super().checksum(part)

    def sample_checksum(self) -> str:
        return self.stamp if self.form.tokenizer else super().sample_checksum()


def is_stored_folder(folder: str) -> bool:
    """A dataset folder, unless it was written into the folder of its own inputs."""
    if not is_dataset_folder(folder):
        return False
    plan, inside = DatasetFolder(folder).read_plan(), storage.join(folder, "")
    inputs = (each for part in plan.parts for each in part.inputs) if plan else ()
    return not any(each.location.startswith(inside) for each in inputs)


def are_of_pairs(files: Sequence[str]) -> bool:
    """Whether there is nothing among these files but pairs and what lies beside them."""
    prefixes = {names.without_suffix(file) for file in files}
    named = {names.without_suffix(file) for file in files if file.endswith((".bin", ".idx"))}
    return prefixes == named and all(storage.exists(f"{prefix}.idx") for prefix in named)


def stored_files(name: str) -> list[InputFile]:
    """None at all if there is no dataset of that name."""
    try:
        datasets = find_datasets([name], lone_shards=True)
    except NoDatasetError:
        return []
    return [file for dataset in datasets for file in _files_of(dataset)]


def _files_of(dataset: Dataset) -> Iterator[StoredFile]:
    form, counter = _form_of(dataset), LineCounter()
    for pair in pairs_before(dataset.pairs[0]):
        counter.add(pair.manifest.line_ranges if pair.manifest else ())
    for first in range(0, len(dataset.pairs), _PAIRS_AT_ONCE):
        # New ones, since each keeps its manifest, and thousands of those would fill the memory.
        pairs = [Pair(each.prefix, each.listing) for each in dataset.pairs[first:][:_PAIRS_AT_ONCE]]
        stamps = storage.overlapped(_stamp, pairs, at=dataset.name)
        for number, (pair, stamp) in enumerate(zip(pairs, stamps, strict=True), start=first):
            yield StoredFile(
                storage.absolute(f"{pair.prefix}.bin"),
                pair.tokens * pair.sections.tokens.dtype.itemsize,
                stamp,
                form=form,
                mask_prefix=storage.absolute(dataset.masks[number].prefix)
                if dataset.masks
                else None,
                earlier_lines=tuple(_earlier_lines(pair.manifest, counter)),
            )


def _form_of(dataset: Dataset) -> Form:
    name, manifest = without_secrets(dataset.name), dataset.manifest
    dataset.check_not_half()
    if dataset.pairs[0].sections.modes is not None or (dataset.masks and not manifest):
        raise FileError(f"{name} has modes, or masks and no manifest. Use its first inputs.")
    if manifest is None:
        return Form(name=name)
    if manifest.policy is None:
        raise FileError(
            f"{name} was merged from datasets that were made with different options, so its "
            "documents are not alike. Name those datasets."
        )
    policy = msgspec.structs.replace(manifest.policy, selection=None)
    return Form(name=name, policy=policy, tokenizer=manifest.tokenizer)


def _stamp(pair: Pair) -> str:
    """Its manifest's checksums, which a copy has too."""
    if pair.manifest:
        return xxhash.xxh3_64_hexdigest(" ".join(pair.manifest.xxh3_128.values()).encode())
    found = storage.status(pair.sections.tokens.file)
    return found.stamp if found else ""


def _earlier_lines(manifest: Manifest | None, counter: LineCounter) -> Iterator[LineRange]:
    """`counter` knows the pairs before this one, and learns of this one."""
    ranges = manifest.line_ranges if manifest else []
    own = {(each.file, each.stop) for each in ranges}
    for each in ranges:
        if each.start and (each.file, each.start) not in own:
            lines = counter.lines_before(each.file, each.file_bytes, each.start)
            if lines is not None:
                yield LineRange(each.file, each.file_bytes, 0, each.start, lines)
    counter.add(ranges)
