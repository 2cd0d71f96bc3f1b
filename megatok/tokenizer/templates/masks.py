"""From the characters of a rendering to its tokens, with no Python code for each token."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.media import Medium


class Rendered(NamedTuple):
    """A conversation as text."""

    text: str
    literal: list[Span]
    """The characters that no control token may cover."""
    trained: list[Span]
    media: list[Medium]
    notes: Counter[str]

    def up_to(self, size: int) -> "Rendered":
        """Only its first `size` characters."""
        return Rendered(
            self.text[:size],
            [span for span in self.literal if span[1] <= size],
            [(start, min(end, size)) for start, end in self.trained if start < size],
            [medium for medium in self.media if medium.whole[1] <= size],
            self.notes,
        )


class Tokens(NamedTuple):
    """A conversation as ids."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    """Whether each id is trained. It is not shifted."""
    media: list[Medium]


def tokens_of(
    rendered: Rendered,
    ids: NDArray[Any],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    special_ids: frozenset[int],
) -> Tokens:
    """`starts` and `ends` are the characters of each id. One that touches a span belongs to it."""
    text, mask = rendered.text, np.zeros(len(ids), np.bool_)

    def only_its_space(index: int, start: int, end: int) -> bool:
        """A header's token that has merely swallowed the space beside it stays a header."""
        shared = text[max(start, starts.item(index)) : min(end, ends.item(index))]
        return ids.item(index) in special_ids and shared.isspace()

    trained = [span for span in rendered.trained if span[0] < span[1]]
    for (start, end), (first, stop) in zip(trained, touching(trained, starts, ends), strict=True):
        if first < stop and starts.item(first) < start and only_its_space(first, start, end):
            first += 1
        if first < stop and ends.item(stop - 1) > end and only_its_space(stop - 1, start, end):
            stop -= 1
        mask[first:stop] = True
    media = [
        Medium(kind, *touching([placeholder, whole], starts, ends))
        for kind, placeholder, whole in rendered.media
    ]
    return Tokens(ids.astype(np.int64), mask, media)


def touching(spans: list[Span], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[Span]:
    """For each span of characters, the run of tokens that touch it."""
    firsts = ends.searchsorted([start for start, _ in spans], "right")
    stops = starts.searchsorted([end for _, end in spans], "left")
    return list(zip(firsts.tolist(), stops.tolist(), strict=True))


def expanded(tokens: Tokens, sizes: Sequence[int]) -> Tokens:
    """`tokens` with the placeholder of each image or video repeated."""
    if not tokens.media:
        return tokens
    repeats = np.ones(len(tokens.ids), np.int64)
    repeats[[medium.placeholder[0] for medium in tokens.media]] = sizes
    moved = np.concatenate([[0], repeats.cumsum()]).item
    media = [
        Medium(kind, (moved(start), moved(end)), (moved(first), moved(stop)))
        for kind, (start, end), (first, stop) in tokens.media
    ]
    return Tokens(tokens.ids.repeat(repeats), tokens.mask.repeat(repeats), media)
