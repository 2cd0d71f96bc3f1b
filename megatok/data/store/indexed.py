"""Megatron's .bin and .idx files.

The .bin is the ids, back to back. With S sequences and D documents, the .idx is:

    9 bytes   "MMIDIDX" and two zeros        int32[S]    each sequence's length, in tokens
    uint64    version, 1                     int64[S]    its offset in the .bin, in bytes
    uint8     the dtype's code               int64[D+1]  each document's first sequence, then S
    uint64    S, then D + 1                  int8[S]     modes, in multimodal files only
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatok.errors import FileError

MAX_SEQUENCES = 2**31 - 1  # Megatron's sample index holds sequence numbers as int32
CHUNK_ITEMS = 1 << 17
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2")), start=1))
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

Prefix = str | os.PathLike[str]


def dtype_for(vocab_size: int) -> np.dtype[Any]:
    """Megatron's choice, with its odd threshold."""
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


def file_of(prefix: Prefix, suffix: str) -> Path:
    return Path(f"{os.fspath(prefix)}{suffix}")


def as_prefix(path: Prefix) -> str:
    """A dataset's prefix, also when given the name of one of its files."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122 - a prefix is a string, not a path
    is_file = suffix in (".bin", ".idx", ".json") and not file_of(path, ".idx").exists()
    return stem if is_file else os.fspath(path)


def checksum(path: Path) -> str:
    return _digest_of(path).hexdigest()


def _digest_of(path: Path) -> xxhash.xxh3_128:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(CHUNK_ITEMS):
            digest.update(block)
    return digest


class Section(NamedTuple):
    """An array inside a file."""

    path: Path
    dtype: np.dtype[Any]
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size * self.dtype.itemsize

    def mapped(self) -> NDArray[Any]:
        if not self.size:  # nothing cannot be mapped
            return np.empty(0, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.start, (self.size,)))

    def chunks(self) -> Iterator[NDArray[Any]]:
        """The array a part at a time. Unlike a mapping, this keeps no pages resident."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, CHUNK_ITEMS):
                yield np.fromfile(file, self.dtype, min(CHUNK_ITEMS, self.size - done))


