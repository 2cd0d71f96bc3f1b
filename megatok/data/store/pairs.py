"""One finished .bin/.idx pair, with the files beside it."""

import logging
from collections.abc import Iterator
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


class Listing(msgspec.Struct, frozen=True):
    """What a dataset folder's index says of a pair, which saves opening thousands of them."""

    documents: int
    sequences: int
    tokens: int
    xxh3_128: str
    """Of the .bin."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Listing":
        counts = manifest.counts
        return cls(
            counts.documents, counts.sequences, counts.tokens, manifest.xxh3_128.get("bin", "")
        )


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
        if self.listing and (manifest is None or Listing.of(manifest) != self.listing):
            raise self._not_as_listed()
        if manifest and manifest.counts.tokens != self.tokens:
            raise MismatchError(
                f"{self.prefix}.json counts {manifest.counts.tokens:,} tokens, but the .bin "
                f"holds {self.tokens:,}. If stale, delete the .json."
            )
        return manifest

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
        file, digest = f"{self.prefix}.{kind}", xxhash.xxh3_128()
        for block in self._blocks(kind):
            digest.update(block)
            yield block
        if self.manifest and digest.hexdigest() != self.manifest.xxh3_128.get(kind):
            raise FileError(
                f"{file} does not match its manifest's checksum. Copy or make it again."
            )

    def check_checksum(self, kind: str) -> None:
        if self.manifest:
            for _ in self.checked_blocks(kind):
                pass

    def _blocks(self, kind: str) -> Iterator[bytes]:
        return storage.blocks(f"{self.prefix}.{kind}")

    def _not_as_listed(self) -> MismatchError:
        return MismatchError(
            f"{self.prefix} is not the part that its folder's index lists. Copy it again, or "
            "delete its files and run the same 'megatok preprocess' again."
        )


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
