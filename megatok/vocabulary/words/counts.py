"""Tables of distinct words with their counts: adding them up within a bound on memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from megatok.tokenizer.engines.texts import Texts
from megatok.vocabulary.words.splitting import Splitting

_CHUNKS_AT_ONCE = 1 << 16  # as Python strings
_TEXT_AT_ONCE = 8 << 20  # bytes: the more are counted in one table, the fewer tables are added
_CHUNK_BYTES_HELD = 32 << 20


@dataclass(frozen=True)
class WordCounts:
    words: Any
    """An Arrow array of large strings."""
    counts: NDArray[np.int64]
    dropped_bytes: int = 0
    """The text of the words that were left out to save memory, each as often as it occurred."""

    @classmethod
    def added(cls, tables: Sequence["WordCounts"]) -> "WordCounts":
        """With one row for each distinct word."""
        nothing = cls(pa.array([], pa.large_string()), np.zeros(0, np.int64))
        tables = [nothing, *tables]
        rows = pa.concat_arrays([table.words for table in tables]).dictionary_encode()
        counts = np.zeros(len(rows.dictionary), np.int64)
        np.add.at(counts, rows.indices.to_numpy(), np.concatenate([each.counts for each in tables]))
        return cls(rows.dictionary, counts, sum(table.dropped_bytes for table in tables))

    def __len__(self) -> int:
        return len(self.counts)

    def as_dict(self) -> dict[str, int]:
        return dict(zip(self.words.to_pylist(), self.counts.tolist(), strict=True))

    def texts(self) -> Texts:
        """The words, over the same bytes."""
        _, offsets, content = self.words.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(self) + 1, 8 * self.words.offset)
        return Texts(memoryview(content).cast("B")[bounds[0] : bounds[-1]], bounds - bounds[0])

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each word's, in bytes."""
        sizes: NDArray[np.int64] = pc.binary_length(self.words).to_numpy()
        return sizes

    @property
    def table_bytes(self) -> int:
        """The size of the words, each written once on a line of its own."""
        return int(self.sizes.sum()) + len(self)

    @property
    def text_bytes(self) -> int:
        """The size of the text that the words make up."""
        return int(self.sizes @ self.counts.astype(float))

    @property
    def dropped_share(self) -> float:
        return self.dropped_bytes / max(self.dropped_bytes + self.text_bytes, 1)

    def selected(self, is_kept: NDArray[np.bool_]) -> "WordCounts":
        return replace(self, words=self.words.filter(is_kept), counts=self.counts[is_kept])

    def within(self, table_bytes: int) -> "WordCounts":
        """Without the rarest words, and among those the longest. Words alike in both go together.

        So the order of the rows does not matter.
        """
        if self.table_bytes <= table_bytes:
            return self
        sizes, counts = self.sizes, self.counts
        order = np.lexsort((sizes, -counts))
        first_out = order[np.cumsum(sizes[order] + 1).searchsorted(table_bytes, "right")]
        count, size = counts[first_out], sizes[first_out]
        kept = self.selected((counts > count) | ((counts == count) & (sizes < size)))
        return replace(kept, dropped_bytes=self.dropped_bytes + self.text_bytes - kept.text_bytes)


class Sum:
    """A growing sum of tables. It holds at most twice `table_bytes`, and is then cut to that."""

    def __init__(self, table_bytes: int) -> None:
        self._limit = table_bytes
        self._tables: list[WordCounts] = []
        self.held_bytes = 0

    def add(self, table: WordCounts) -> None:
        self._tables.append(table)
        self.held_bytes += table.table_bytes
        if self.held_bytes > 2 * self._limit:  # adding up at each turn would take quadratic time
            whole = WordCounts.added(self._tables)
            if whole.table_bytes > 1.5 * self._limit:  # or it would soon be full again
                whole = whole.within(self._limit)
            self._tables, self.held_bytes = [whole], whole.table_bytes

    def total(self) -> WordCounts:
        self._tables = [WordCounts.added(self._tables)]
        pa.default_memory_pool().release_unused()  # numpy cannot use what Arrow keeps
        return self._tables[0]


def count_in(batches: Iterable[Texts], splitting: Splitting, *, table_bytes: int) -> WordCounts:
    """The words of these texts. Distinct chunks are gathered first, so that few are split twice."""
    words, gathered = Sum(table_bytes), list[WordCounts]()
    for distinct in _distinct_chunks(batches, splitting):
        gathered.append(distinct)
        if sum(each.words.nbytes for each in gathered) > _CHUNK_BYTES_HELD:
            words.add(split_further(WordCounts.added(gathered), splitting))
            gathered = []
    words.add(split_further(WordCounts.added(gathered), splitting))
    return words.total()


def _distinct_chunks(batches: Iterable[Texts], splitting: Splitting) -> Iterable[WordCounts]:
    def counted(arrays: list[Any]) -> WordCounts:
        found = pc.value_counts(pa.chunked_array(arrays, pa.large_string()))
        return WordCounts(found.field("values"), found.field("counts").to_numpy())

    arrays, size = [], 0
    for texts in batches:
        arrays.append(splitting.chunks(texts))
        size += len(texts.utf8)
        if size >= _TEXT_AT_ONCE:
            yield counted(arrays)
            arrays, size = [], 0
    yield counted(arrays)


def split_further(chunks: WordCounts, splitting: Splitting) -> WordCounts:
    """The words of counted chunks. A word may have several rows."""
    is_word = splitting.is_one_word(chunks.words).to_numpy(zero_copy_only=False)
    rest = chunks.selected(~is_word)
    words, counts = [chunks.words.filter(is_word)], [chunks.counts[is_word]]
    for start in range(0, len(rest), _CHUNKS_AT_ONCE):
        some = slice(start, start + _CHUNKS_AT_ONCE)
        lists = pa.array(splitting.words(rest.words[some].to_pylist()), pa.list_(pa.large_string()))
        words.append(lists.flatten())
        counts.append(rest.counts[some].repeat(lists.value_lengths().to_numpy()))
    return WordCounts(pa.concat_arrays(words), np.concatenate(counts), chunks.dropped_bytes)
