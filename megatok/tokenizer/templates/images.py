"""Giving each image of a conversation as many positions as its features take."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.formats import IMAGE

MAX_IMAGE_POSITIONS = 1 << 24


def expand_images(
    ids: NDArray[np.int64],
    mask: NDArray[np.bool_],
    spans: Sequence[Span],
    *,
    image_id: int | None,
    tags: tuple[str, str],
    num_images: int | None,
    image_tokens: Any,
) -> tuple[NDArray[np.int64], NDArray[np.bool_], list[Span]]:
    """Ids and mask with each placeholder repeated, and the ids of each image with its tags."""
    places: list[int] = [] if image_id is None else np.flatnonzero(ids == image_id).tolist()
    is_each = isinstance(image_tokens, list | tuple | np.ndarray)
    sizes: list[Any] = list(image_tokens) if is_each else [image_tokens] * len(places)
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in sizes) or (
        sum(map(int, sizes)) > MAX_IMAGE_POSITIONS
    ):
        raise TokenizationError(
            f"image_tokens is {image_tokens!r:.60}. Give whole numbers from 1, which come to at "
            f"most {MAX_IMAGE_POSITIONS:,} in a conversation."
        )
    for given in (num_images, len(sizes)):
        if given not in (None, len(places)):
            raise TokenizationError(
                f"The conversation has {len(places)} {IMAGE} placeholder(s) for {given} image(s). "
                "Give one placeholder for each image."
            )
    if not places:
        return ids, mask, []
    repeats = np.ones(len(ids), np.int64)
    repeats[places] = sizes
    starts = np.concatenate([[0], repeats.cumsum()])
    images = []
    for place in places:
        start, end = spans[place][0] - len(tags[0]), spans[place][1] + len(tags[1])
        first = bisect_right(spans, start, key=lambda span: span[1])
        stop = bisect_left(spans, end, key=lambda span: span[0])
        images.append((int(starts[first]), int(starts[stop])))
    return ids.repeat(repeats), mask.repeat(repeats), images
