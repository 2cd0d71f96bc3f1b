"""`IndexedReader`: a finished dataset as a list of sequences."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.store.datasets import Dataset, open_dataset, pairs_before
from megatok.data.store.indexed import Section
from megatok.data.store.manifest import Manifest
from megatok.data.store.open_pair import OpenPair
from megatok.data.store.pairs import Pair, check_mask
from megatok.data.store.sources import LineCounter, Source
from megatok.io import storage

_OPEN_SOURCES = 64  # each holds a decoded block


class IndexedReader:
    """A dataset as a list of sequences. It needs no torch, and its arrays outlive it.

    `prefix` is a path or a URL: of a .bin/.idx pair, a set of shards, or a dataset folder.
    Sequences, documents and tokens are numbered through all its parts, as if they were merged.
    With `mmap` off, local tokens are read from their file each time, as those at a URL are.
    """

    def __init__(self, prefix: storage.PathOrUrl | Dataset, *, mmap: bool = True) -> None:
        self.dataset = prefix if isinstance(prefix, Dataset) else open_dataset(prefix)
        self.prefix, self._mmap = self.dataset.name, mmap
        pairs = self.dataset.pairs
        self._first_sequences = [0, *accumulate(pair.sequences for pair in pairs)]
        self._first_documents = [0, *accumulate(pair.documents for pair in pairs)]
        self._first_tokens = [0, *accumulate(pair.tokens for pair in pairs)]
        self._parts = [OpenPair(pair, mmap=mmap) for pair in pairs]
        self.dtype = self._parts[0].open().dtype  # so a pair that is replaced still reads as it was
        self._sources = lru_cache(_OPEN_SOURCES)(lambda part: pairs[part].open_sources())
        self._lines = LineCounter()
        self._counted: set[str] = set()

    def __len__(self) -> int:
        return self._first_sequences[-1]

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        part, within = _locate(self._first_sequences, sequence)
        return self._parts[part].sequence(within)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        # Not by its name, since a folder may grow meanwhile.
        return partial(type(self), mmap=self._mmap), (self.dataset,)

    def get(self, sequence: int, offset: int = 0, length: int | None = None) -> NDArray[Any]:
        """Some tokens of a sequence, or all from `offset` on. Only those are read."""
        part, within = _locate(self._first_sequences, sequence)
        return self._parts[part].sequence(within, offset, length)

    def length_of(self, sequence: int) -> int:
        part, within = _locate(self._first_sequences, sequence)
        start, stop = self._parts[part].bounds(within)
        return stop - start

    def document(self, number: int) -> list[NDArray[Any]]:
        """A document's sequences: none if it is empty, several if split into sentences."""
        part, within = _locate(self._first_documents, number)
        opened = self._parts[part]
        return list(map(opened.sequence, opened.sequences_of(within)))

    def document_of(self, sequence: int) -> int:
        return self.place_of(sequence)[0]

    def place_of(self, sequence: int) -> tuple[int, int]:
        """The document that holds a sequence, and the position in it where the sequence starts."""
        part, within = _locate(self._first_sequences, sequence)
        opened = self._parts[part]
        document = opened.document_of(within)
        first = opened.sequences_of(document).start
        position = opened.bounds(within)[0] - opened.bounds(first)[0]
        return self._first_documents[part] + document, position

    def document_at(self, token: int) -> tuple[int, int]:
        """The document that holds a token of the dataset, and the token's position in it."""
        part, within = _locate(self._first_tokens, token)
        opened = self._parts[part]
        sequence = opened.sequence_at(within)
        document, position = self.place_of(self._first_sequences[part] + sequence)
        return document, position + within - opened.bounds(sequence)[0]

    def source(self, document: int) -> Source | None:
        """Where a document came from. None for data that was made without that record."""
        part, within = _locate(self._first_documents, document)
        sources = self._sources(part)
        return sources.source(within, partial(self._lines_before, part)) if sources else None

    @property
    def manifest(self) -> Manifest | None:
        """The first part's. Its tokenizer, content and policy are those of all."""
        return self.dataset.manifest

    @cached_property
    def mask(self) -> "IndexedReader | None":
        """The loss mask, sequence for sequence, if the data has one."""
        masks = self.dataset.masks
        if masks is None:
            return None
        halves = list(zip(self.dataset.pairs, masks, strict=True))
        storage.overlapped(lambda both: check_mask(*both), halves, at=self.prefix)
        return IndexedReader(Dataset(masks[0].prefix, masks), mmap=self._mmap)

    # The arrays of one local pair are mapped. Any others are read into memory when first used.

    @cached_property
    def tokens(self) -> NDArray[Any]:
        return self._joined("tokens")

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return self._joined("lengths")

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        if len(self._parts) == 1:
            return self._joined("offsets")
        return (np.cumsum(self.lengths, dtype=np.int64) - self.lengths) * self.dtype.itemsize

    @cached_property
    def document_index(self) -> NDArray[np.int64]:
        if len(self._parts) == 1:
            return self._joined("document_index")
        pieces = zip(self._first_sequences, self._read_each("document_index"), strict=False)
        ends = [first + boundaries[1:] for first, boundaries in pieces]
        return np.concatenate([np.zeros(1, np.int64), *ends])

    def _joined(self, name: str) -> NDArray[Any]:
        if len(self._parts) == 1:
            return self._parts[0].whole(name)
        return np.concatenate(self._read_each(name))

    def _read_each(self, name: str) -> list[NDArray[Any]]:
        def read(pair: Pair) -> NDArray[Any]:
            section: Section = getattr(pair.sections, name)
            return section.read(0, section.size)

        return storage.overlapped(read, self.dataset.pairs, at=self.prefix)

    def _lines_before(self, part: int, file: str, file_bytes: int | None, byte: int) -> int | None:
        """Reads the manifests of earlier parts, each once, until the top of the file is reached."""
        unread = (pair for pair in self._backwards_from(part) if pair.prefix not in self._counted)
        at_once = 1
        while (lines := self._lines.lines_before(file, file_bytes, byte)) is None:
            pairs = list(islice(unread, at_once))
            if not pairs:
                return None
            for manifest in storage.overlapped(lambda pair: pair.manifest, pairs, at=self.prefix):
                self._lines.add(manifest.line_ranges if manifest else ())
            self._counted.update(pair.prefix for pair in pairs)
            at_once *= 2  # each try walks through all that was read before it
        return lines

    def _backwards_from(self, part: int) -> Iterator[Pair]:
        own = self.dataset.pairs[part::-1]
        yield from own
        given = {pair.prefix for pair in own}
        yield from (pair for pair in reversed(pairs_before(own[0])) if pair.prefix not in given)


def _locate(firsts: Sequence[int], number: int) -> tuple[int, int]:
    """The part that holds an item, and the item's number in it. Negative numbers count back."""
    number = range(firsts[-1])[number]
    part = bisect_right(firsts, number) - 1
    return part, number - firsts[part]
