"""Many texts in one buffer of UTF-8, so that they go from a file to an engine as bytes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, cast, overload

import numpy as np
from numpy.typing import NDArray

from megatok.checks import replace_surrogates
from megatok.tokenizer.engines.encoded import Array, lengths_of

_FEWEST_TEXTS_FOR_ARROW = 1 << 11  # fewer are joined before Arrow's functions are imported


class Texts(Sequence[str]):
    """Laid out as an Arrow array of strings. A text becomes a Python string when it is asked for.

    Args:
        utf8: The texts back to back. Each must be valid UTF-8, which engines take on trust.
        offsets: Where each starts, from 0, and where the last one ends.
    """

    def __init__(self, utf8: bytes | memoryview, offsets: NDArray[np.int64]) -> None:
        self.utf8, self.offsets = memoryview(utf8), offsets
        self._strings: list[str | None] = [None] * len(self)

    @classmethod
    def of(cls, strings: Sequence[str]) -> "Texts":
        """A lone surrogate becomes U+FFFD."""
        if isinstance(strings, Texts):
            return strings
        try:
            contents = list(map(str.encode, strings))
        except UnicodeEncodeError:
            return cls.of(list(map(replace_surrogates, strings)))
        texts = cls(b"".join(contents), _offsets(lengths_of(contents)))
        texts._strings = list(strings)
        return texts

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> "Texts":
        if len(parts) == 1:
            return parts[0]
        sizes = np.concatenate([np.empty(0, np.int64), *(part.sizes for part in parts)])
        return cls(b"".join([part.utf8 for part in parts]), _offsets(sizes))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Texts": ...
    def __getitem__(self, index: int | slice) -> "str | Texts":
        if isinstance(index, slice):
            return self._slice(index)
        text = self._strings[index]
        if text is None:
            index %= len(self)
            content = self.utf8[self._bounds[index] : self._bounds[index + 1]]
            text = self._strings[index] = str(content, "utf-8")
        return text

    def __iter__(self) -> Iterator[str]:
        if None in self._strings:
            self._strings = [str(content, "utf-8") for content in self.contents()]
        return iter(cast(list[str], self._strings))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """In bytes."""
        return self.offsets[1:] - self.offsets[:-1]

    def contents(self) -> list[memoryview]:
        """Each text's bytes."""
        utf8 = self.utf8
        return [utf8[start:end] for start, end in pairwise(self._bounds)]

    def framed(self, before: bytes, after: bytes) -> bytes:
        """All texts' bytes, each with these around it."""
        if len(self) < _FEWEST_TEXTS_FOR_ARROW:
            contents: list[bytes | memoryview] = list(self.contents())
            if contents:
                contents[0] = before + contents[0]
                contents[-1] = b"".join([contents[-1], after])
            return (after + before).join(contents)
        import pyarrow.compute

        edges = Texts(before + after, _offsets(lengths_of([before, after, b""]))).as_arrow()
        join = pyarrow.compute.binary_join_element_wise
        _, offsets, content = join(edges[0], self.as_arrow(), edges[1], edges[2]).buffers()
        return bytes(content[: np.frombuffer(offsets, np.int64)[len(self)]])

    def as_arrow(self) -> Any:
        """An array of bytes over the same memory. `pyarrow.array` would import pandas."""
        import pyarrow

        buffers = [None, pyarrow.py_buffer(self.offsets), pyarrow.py_buffer(self.utf8)]
        return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(self), buffers)

    def indices_at(self, positions: Array) -> Array:
        """For each of these positions in the buffer, the text that holds it."""
        return self.offsets.searchsorted(positions, "right") - 1

    def select(self, is_kept: NDArray[np.bool_]) -> "Texts":
        return Texts(self._bytes_of(is_kept), _offsets(self.sizes[is_kept]))

    def blanked(self, indices: Sequence[int]) -> "Texts":
        """With an empty text in the place of each of these."""
        if not indices:
            return self
        is_kept = np.ones(len(self), bool)
        is_kept[indices] = False
        return Texts(self._bytes_of(is_kept), _offsets(self.sizes * is_kept))

    def _bytes_of(self, is_kept: NDArray[np.bool_]) -> bytes:
        """Neighbours are copied in one piece."""
        padded = np.concatenate([[False], is_kept, [False]])
        edges = self.offsets[padded[1:] != padded[:-1]].tolist()
        runs = zip(edges[::2], edges[1::2], strict=True)
        return b"".join([self.utf8[start:end] for start, end in runs])

    def _slice(self, part: slice) -> "Texts":
        first, stop, step = part.indices(len(self))
        if (first, stop, step) == (0, len(self), 1):
            return self
        if step != 1:
            raise ValueError("Texts are sliced in steps of 1.")
        offsets = self.offsets[first : max(first, stop) + 1]
        texts = Texts(self.utf8[offsets[0] : offsets[-1]], offsets - offsets[0])
        texts._strings = self._strings[part]
        return texts

    @cached_property
    def _bounds(self) -> list[int]:
        bounds: list[int] = self.offsets.tolist()
        return bounds


def _offsets(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets
