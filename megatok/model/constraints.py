"""Holding generation to well-formed motion."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatok.checks import whole_number
from megatok.errors import ConfigError, MismatchError
from megatok.tokenizer.core.decoding import as_id_list
from megatok.tokenizer.motion.codebook import NO_ID, Codebook
from megatok.tokenizer.motion.tokenizer import motion_tokenizer_in


class MotionSpanProcessor:
    """A logits processor under which `generate` writes one span for each prompt, then the end.

    It keeps no state, so it serves sampling and beam search alike, and may be used again.

    Args:
        prompt_length: The width of the left-padded prompts; 1 for an encoder-decoder model. A
            prompt may end with the begin marker.
        min_frames, max_frames: For all prompts, or a list with a number for each.
        codes: The codes to allow, if not all.
        end_id: What follows the span, if not the tokenizer's `eod`.
        codebook: The spelling of the codebook, if not that of the one added last.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        prompt_length: int,
        max_frames: int | Sequence[int],
        min_frames: int | Sequence[int] = 1,
        codes: Iterable[int] | None = None,
        end_id: int | None = None,
        codebook: str | None = None,
    ) -> None:
        book = motion_tokenizer_in(tokenizer).codebook(codebook)
        end_id = tokenizer.eod if end_id is None else end_id
        if end_id is None:
            raise ConfigError("This tokenizer has no eod to follow the span. Give end_id.")
        self._prompt_length = whole_number("prompt_length", prompt_length, least=1)
        self._levels = book.levels
        self._begin, self._end = book.begin, book.end
        self._frames = _frame_limits(min_frames, max_frames)

        # The sets of ids that a row may be held to: a level's codes, and then these in turn.
        code_ids = _allowed_code_ids(book, codes)
        others = [[*code_ids[0], self._end], [self._end], [self._begin], [end_id]]
        self._choices: list[list[int]] = [*code_ids, *others]
        self._width = max(map(max, self._choices)) + 1
        self._allowed = torch.empty(0, 0, dtype=torch.bool)

    @property
    def max_new_tokens(self) -> int:
        """Give this to `generate`: with less, it could stop inside a span."""
        return int(self._frames[1].max()) * self._levels + 3

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = self._allowed_like(scores)[self._choice_for(input_ids)]
        scores = scores.masked_fill(~allowed, -torch.inf)
        # An earlier processor, such as no_repeat_ngram_size, may have ruled out all that is left.
        stuck = scores.amax(-1, keepdim=True) == -torch.inf
        return scores.masked_fill(stuck & allowed, 0)

    def _choice_for(self, input_ids: Tensor) -> Tensor:
        rows, length = input_ids.shape
        copies, rest = divmod(rows, self._frames.shape[1])  # beams and return sequences
        if length < self._prompt_length or rest:
            raise ConfigError(
                f"The ids have shape {(rows, length)}, which does not fit prompt_length "
                f"{self._prompt_length} with {self._frames.shape[1]} frame limits. Make the "
                "processor for this batch."
            )
        least, most = self._frames.to(input_ids.device).repeat_interleave(copies, 1) * self._levels
        opened = input_ids[:, self._prompt_length - 1] == self._begin
        written = length - self._prompt_length - 1 + opened.long()  # codes; -1 before the marker
        ended = (input_ids[:, self._prompt_length :] == self._end).any(-1)

        code_or_end, end, begin, after = range(self._levels, self._levels + 4)
        choice = written % self._levels
        choice = choice.masked_fill((choice == 0) & (written >= least), code_or_end)
        choice = choice.masked_fill(written >= most, end).masked_fill(written < 0, begin)
        return choice.masked_fill(ended, after)

    def _allowed_like(self, scores: Tensor) -> Tensor:
        width = scores.shape[-1]
        if (self._allowed.shape[1], self._allowed.device) != (width, scores.device):
            if width < self._width:
                raise MismatchError(
                    f"The model scores {width} ids, but motion needs {self._width}. Call "
                    "grow_embeddings or load_adapter first, or give the codes that it knows."
                )
            allowed = torch.zeros(len(self._choices), width, dtype=torch.bool)
            for row, ids in zip(allowed, self._choices, strict=True):
                row[ids] = True
            self._allowed = allowed.to(scores.device)
        return self._allowed


def _allowed_code_ids(book: Codebook, codes: Iterable[int] | None) -> list[list[int]]:
    """For each level, the ids of those `codes` that it has."""
    largest, smallest = max(book.level_sizes), min(book.level_sizes)
    chosen = list(range(largest)) if codes is None else as_id_list(codes)
    if not chosen or min(chosen) < 0 or max(chosen) >= largest:
        raise ConfigError(f"codes is {chosen!r:.60}. Give some from 0 to {largest - 1}.")
    if min(chosen) >= smallest:
        raise ConfigError(f"codes leaves the level of {smallest} codes none. Add one below that.")
    return [ids[ids != NO_ID].tolist() for ids in book.code_ids[:, chosen]]


def _frame_limits(least: int | Sequence[int], most: int | Sequence[int]) -> Tensor:
    """Two rows, with a column for each prompt or one for all."""
    try:
        columns = (torch.as_tensor(each).reshape(-1) for each in (least, most))
        limits = torch.stack(torch.broadcast_tensors(*columns))  # type: ignore[no-untyped-call]
        whole = limits.numel() and not limits.is_floating_point()
        if whole and ((limits[0] >= 0) & (limits[0] <= limits[1])).all():
            return limits
    except (RuntimeError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"min_frames is {least!r:.60} and max_frames {most!r:.60}. Give integers, or lists of one "
        "length, with 0 <= min_frames <= max_frames."
    )
