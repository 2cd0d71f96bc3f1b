"""`IndexedReader`: a finished dataset as a list of sequences."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.store.datasets import Dataset, open_dataset, pairs_before
from megatok.data.store.indexed import Section
from megatok.data.store.manifest import Manifest
from megatok.data.store.pairs import Pair, check_mask
from megatok.data.store.sources import LineCounter, Source, SourcesFile
from megatok.errors import FileError
from megatok.io import storage
from megatok.io.urls import is_remote

_OPEN_PAIRS = 64  # each holds two file descriptors, of which a process often has only 1,024


class IndexedReader:
    """A dataset as a list of sequences. It needs no torch, and its arrays outlive it.

    `prefix` is a path or a URL: of a .bin/.idx pair, a set of shards, or a dataset folder.
    Sequences, documents and tokens are numbered through all its parts, as if they were merged.
    """

    def __init__(self, prefix: storage.PathOrUrl | Dataset) -> None:
        self.dataset = prefix if isinstance(prefix, Dataset) else open_dataset(prefix)
        self.prefix = self.dataset.name
        pairs = self.dataset.pairs
        self._first_sequences = [0, *accumulate(pair.sequences for pair in pairs)]
        self._first_documents = [0, *accumulate(pair.documents for pair in pairs)]
        self._first_tokens = [0, *accumulate(pair.tokens for pair in pairs)]
        self._part = lru_cache(_OPEN_PAIRS)(partial(_open_pair, pairs))
        self.dtype = self._part(0).pair.sections.tokens.dtype

    def __len__(self) -> int:
        return self._first_sequences[-1]

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        part, within = _locate(self._first_sequences, sequence)
        return self._part(part).sequence(within)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset,)  # not its name, since a folder may grow meanwhile

    def document(self, number: int) -> list[NDArray[Any]]:
        """A document's sequences: none if it is empty, several if split into sentences."""
        part, within = _locate(self._first_documents, number)
        opened = self._part(part)
        return list(map(opened.sequence, opened.sequences_of(within)))

    def document_of(self, sequence: int) -> int:
        part, within = _locate(self._first_sequences, sequence)
        boundaries = self._part(part).document_index
        return self._first_documents[part] + int(boundaries.searchsorted(within, "right")) - 1

    def document_at(self, token: int) -> tuple[int, int]:
        """The document that holds a token of the dataset, and the token's position in it."""
        part, within = _locate(self._first_tokens, token)
        opened = self._part(part)
        sequence = int(opened.offsets.searchsorted(within * self.dtype.itemsize, "right")) - 1
        document = self.document_of(self._first_sequences[part] + sequence)
        first = opened.sequences_of(document - self._first_documents[part]).start
        return document, within - int(opened.offsets[first]) // self.dtype.itemsize

    def source(self, document: int) -> Source | None:
        """Where a document came from. None for data that was made without that record."""
        part, within = _locate(self._first_documents, document)
        return self._part(part).source(within)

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
        return IndexedReader(Dataset(masks[0].prefix, masks))

    # The arrays of one local pair are mapped. Any others are read into memory when first used.

    @cached_property
    def tokens(self) -> NDArray[Any]:
        mapped = self._part(0).mapped_tokens
        if len(self.dataset.pairs) == 1 and mapped is not None:
            return mapped
        return _joined([pair.sections.tokens for pair in self.dataset.pairs])

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        if len(self.dataset.pairs) == 1:
            return self._part(0).lengths
        return _joined([pair.sections.lengths for pair in self.dataset.pairs])

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        if len(self.dataset.pairs) == 1:
            return self._part(0).offsets
        return (np.cumsum(self.lengths, dtype=np.int64) - self.lengths) * self.dtype.itemsize

    @cached_property
    def document_index(self) -> NDArray[np.int64]:
        if len(self.dataset.pairs) == 1:
            return self._part(0).document_index
        ends = [
            first + pair.sections.document_index.whole()[1:]
            for first, pair in zip(self._first_sequences, self.dataset.pairs, strict=False)
        ]
        return np.concatenate([np.zeros(1, np.int64), *ends])


def _joined(sections: Sequence[Section]) -> NDArray[Any]:
    return np.concatenate([section.read(0, section.size) for section in sections])


def _locate(firsts: Sequence[int], number: int) -> tuple[int, int]:
    """The part that holds an item, and the item's number in it. Negative numbers count back."""
    number = range(firsts[-1])[number]
    part = bisect_right(firsts, number) - 1
    return part, number - firsts[part]


class _OpenPair:
    def __init__(self, pair: Pair) -> None:
        self.pair, sections = pair, pair.sections
        self.lengths = sections.lengths.whole()
        self.offsets = sections.offsets.whole()
        self.document_index = sections.document_index.whole()
        self.mapped_tokens = None if is_remote(pair.prefix) else sections.tokens.whole()
        self._counter, self._unread = LineCounter(), _backwards_from(pair)

    def sequence(self, number: int) -> NDArray[Any]:
        tokens = self.pair.sections.tokens
        start, misaligned = divmod(int(self.offsets[number]), tokens.dtype.itemsize)
        stop = start + int(self.lengths[number])
        if misaligned or not 0 <= start <= stop <= tokens.size:
            raise FileError(f"Sequence {number} lies outside {tokens.file}. Make it again.")
        if self.mapped_tokens is None:
            return tokens.read(start, stop)
        return self.mapped_tokens[start:stop]

    def sequences_of(self, document: int) -> range:
        first, stop = self.document_index[document : document + 2].tolist()
        if not 0 <= first <= stop <= len(self.lengths):
            raise FileError(
                f"Document {document} lies outside {self.pair.prefix}.idx. Make it again."
            )
        return range(first, stop)

    def source(self, document: int) -> Source | None:
        return self._sources.source(document, self._lines_before) if self._sources else None

    @cached_property
    def _sources(self) -> SourcesFile | None:
        return self.pair.open_sources()

    def _lines_before(self, file: str, file_bytes: int | None, byte: int) -> int | None:
        """Reads the manifests of earlier parts only until the top of the file is reached."""
        while (lines := self._counter.lines_before(file, file_bytes, byte)) is None:
            pair = next(self._unread, None)
            if pair is None:
                return None
            self._counter.add(pair.manifest.line_ranges if pair.manifest else ())
        return lines


def _backwards_from(pair: Pair) -> Iterator[Pair]:
    yield pair
    yield from reversed(pairs_before(pair))


def _open_pair(pairs: Sequence[Pair], number: int) -> _OpenPair:
    return _OpenPair(pairs[number])
