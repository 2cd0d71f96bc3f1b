"""Megatron's .bin and .idx files.

The .bin is the ids, back to back. With S sequences and D documents, the .idx is:

    9 bytes   "MMIDIDX" and two zeros        int32[S]    each sequence's length, in tokens
    uint64    version, 1                     int64[S]    its offset in the .bin, in bytes
    uint8     the dtype's code               int64[D+1]  each document's first sequence, then S
    uint64    S, then D + 1                  int8[S]     modes, in multimodal files only
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.errors import FileError
from megatok.io import storage
from megatok.io.urls import is_remote

MAX_SEQUENCES = 2**31 - 1  # Megatron's sample index holds sequence numbers as int32
MAX_DATASETS = 32766  # Megatron numbers the datasets of a blend as int16
MASK_DTYPE = np.dtype(np.uint8)
_CHUNK_ITEMS = 1 << 17
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2")), start=1))
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Documents(NamedTuple):
    """Some documents, ready to be written."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int32]
    """Tokens per sequence."""
    sizes: NDArray[np.int64]
    """Sequences per document."""


def dtype_for(vocab_size: int) -> np.dtype[Any]:
    """Megatron's choice, with its odd threshold."""
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


def header(dtype: np.dtype[Any], sequences: int, documents: int) -> bytes:
    return _HEADER.pack(_MAGIC, 1, _CODES[dtype], sequences, documents + 1)


class Section(NamedTuple):
    """An array inside a file."""

    file: str
    dtype: np.dtype[Any]
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.byte_of(self.size)

    def byte_of(self, item: int) -> int:
        return self.start + item * self.dtype.itemsize

    def read(self, first: int, stop: int) -> NDArray[Any]:
        content = storage.read(self.file, self.byte_of(first), self.byte_of(stop))
        return np.frombuffer(content, self.dtype)

    def whole(self) -> NDArray[Any]:
        """Mapped into memory, or downloaded if the file is at a URL."""
        if is_remote(self.file) or not self.size:  # nothing cannot be mapped
            return self.read(0, self.size)
        return np.frombuffer(storage.mapped(self.file, self.start, self.end), self.dtype)

    def chunks(self) -> Iterator[NDArray[Any]]:
        """The same number of items at a time in every section, and no pages kept resident."""
        for block in storage.blocks(self.file, self.start, self.end):
            items = np.frombuffer(block, self.dtype)
            for first in range(0, len(items), _CHUNK_ITEMS):
                yield items[first : first + _CHUNK_ITEMS]


class Sections(NamedTuple):
    """Where a pair's arrays lie. `of` checks the header against the files' sizes."""

    tokens: Section
    lengths: Section
    offsets: Section
    document_index: Section
    modes: Section | None

    @classmethod
    def of(cls, prefix: str) -> "Sections":
        idx = f"{prefix}.idx"
        idx_bytes = _size(idx)
        head = storage.read(idx, 0, min(_HEADER.size, idx_bytes))
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise FileError(f"{idx} does not start as a Megatron index does. Check the prefix.")
        _, version, code, sequences, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES or not boundaries:
            raise FileError(
                f"{idx} has version {version}, dtype code {code} and {boundaries} document "
                "boundaries. It is damaged, or from a newer Megatron: make it again."
            )
        dtype = _DTYPES[code]
        lengths = Section(idx, np.dtype(np.int32), _HEADER.size, sequences)
        offsets = Section(idx, np.dtype(np.int64), lengths.end, sequences)
        documents = Section(idx, np.dtype(np.int64), offsets.end, boundaries)
        modes = Section(idx, np.dtype(np.int8), documents.end, sequences)
        if idx_bytes not in (documents.end, modes.end):
            raise FileError(
                f"{idx} has {idx_bytes:,} bytes, but its header calls for {documents.end:,}. "
                "It is cut short or damaged: copy or make it again."
            )
        expected = 0
        if sequences:
            last = (sequences - 1, sequences)
            expected = int(offsets.read(*last)[0]) + int(lengths.read(*last)[0]) * dtype.itemsize
        tokens = Section(f"{prefix}.bin", dtype, 0, -(-expected // dtype.itemsize))
        if (found := _size(tokens.file)) != tokens.end:
            raise FileError(
                f"{tokens.file} has {found:,} bytes, but its index calls for {tokens.end:,}. "
                "It is cut short, or belongs to another index: copy or make both again."
            )
        return cls(
            tokens, lengths, offsets, documents, modes if idx_bytes > documents.end else None
        )

    def check(self) -> None:
        """Read the whole index, and raise unless it describes the .bin."""

        def damaged(what: str) -> FileError:
            return FileError(f"{self.lengths.file} is damaged: {what}. Copy or make it again.")

        if any(chunk.min() < 0 for chunk in self.lengths.chunks()):
            raise damaged("a sequence has a negative length")
        expected = byte_offsets(self.lengths, self.tokens.dtype)
        if not all(map(np.array_equal, expected, self.offsets.chunks())):
            raise damaged("its sequences do not lie back to back")
        previous = 0
        for number, chunk in enumerate(self.document_index.chunks()):
            if chunk[0] < previous or np.any(chunk[1:] < chunk[:-1]) or (number == 0 and chunk[0]):
                raise damaged("its document boundaries do not count up from 0")
            previous = chunk[-1]
        if previous != self.lengths.size:
            raise damaged(f"its documents end at sequence {previous:,} of {self.lengths.size:,}")


def byte_offsets(lengths: Section, dtype: np.dtype[Any]) -> Iterator[NDArray[np.int64]]:
    """Where sequences of these lengths start when they lie back to back."""
    done = 0
    for chunk in lengths.chunks():
        ends = done + np.cumsum(chunk, dtype=np.int64)
        done = int(ends[-1])
        yield (ends - chunk) * dtype.itemsize


def _size(file: str) -> int:
    found = storage.size(file)
    if found is None:
        raise FileError(f"{file} is missing. Copy the .bin and the .idx together.")
    return found
