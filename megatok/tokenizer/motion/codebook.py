"""One codebook in a vocabulary: from codes to the ids of a span, and back."""

import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.layout import as_ranges
from megatok.tokenizer.motion.spelling import Spelling

Codes = list[int] | list[list[int]]
"""A code for each frame, or with several levels a list of them for each frame."""

NO_ID = -1


class MotionSpan(NamedTuple):
    """`ids[start:stop]` is the span, markers included."""

    start: int
    stop: int
    codes: Codes


class Codebook:
    """The ids of a codebook's tokens.

    Attributes:
        begin, end, mask: The ids of the markers around a span, and of a hidden code.
        level_sizes: The number of codes on each level.
        code_ids: `code_ids[level, code]` is that code's id, or -1 past the end of its level.
    """

    def __init__(
        self, spelling: Spelling, level_sizes: tuple[int, ...], ids: Mapping[str, int]
    ) -> None:
        self.spelling, self.level_sizes, self.levels = spelling, level_sizes, len(level_sizes)
        self.begin, self.end, self.mask = ids[spelling.begin], ids[spelling.end], ids[spelling.mask]
        in_order = list(map(ids.__getitem__, spelling.codes))
        borders = accumulate(level_sizes, initial=0)
        self._level_ids = [in_order[first:stop] for first, stop in pairwise(borders)]
        self.code_ids: NDArray[np.int64] = np.full((self.levels, max(level_sizes)), NO_ID, np.int64)
        for row, level_ids in zip(self.code_ids, self._level_ids, strict=True):
            row[: len(level_ids)] = level_ids
        self.code_ids.flags.writeable = False
        # Making a thousand Python ints takes longer than all else in `encode`.
        self._ready_ids = np.array(in_order, object)
        self._first_numbers = np.cumsum([0, *level_sizes[:-1]])

    @cached_property
    def ranges(self) -> tuple[range, ...]:
        """The ids of the codes. No range crosses from one level into the next."""
        return tuple(ids for level_ids in self._level_ids for ids in as_ranges(level_ids))

    @cached_property
    def numbers(self) -> dict[int, int]:
        """By id, the number with which a code is spelled."""
        return {token_id: number for number, token_id in enumerate(self._ready_ids)}

    # Codes to ids.

    def encode(self, codes: ArrayLike) -> list[int]:
        frames = self._as_frames(codes)
        if self.levels == 1:
            numbers = frames.ravel()
        elif (frames < self.level_sizes).all():
            numbers = (frames + self._first_numbers).ravel()
        else:
            raise self._out_of_range(frames)
        try:
            ids: list[int] = self._ready_ids.take(numbers).tolist()
        except IndexError:
            raise self._out_of_range(frames) from None
        ids.insert(0, self.begin)
        ids.append(self.end)
        return ids

    def _as_frames(self, codes: Any) -> NDArray[np.integer[Any]]:
        """`codes` with one row per frame. None of them wraps around when used as an index."""
        if type(codes) is list and self.levels == 1:
            try:  # several times as fast as numpy at reading a list, and refuses what is negative
                packed = struct.Struct(f"{len(codes)}I").pack(*codes)
                return np.frombuffer(packed, np.uint32)[:, None]
            except (struct.error, TypeError):
                pass
        try:
            frames = np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes)
        except (ValueError, TypeError, RuntimeError):  # ragged, or a tensor of floats
            frames = np.asarray(None)
        if frames.shape == (0,):
            return np.empty((0, self.levels), np.int64)
        # A VQ-VAE gives a batch of one. In a list, [[1, 2]] is more likely a frame of two levels.
        is_batch = frames.ndim == 3 or (frames.ndim == 2 and self.levels == 1)
        if is_batch and len(frames) == 1 and hasattr(codes, "shape"):
            frames = frames[0]
        if frames.ndim == 1 and self.levels == 1:
            frames = frames[:, None]
        if frames.shape[1:] != (self.levels,) or frames.dtype.kind not in "iu":
            shape = "(frames,)" if self.levels == 1 else f"(frames, {self.levels})"
            raise TokenizationError(
                f"Expected integer codes of shape {shape}, but found {frames.dtype} of shape "
                f"{frames.shape}: {codes!r:.60}. Give one motion, with a row for each frame."
            )
        frames = frames.astype(np.int64, copy=False)
        if frames.size and frames.min() < 0:
            raise self._out_of_range(frames)
        return frames

    def _out_of_range(self, frames: NDArray[np.integer[Any]]) -> TokenizationError:
        frame, level = np.argwhere((frames < 0) | (frames >= self.level_sizes))[0]
        where = "the codebook" if self.levels == 1 else f"level {level} of the codebook"
        return TokenizationError(
            f"The code {frames[frame, level]} in frame {frame} lies outside {where}. Give 0 to "
            f"{self.level_sizes[level] - 1}, or check the codebook's size."
        )

    # Ids to codes.

    def spans(self, ids: Sequence[int], codec: Codec) -> list[MotionSpan]:
        spans, start = [], None
        for position, token_id in enumerate(ids):
            if start is not None:
                if token_id == self.end:
                    spans.append(self._read_span(ids, start, position + 1, codec))
                    start = None
            elif token_id == self.begin:
                start = position
            elif token_id == self.end or token_id in self.numbers:
                raise _malformed(codec, ids, position, "stands outside any span")
        if start is not None:
            raise _malformed(codec, ids, start, "opens a span that never ends")
        return spans

    def _read_span(self, ids: Sequence[int], start: int, stop: int, codec: Codec) -> MotionSpan:
        codes: list[int] = []
        for position in range(start + 1, stop - 1):
            if ids[position] not in self._levels_and_codes:
                if _is_space(codec, ids[position]):  # models trained on spelled-out spans write it
                    continue
                raise _malformed(codec, ids, position, "stands in a span, but is no code")
            level, code = self._levels_and_codes[ids[position]]
            if level != (due := len(codes) % self.levels):
                raise _malformed(codec, ids, position, f"is of level {level}, where {due} is due")
            codes.append(code)
        if len(codes) % self.levels:
            raise _malformed(codec, ids, stop - 1, "ends a span in the middle of a frame")
        return MotionSpan(start, stop, in_frames(codes, self.levels))

    @cached_property
    def _levels_and_codes(self) -> dict[int, tuple[int, int]]:
        return {
            token_id: (level, code)
            for level, level_ids in enumerate(self._level_ids)
            for code, token_id in enumerate(level_ids)
        }


def in_frames(codes: list[int], levels: int) -> Codes:
    """From the codes of all levels, frame after frame."""
    if levels == 1:
        return codes
    return [codes[first : first + levels] for first in range(0, len(codes), levels)]


def _is_space(codec: Codec, token_id: int) -> bool:
    piece = codec.piece(token_id) if token_id in codec.inv_vocab else None
    return piece is not None and piece.inside.isspace()


def _malformed(codec: Codec, ids: Sequence[int], position: int, fault: str) -> TokenizationError:
    token = codec.inv_vocab.get(ids[position], "padding")
    return TokenizationError(
        f"Malformed motion: {token!r} (id {ids[position]}) at position {position} {fault}. "
        "Give only the generated ids, and generate with megatok.model.MotionSpanProcessor."
    )
