"""One codebook in a vocabulary: from codes to the ids of a span, and back."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.errors import TokenizationError
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.layout import as_ranges
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.motion.spelling import Spelling

Codes = list[int] | list[list[int]]
"""A code for each frame, or with several levels a list of them for each frame."""

NO_ID = -1

Blame = Callable[[int, str], TokenizationError]
"""Makes the error for a position, and what is wrong with the token there."""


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
        def blame(position: int, fault: str) -> TokenizationError:
            token = codec.inv_vocab.get(ids[position], "padding")
            return TokenizationError(
                f"Malformed motion: {token!r} (id {ids[position]}) at position {position} {fault}. "
                "Give only the generated ids, and generate with megatok.model.MotionSpanProcessor."
            )

        spans = []
        for start, stop in self._borders(ids, blame):
            # Models that were trained on spelled-out spans write spaces between the codes.
            inside = [at for at in range(start + 1, stop - 1) if not self._is_space(ids[at], codec)]
            self._check_frames(ids, inside, stop - 1, blame, may_hide=False)
            codes = [self._levels_and_codes[ids[at]][1] for at in inside]
            spans.append(MotionSpan(start, stop, in_frames(codes, self.levels)))
        return spans

    def check_text(self, text: str, codec: Codec) -> None:
        """Hold the codes that a conversation spells to whole frames, with markers or without."""
        words, position = [], 0
        for start, end in codec.marker_search.find(text):
            words += [text[position:start].strip(), text[start:end]]
            position = end
        words = list(filter(None, [*words, text[position:].strip()]))
        markers = codec.all_markers()
        ids = [markers.get(word, NO_ID) for word in words]

        def blame(position: int, fault: str) -> TokenizationError:
            before = "".join(words[max(position - 3, 0) : position])[-60:]
            return TokenizationError(
                f"Malformed motion: {words[position]!r:.60} after {before!r} {fault}. Write whole "
                f"frames of {self.levels} code(s) between {self.spelling.begin} and "
                f"{self.spelling.end}, or check the codebook's levels."
            )

        outside = set(range(len(ids)))
        for start, stop in self._borders(ids, blame, allow_bare=True):
            self._check_frames(ids, range(start + 1, stop - 1), stop - 1, blame, may_hide=True)
            outside -= set(range(start, stop))
        runs = groupby(range(len(ids)), lambda at: at in outside and ids[at] in self.numbers)
        for bare in (list(run) for is_bare, run in runs if is_bare):
            self._check_frames(ids, bare, bare[-1], blame, may_hide=False)

    def _borders(
        self, ids: Sequence[int], blame: Blame, *, allow_bare: bool = False
    ) -> Iterator[Span]:
        start = None
        for position, token_id in enumerate(ids):
            if start is not None:
                if token_id == self.end:
                    yield start, position + 1
                    start = None
            elif token_id == self.begin:
                start = position
            elif token_id == self.end or (token_id in self.numbers and not allow_bare):
                raise blame(position, "stands outside any span")
        if start is not None:
            raise blame(start, "opens a span that never ends")

    def _check_frames(
        self, ids: Sequence[int], inside: Sequence[int], end: int, blame: Blame, *, may_hide: bool
    ) -> None:
        """`inside` are the positions of a span's codes, and `end` is that of its end marker."""
        for count, position in enumerate(inside):
            if may_hide and ids[position] == self.mask:
                continue
            if ids[position] not in self._levels_and_codes:
                raise blame(position, "stands in a span, but is no code")
            level, _ = self._levels_and_codes[ids[position]]
            if level != (due := count % self.levels):
                raise blame(position, f"is of level {level}, where {due} is due")
        if len(inside) % self.levels:
            raise blame(end, "ends a span in the middle of a frame")

    def _is_space(self, token_id: int, codec: Codec) -> bool:
        if token_id in self.numbers or token_id not in codec.inv_vocab:
            return False
        piece = codec.piece(token_id)
        return piece is not None and piece.inside.isspace()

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
