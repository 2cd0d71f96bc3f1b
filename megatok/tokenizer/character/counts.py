"""Counting the characters of a corpus, and choosing those that get an id."""

from codecs import utf_32_le_encode
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from megatok.checks import replace_surrogates
from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Spellings

Order = Literal["appearance", "sorted"]
_UTF32 = np.dtype("<u4")
_CODE_POINTS = 0x110000
_BLOCK_CHARACTERS = 1 << 20


def code_points(text: str) -> NDArray[np.uint32]:
    """Fails on a surrogate."""
    return np.frombuffer(utf_32_le_encode(text)[0], _UTF32)  # str.encode would look the codec up


def count_characters(texts: Iterable[str], *, skipping: Spellings) -> dict[str, int]:
    """How often each character occurs outside `skipping`, in the order of first appearance."""
    counts = np.zeros(_CODE_POINTS, np.int64)
    found: list[int] = []
    for block in _blocks(texts, skipping):
        codes = code_points(replace_surrogates(block))
        new, firsts = np.unique(codes[counts.take(codes) == 0], return_index=True)
        found += new[firsts.argsort()].tolist()
        in_block = np.bincount(codes)
        counts[: len(in_block)] += in_block
    return dict(zip(map(chr, found), counts[found].tolist(), strict=True))


def choose(counts: dict[str, int], *, min_count: int, room: int | None, order: Order) -> list[str]:
    """The commonest characters that fit. Ties go by code point, so not by the corpus's order."""
    frequent = [character for character, count in counts.items() if count >= min_count]
    kept = set(sorted(frequent, key=lambda character: (-counts[character], character))[:room])
    return sorted(kept) if order == "sorted" else [each for each in frequent if each in kept]


def _blocks(texts: Iterable[str], skipping: Spellings) -> Iterator[str]:
    """The texts without `skipping`, joined so that numpy is not called for each."""
    runs: list[str] = []
    size = 0
    for text in texts:
        if not isinstance(text, str):
            raise TokenizationError(
                f"Expected strings to train on, but found {type(text).__name__} {text!r:.60}."
            )
        position = 0
        for start, end in skipping.find(text):
            runs.append(text[position:start])
            position = end
        runs.append(text[position:])
        size += len(text) + 1
        if size >= _BLOCK_CHARACTERS:
            yield "".join(runs)
            runs, size = [], 0
    yield "".join(runs)