class Sections(NamedTuple):
    """Where a dataset's arrays lie. `of` checks the header against the files' sizes."""

    tokens: Section
    lengths: Section
    offsets: Section
    document_index: Section
    modes: Section | None

    @classmethod
    def of(cls, prefix: Prefix) -> "Sections":
        idx, bin = file_of(prefix, ".idx"), file_of(prefix, ".bin")
        try:
            idx_bytes, bin_bytes = idx.stat().st_size, bin.stat().st_size
            with idx.open("rb") as file:
                header = file.read(_HEADER.size)
        except OSError as error:
            raise FileError(
                f"Cannot read {error.filename}: {error.strerror}. "
                "Give a dataset's prefix, such as out/web_text_document."
            ) from error
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise FileError(f"{idx} does not start as a Megatron index does. Check the prefix.")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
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
            expected = int(offsets.mapped()[-1]) + int(lengths.mapped()[-1]) * dtype.itemsize
        if bin_bytes != expected:
            raise FileError(
                f"{bin} has {bin_bytes:,} bytes, but its index calls for {expected:,}. "
                "It is cut short, or belongs to another index: copy or make both again."
            )
        tokens = Section(bin, dtype, 0, bin_bytes // dtype.itemsize)
        return cls(
            tokens, lengths, offsets, documents, modes if idx_bytes > documents.end else None
        )


class IndexedReader:
    """A .bin/.idx pair as a list of sequences. It needs no torch, and its arrays outlive it."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = as_prefix(prefix)
        sections = Sections.of(self.prefix)
        self.dtype = sections.tokens.dtype
        self.tokens = sections.tokens.mapped()
        self.lengths = sections.lengths.mapped()
        self.offsets = sections.offsets.mapped()
        self.document_index = sections.document_index.mapped()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        start, length = int(self.offsets[sequence]), int(self.lengths[sequence])
        start, misaligned = divmod(start, self.dtype.itemsize)
        if misaligned or not 0 <= start <= start + length <= len(self.tokens):
            raise FileError(f"Sequence {sequence} lies outside {self.prefix}.bin. Make it again.")
        return self.tokens[start : start + length]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def document(self, number: int) -> list[NDArray[Any]]:
        """A document's sequences: none if it is empty, several if split into sentences."""
        first, stop = int(self.document_index[:-1][number]), int(self.document_index[1:][number])
        if not 0 <= first <= stop <= len(self):
            raise FileError(f"Document {number} lies outside {self.prefix}.idx. Make it again.")
        return [self[sequence] for sequence in range(first, stop)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prefix,)


class Documents(NamedTuple):
    """Some documents, ready to be written."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int32]
    """Tokens per sequence."""
    sizes: NDArray[np.int64]
    """Sequences per document."""


class Spool:
    """A file that is only appended to, with a running checksum. It can pick up from a `mark`."""

    def __init__(self, path: Path, mark: tuple[int, str] | None = None) -> None:
        self.path = path
        self.file: BinaryIO = path.open("ab")
        self.size = mark[0] if mark else 0
        self.file.truncate(min(self.size, path.stat().st_size))
        self._digest = _digest_of(path)

    def append(self, content: bytes | NDArray[Any]) -> None:
        buffer = content if isinstance(content, bytes) else content.data
        self.size += self.file.write(buffer)
        self._digest.update(buffer)

    def mark(self) -> tuple[int, str]:
        """The size and checksum so far."""
        self.file.flush()
        return self.size, self._digest.hexdigest()

    def section(self, dtype: type[np.generic]) -> Section:
        self.file.flush()
        return Section(self.path, np.dtype(dtype), 0, self.size // np.dtype(dtype).itemsize)


class IndexedWriter:
    """Writes a dataset in constant memory: the index's arrays wait in spools until the end."""

    SPOOLS = ("bin", "lengths", "documents", "modes", "idx")

    def __init__(self, dtype: np.dtype[Any], spools: dict[str, Spool]) -> None:
        self.dtype = dtype
        self.bin, self.lengths, self.boundaries, self.modes, self.idx = map(
            spools.__getitem__, self.SPOOLS
        )

    @property
    def tokens(self) -> int:
        return self.bin.size // self.dtype.itemsize

    @property
    def sequences(self) -> int:
        return self.lengths.size // 4

    @property
    def documents(self) -> int:
        return self.boundaries.size // 8

    def add(self, documents: Documents) -> None:
        if self.sequences + len(documents.lengths) > MAX_SEQUENCES:
            raise FileError(
                f"Megatron cannot sample from over {MAX_SEQUENCES:,} sequences in one dataset. "
                "Use --shard, and join the parts with 'megatok blend'."
            )
        self.boundaries.append(self.sequences + np.cumsum(documents.sizes, dtype=np.int64))
        self.lengths.append(documents.lengths)
        self.bin.append(documents.tokens)

    def add_dataset(self, source: Sections) -> None:
        for number, boundaries in enumerate(source.document_index.chunks()):
            self.boundaries.append(self.sequences + boundaries[number == 0 :])
        parts = ((self.lengths, source.lengths), (self.bin, source.tokens))
        for spool, section in (*parts, (self.modes, source.modes)):
            for chunk in section.chunks() if section else ():
                spool.append(chunk)

    def write_index(self) -> None:
        self.idx.append(
            _HEADER.pack(_MAGIC, 1, _CODES[self.dtype], self.sequences, self.documents + 1)
        )
        lengths = self.lengths.section(np.int32)
        for chunk in lengths.chunks():
            self.idx.append(chunk)
        for chunk in byte_offsets(lengths, self.dtype):
            self.idx.append(chunk)
        self.idx.append(np.zeros(1, np.int64))
        for section in (self.boundaries.section(np.int64), self.modes.section(np.int8)):
            for chunk in section.chunks():
                self.idx.append(chunk)


def byte_offsets(lengths: Section, dtype: np.dtype[Any]) -> Iterator[NDArray[np.int64]]:
    """Where sequences of these lengths start when they lie back to back."""
    done = 0
    for chunk in lengths.chunks():
        ends = done + np.cumsum(chunk, dtype=np.int64)
        done = int(ends[-1])
        yield (ends - chunk) * dtype.itemsize
