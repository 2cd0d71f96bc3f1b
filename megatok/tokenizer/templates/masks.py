"""From the characters of a rendering to its tokens, with no Python code for each token."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.media import Medium
from megatok.tokenizer.templates.sample import Sample


class Transcript(NamedTuple):
    """A conversation as the text to encode, with the characters that are trained."""

    text: str
    literal: list[Span]
    """The characters that no control token may cover."""
    trained: list[Span]
    media: list[Medium]
    notes: Counter[str]

    def up_to(self, size: int) -> "Transcript":
        """Only its first `size` characters."""
        return Transcript(
            self.text[:size],
            [span for span in self.literal if span[1] <= size],
            [(start, min(end, size)) for start, end in self.trained if start < size],
            [medium for medium in self.media if medium.span[1] <= size],
            self.notes,
        )

    def after(self, start: int) -> "Transcript":
        """Only its characters from `start` on."""

        def moved(span: Span) -> Span:
            return max(span[0] - start, 0), span[1] - start

        return Transcript(
            self.text[start:],
            [moved(span) for span in self.literal if span[1] > start],
            [moved(span) for span in self.trained if span[1] > start],
            [each._replace(span=moved(each.span)) for each in self.media if each.span[1] > start],
            self.notes,
        )


def sample_of(
    transcript: Transcript,
    ids: NDArray[Any],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    special_ids: frozenset[int],
) -> Sample:
    """`starts` and `ends` are the characters of each id. One that touches a span belongs to it."""
    text, mask = transcript.text, np.zeros(len(ids), np.bool_)

    def only_its_space(index: int, start: int, end: int) -> bool:
        """A header's token that has merely swallowed the space beside it stays a header."""
        shared = text[max(start, starts.item(index)) : min(end, ends.item(index))]
        return ids.item(index) in special_ids and shared.isspace()

    trained = [span for span in transcript.trained if span[0] < span[1]]
    for (start, end), (first, stop) in zip(trained, touching(trained, starts, ends), strict=True):
        if first < stop and starts.item(first) < start and only_its_space(first, start, end):
            first += 1
        if first < stop and ends.item(stop - 1) > end and only_its_space(stop - 1, start, end):
            stop -= 1
        mask[first:stop] = True
    images = [medium.span for medium in transcript.media]
    images = images and touching(images, starts, ends)
    return Sample(ids.astype(np.int64), mask, images, transcript.notes)


def touching(spans: list[Span], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[Span]:
    """For each span of characters, the run of tokens that touch it."""
    firsts = ends.searchsorted([start for start, _ in spans], "right")
    stops = starts.searchsorted([end for _, end in spans], "left")
    return list(zip(firsts.tolist(), stops.tolist(), strict=True))
