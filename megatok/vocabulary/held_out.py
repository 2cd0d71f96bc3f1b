"""A sample of a corpus's passages, which depends on their content alone."""

import re
from collections.abc import Iterable, Iterator

import xxhash

from megatok.tokenizer.engines.texts import Texts

_PASSAGE_BYTES = 4096  # a longer text is cut at the next word, so that one file can be a corpus
_WORD_START = re.compile(rb"(?<=[^\s]) |(?<=\n)[^\s]")
_MOST_BYTES = 256 << 10
_MOST_SHARE = 0.05


class HeldOut:
    """The passages with the lowest hashes, and how often each occurs."""

    def __init__(self) -> None:
        self._passages: dict[int, tuple[bytes, int]] = {}
        self._highest = 1 << 64  # no higher hash can be among them any more
        self._held_bytes = self._corpus_bytes = 0

    def watching(self, batches: Iterable[Texts]) -> Iterator[Texts]:
        for texts in batches:
            self._corpus_bytes += len(texts.utf8)
            for content in texts.contents():
                for passage in _passages(content):
                    if (key := xxhash.xxh3_64_intdigest(passage)) <= self._highest:
                        self._take(key, bytes(passage), 1)
            yield texts
        self._trim()

    def add(self, other: "HeldOut") -> None:
        self._corpus_bytes += other._corpus_bytes
        self._highest = min(self._highest, other._highest)
        for key, (passage, count) in other._passages.items():
            self._take(key, passage, count)

    def counted_texts(self) -> dict[str, int]:
        """With their repeats, they are a small share of the corpus."""
        self._trim()
        texts, room = {}, _MOST_SHARE * self._corpus_bytes
        for passage, count in self._passages.values():
            if len(passage) * count <= room:
                texts[passage.decode()] = count
                room -= len(passage) * count
        return texts

    def _take(self, key: int, passage: bytes, count: int) -> None:
        if key in self._passages:
            count += self._passages[key][1]
        else:
            self._held_bytes += len(passage)
        self._passages[key] = passage, count
        if self._held_bytes > 2 * _MOST_BYTES:
            self._trim()

    def _trim(self) -> None:
        passages, self._passages, self._held_bytes = self._passages, {}, 0
        for key in sorted(key for key in passages if key <= self._highest):
            self._passages[key] = passages[key]
            self._held_bytes += len(passages[key][0])
            if self._held_bytes >= _MOST_BYTES:
                self._highest = key
                break


def _passages(content: memoryview) -> Iterator[memoryview]:
    """Without empty ones, and without those in which no word starts for very long."""
    start = 0
    while start < len(content):
        found = _WORD_START.search(content, start + _PASSAGE_BYTES)
        end = found.start() if found else len(content)
        if end - start <= 4 * _PASSAGE_BYTES:
            yield content[start:end]
        start = end
