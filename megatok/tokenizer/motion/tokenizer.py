"""The codes of a motion VQ-VAE as tokens of a language model."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.core.decoding import Ids, as_id_list
from megatok.tokenizer.core.layout import Layout, as_ranges
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.loading import as_tokenizer
from megatok.tokenizer.motion import examples as motion_examples
from megatok.tokenizer.motion import spelling as motion_spelling
from megatok.tokenizer.motion.examples import MotionExample, Task
from megatok.tokenizer.motion.spelling import MASK_RATE

Codes = list[int] | list[list[int]]
"""A code for each frame, or with several levels a list of them for each frame."""


class MotionSpan(NamedTuple):
    """`ids[start:stop]` is the span, markers included."""

    start: int
    stop: int
    codes: Codes


class MotionTokenizer(ExtendedTokenizer):
    """`base` (ours, transformers', a folder or a Hub name) with a codebook and its markers added.

    Motion tokens are content, not control: text that spells one always gets its id, and
    `skip_special_tokens` keeps them.

    Attributes:
        motion_begin, motion_end, motion_mask: The ids of the markers, and of a hidden code.
        motion_code_ids: `motion_code_ids[level, code]` is that code's id.
    """

    backend = "motion"

    def __init__(
        self,
        base: Any,
        *,
        codebook_size: int,
        levels: int = 1,
        participants: Iterable[str | int] | None = None,
        spelling: str = "default",
    ) -> None:
        names = motion_spelling.spell(spelling, codebook_size, levels)
        if participants is not None and not isinstance(participants, str):
            participants = list(participants)
        tokens = names.in_order + motion_spelling.participant_tokens(participants)
        self.codebook_size, self.levels, self.spelling = int(codebook_size), int(levels), spelling
        self.participants = tuple(map(str, participants or ()))

        base = as_tokenizer(base)
        if spelling == "motiongpt":
            motion_spelling.check_motiongpt_size(
                len(names.codes), lambda token: base.token_id(token) is not None
            )
        ordinary = [token for token in tokens if token != motion_spelling.RAW_PAD]
        needs_pad = spelling == "raw" and base.roles.pad is None
        super().__init__(
            base,
            tokens=tokens,
            ordinary=ordinary,
            roles={"pad": motion_spelling.RAW_PAD} if needs_pad else None,
            parse_special=base.parse_special,
        )
        self._motion_ids = frozenset(map(self.markers.__getitem__, ordinary))
        self.special_ids -= self._motion_ids  # a checkpoint's own tokenizer may call them special

        self.motion_begin, self.motion_end = self.markers[names.begin], self.markers[names.end]
        self.motion_mask = self.markers[names.mask]
        code_ids = list(map(self.markers.__getitem__, names.codes))
        self.motion_code_ids: NDArray[np.int64] = np.array(code_ids, np.int64).reshape(levels, -1)
        self.motion_code_ids.flags.writeable = False
        self._span_markers = names.begin + names.end
        self._chat_encoders: dict[str, Any] = {}  # by template, which the builder sets later
        # Making a thousand Python ints takes longer than all else in `encode_motion`.
        self._ready_ids = np.array(code_ids, object).reshape(levels, -1)

    # Codes to ids.

    def encode_motion(self, codes: ArrayLike) -> list[int]:
        """The ids of a span, with its markers.

        `codes` is a list, array or tensor of shape (frames,), or (frames, levels).
        """
        frames = self._as_frames(codes)
        try:
            if self.levels == 1:
                ids: list[int] = self._ready_ids.take(frames.ravel()).tolist()
            else:
                ids = self._ready_ids[np.arange(self.levels), frames].ravel().tolist()
        except IndexError:
            raise self._out_of_range(frames) from None
        ids.insert(0, self.motion_begin)
        ids.append(self.motion_end)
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
        frame, level = np.argwhere((frames < 0) | (frames >= self.codebook_size))[0]
        return TokenizationError(
            f"The code {frames[frame, level]} in frame {frame} lies outside the codebook. Give 0 "
            f"to {self.codebook_size - 1}, or check motion_codebook_size."
        )

    # Ids to codes.

    def decode_motion(self, ids: Ids) -> Codes:
        """The codes of `ids`, which are one span with its markers and nothing else."""
        ids = as_id_list(ids)
        spans = self.motion_spans(ids)
        if len(spans) != 1 or spans[0].stop - spans[0].start != len(ids):
            raise TokenizationError(
                f"Expected one motion span and nothing else, but found {len(spans)} among "
                f"{len(ids)} ids. For ids with text around their spans, use motion_spans."
            )
        return spans[0].codes

    def motion_spans(self, ids: Ids) -> list[MotionSpan]:
        """Every span in a row of ids. Motion that is not in a well-formed span is an error."""
        ids = as_id_list(ids)
        spans, start = [], None
        for position, token_id in enumerate(ids):
            if start is not None:
                if token_id == self.motion_end:
                    spans.append(self._read_span(ids, start, position + 1))
                    start = None
            elif token_id == self.motion_begin:
                start = position
            elif token_id == self.motion_end or token_id in self._code_numbers:
                raise self._malformed(ids, position, "stands outside any span")
        if start is not None:
            raise self._malformed(ids, start, "opens a span that never ends")
        return spans

    def _read_span(self, ids: Sequence[int], start: int, stop: int) -> MotionSpan:
        codes: list[int] = []
        for position in range(start + 1, stop - 1):
            number = self._code_numbers.get(ids[position])
            if number is None:
                if self._is_space(ids[position]):  # models trained on spelled-out spans write them
                    continue
                raise self._malformed(ids, position, "stands in a span, but is no code")
            level, code = divmod(number, self.codebook_size)
            if level != (due := len(codes) % self.levels):
                raise self._malformed(ids, position, f"is of level {level}, where {due} is due")
            codes.append(code)
        if len(codes) % self.levels:
            raise self._malformed(ids, stop - 1, "ends a span in the middle of a frame")
        if self.levels == 1:
            return MotionSpan(start, stop, codes)
        starts = range(0, len(codes), self.levels)
        return MotionSpan(start, stop, [codes[first : first + self.levels] for first in starts])

    @cached_property
    def _code_numbers(self) -> dict[int, int]:
        return {token_id: number for number, token_id in enumerate(self._ready_ids.flat)}

    def _is_space(self, token_id: int) -> bool:
        piece = self.piece(token_id) if token_id in self.inv_vocab else None
        return piece is not None and piece.inside.isspace()

    def _malformed(self, ids: Sequence[int], position: int, fault: str) -> TokenizationError:
        token = self.inv_vocab.get(ids[position], "padding")
        return TokenizationError(
            f"Malformed motion: {token!r} (id {ids[position]}) at position {position} {fault}. "
            "Give only the generated ids, and generate with megatok.model.MotionSpanProcessor."
        )

    # Training examples.

    def motion_example(
        self,
        task: Task,
        *,
        codes: ArrayLike,
        text: str | None = None,
        participant: str | int | None = None,
        system: str | None = None,
        mask_rate: float = MASK_RATE,
        seed: int = 0,
    ) -> MotionExample:
        """Ids, and unshifted labels that are -100 but for the answer and its end token.

        `task` is "t2m" (text to motion), "m2t" (motion to text) or "denoise", which hides each
        frame with the chance `mask_rate`. The same `seed` and codes hide the same frames.
        """
        return motion_examples.example(
            self,
            task,
            codes=codes,
            text=text,
            participant=participant,
            system=system,
            mask_rate=mask_rate,
            seed=seed,
        )

    def motion_prompt(
        self,
        task: Task,
        *,
        text: str | None = None,
        codes: ArrayLike | None = None,
        hidden: Iterable[int] = (),
        participant: str | int | None = None,
        system: str | None = None,
    ) -> list[int]:
        """The ids before an example's answer. `hidden` are the frames for "denoise" to fill."""
        return motion_examples.prompt(
            self,
            task,
            text=text,
            codes=codes,
            hidden=list(hidden),
            participant=participant,
            system=system,
        )

    # The contract.

    @cached_property
    def unpadded_layout(self) -> Layout:
        own = [ids for level in self._ready_ids for ids in as_ranges(level)]
        inherited = set().union(*self.base.unpadded_layout.motion) - self._code_numbers.keys()
        motion = (*as_ranges(inherited), *own)
        # The markers and task tokens are no text either.
        special = as_ranges((self.special_ids | self._motion_ids).difference(*motion))
        return replace(super().unpadded_layout, special=special, motion=motion)

    def _arguments(self) -> dict[str, Any]:
        return {
            "base": self.base,
            "codebook_size": self.codebook_size,
            "levels": self.levels,
            "participants": list(self.participants),
            "spelling": self.spelling,
        }


def motion_tokenizer_in(tokenizer: Any) -> MotionTokenizer:
    """`tokenizer`, or the MotionTokenizer that it appends more tokens to."""
    inner = tokenizer
    while isinstance(inner, ExtendedTokenizer):
        if isinstance(inner, MotionTokenizer):
            return inner
        inner = inner.base
    raise ConfigError(
        f"This needs a MotionTokenizer, but found {type(tokenizer).__name__}. Use "
        "--tokenizer-type MotionTokenizer with --motion-codebook-size."
    )
