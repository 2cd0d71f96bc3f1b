"""One finished .bin/.idx pair, with the files beside it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
import xxhash

from megatok.data.store.indexed import MASK_DTYPE, Sections
from megatok.data.store.manifest import Manifest, read_manifest
from megatok.data.store.sources import SourcesFile
from megatok.errors import FileError, MismatchError
from megatok.io import storage

logger = logging.getLogger("megatok")

_SAMPLES, _SAMPLE_BYTES = 8, 128 << 10


class Listing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a dataset folder's index says of a pair, which saves opening thousands of them."""

    documents: int
    sequences: int
    tokens: int
    xxh3_128: str
    """Of the .bin. For a pair without a manifest, of samples of the .bin and the .idx."""
    idx_xxh3_128: str = ""
    """Empty where it is unknown, as in an index of megatok 0.1."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Listing":
        counts, checksums = manifest.counts, manifest.xxh3_128
        sizes = (counts.documents, counts.sequences, counts.tokens)
        return cls(*sizes, checksums.get("bin", ""), checksums.get("idx", ""))

    @property
    def content(self) -> tuple[int, int, int, str]:
        return self.documents, self.sequences, self.tokens, self.xxh3_128

    def matches(self, other: "Listing") -> bool:
        known = {self.idx_xxh3_128, other.idx_xxh3_128} - {""}
        return self.content == other.content and len(known) < 2


@dataclass(frozen=True)
class Pair:
    """Each of its files is read when it is first needed, and checked against the others."""

    prefix: str
    listing: Listing | None = None

    @property
    def documents(self) -> int:
        return self.listing.documents if self.listing else self.sections.document_index.size - 1

    @property
    def sequences(self) -> int:
        return self.listing.sequences if self.listing else self.sections.lengths.size

    @property
    def tokens(self) -> int:
        return self.listing.tokens if self.listing else self.sections.tokens.size

    @cached_property
    def sections(self) -> Sections:
        sections = Sections.of(self.prefix)
        sizes = (sections.document_index.size - 1, sections.lengths.size, sections.tokens.size)
        if self.listing and sizes != (self.documents, self.sequences, self.tokens):
            raise self._not_as_listed()
        return sections

    @cached_property
    def manifest(self) -> Manifest | None:
        manifest = read_manifest(self.prefix)
        if self.listing and not self.listing.matches(self._listing_by(manifest)):
            raise self._not_as_listed()
        if manifest and manifest.counts.tokens != self.tokens:
            raise MismatchError(
                f"{self.prefix}.json counts {manifest.counts.tokens:,} tokens, but the .bin "
                f"holds {self.tokens:,}. If stale, delete the .json."
            )
        return manifest

    def listed(self) -> Listing:
        """What tells this pair from others, with no need to read it whole."""
        if self.listing:
            return self.listing
        try:
            return self._listing_by(self.manifest)
        except (FileError, MismatchError):  # another tool's PREFIX.json, or a stale one
            return self._listing_by(None)

    def _listing_by(self, manifest: Manifest | None) -> Listing:
        if manifest:
            return Listing.of(manifest)
        checksum = sampled_checksum([f"{self.prefix}.idx", f"{self.prefix}.bin"])
        return Listing(self.documents, self.sequences, self.tokens, checksum)

    def open_sources(self) -> SourcesFile | None:
        """None for data without them. A release that knew none may have left a stale file."""
        file = f"{self.prefix}.sources"
        if self.manifest and "sources" not in self.manifest.xxh3_128:
            return None
        if storage.exists(file):
            return SourcesFile(file, self.documents)
        if self.manifest:
            logger.warning("%a is missing, so its documents have no source.", file)
        return None

    def checked_blocks(self, kind: str) -> Iterator[bytes]:
        """The "bin", "idx" or "sources" file. At its end, raises unless its checksum is right."""
        return checked_blocks(f"{self.prefix}.{kind}", self.manifest)

    def check_checksum(self, kind: str) -> None:
        if self.manifest:
            for _ in self.checked_blocks(kind):
                pass

    def _not_as_listed(self) -> MismatchError:
        return MismatchError(
            f"{self.prefix} is not the part that its folder's index lists. Copy it again, or "
            "delete its files and run the same 'megatok preprocess' again."
        )


def checked_blocks(file: str, manifest: Manifest | None) -> Iterator[bytes]:
    digest = xxhash.xxh3_128()
    for block in storage.blocks(file):
        digest.update(block)
        yield block
    if manifest and digest.hexdigest() != manifest.xxh3_128.get(file.rpartition(".")[2]):
        raise FileError(f"{file} does not match its manifest's checksum. Copy or make it again.")


def sampled_checksum(files: Sequence[str]) -> str:
    """Of the files' sizes and of blocks spread evenly from end to end. Small ones are read whole.

    In an .idx, a change of one length moves every later offset, so the samples show it.
    """
    digest = xxhash.xxh3_128()
    for file in files:
        size = storage.size(file) or 0
        digest.update(size.to_bytes(8))
        if size <= _SAMPLES * _SAMPLE_BYTES:
            digest.update(storage.read(file, 0, size))
            continue
        for number in range(_SAMPLES):
            start = (size - _SAMPLE_BYTES) * number // (_SAMPLES - 1)
            digest.update(storage.read(file, start, start + _SAMPLE_BYTES))
    return digest.hexdigest()


def check_pair(pair: Pair) -> None:
    """Raise if any of its files is damaged."""
    pair.sections.check()
    pair.check_checksum("idx")
    pair.check_checksum("bin")
    if pair.open_sources():
        pair.check_checksum("sources")


def check_mask(ids: Pair, mask: Pair) -> None:
    """Raise unless the two are the halves of one dataset."""
    lengths = (ids.sections.lengths.chunks(), mask.sections.lengths.chunks())
    difference = None
    if mask.sections.tokens.dtype != MASK_DTYPE:
        difference = f"it holds {mask.sections.tokens.dtype}"
    elif ids.sequences != mask.sequences or not all(map(np.array_equal, *lengths)):
        difference = "their samples differ in number or length"
    elif ids.manifest and mask.manifest and _origin(ids.manifest) != _origin(mask.manifest):
        difference = "their manifests name other inputs or options"
    if difference:
        raise FileError(
            f"{mask.prefix} is not the mask of {ids.prefix}: {difference}. "
            "Take both from one run of 'megatok preprocess'."
        )


def _origin(manifest: Manifest) -> object:
    return manifest.policy, manifest.inputs, manifest.counts
