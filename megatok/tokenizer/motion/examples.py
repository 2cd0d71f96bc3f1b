"""Training examples and prompts for text to motion, motion to text and denoising.

The request is the task token, the participant's token, a blank line and the content. It is encoded
with its spans empty, and their ids are put in afterwards, so codes never pass through text.
"""

import hashlib
import random
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.motion.codebook import Codebook
from megatok.tokenizer.motion.spelling import NO_PARTICIPANT, TASK_TOKENS, participant_token
from megatok.tokenizer.templates.masks import Transcript
from megatok.tokenizer.templates.renderers import FIXED_DATE
from megatok.tokenizer.templates.sample import Sample

if TYPE_CHECKING:
    from megatok.tokenizer.templates.encoder import ConversationEncoder

MotionTask = Literal["t2m", "m2t", "denoise"]


class MotionExample(dict[str, list[int]]):
    """A dict, as transformers' collators want it. Its two keys are attributes too."""

    @property
    def input_ids(self) -> list[int]:
        return self["input_ids"]

    @property
    def labels(self) -> list[int]:
        """The ids where they are trained, and -100 elsewhere. They are not shifted."""
        return self["labels"]


class Exchange(NamedTuple):
    """The texts of an example, with nothing between the markers of a span."""

    system: str | None
    request: str
    answer: str


class Draft(NamedTuple):
    """An example before its text is encoded."""

    exchange: Exchange
    spans: list[list[int]]
    """The ids that go between each pair of markers."""


def check_task(task: str) -> None:
    if task not in TASK_TOKENS:
        raise ConfigError(f"Unknown motion task {task!r}. Give {', '.join(TASK_TOKENS)}.")


def check_mask_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ConfigError(f"The mask rate is {rate}. Give a chance from 0 to 1.")


class ExampleWriter:
    """Examples for one codebook, in the chat template that `tokenizer` has now.

    `reserved` are the tokens that no caption may spell: those of all codebooks and participants.
    """

    def __init__(self, tokenizer: Tokenizer, codebook: Codebook, reserved: Collection[str]) -> None:
        self._tokenizer, self.codebook, self._reserved = tokenizer, codebook, reserved
        self._template = tokenizer.chat_template
        self.has_participants = NO_PARTICIPANT in reserved

    def draft(
        self,
        task: MotionTask,
        *,
        codes: ArrayLike,
        text: str | None,
        participant: str | int | None,
        system: str | None,
        mask_rate: float,
        seed: int,
    ) -> Draft:
        check_mask_rate(mask_rate)
        exchange = self._exchange(task, text, participant, system)
        span = self.codebook.encode(codes)[1:-1]
        if task != "denoise":
            return Draft(exchange, [span])
        # By code, not by id, so that every base hides the same frames.
        numbers = [self.codebook.numbers[each] for each in span]
        draw = random.Random(hashlib.sha256(f"{seed} {numbers}".encode()).digest()).random
        frames = range(len(span) // self.codebook.levels)
        hidden = [frame for frame in frames if draw() < mask_rate]
        return Draft(exchange, [self._hide(span, hidden), span])

    def example(self, draft: Draft) -> MotionExample:
        ids, mask, _, _ = self.filled(self._encode(draft.exchange), draft.spans)
        labels = np.where(mask, ids, IGNORE_INDEX)
        return MotionExample(input_ids=ids.tolist(), labels=labels.tolist())

    def prompt(
        self,
        task: MotionTask,
        *,
        text: str | None,
        codes: ArrayLike | None,
        hidden: Sequence[int],
        participant: str | int | None,
        system: str | None,
    ) -> list[int]:
        exchange = self._exchange(task, "?" if task == "m2t" else text, participant, system)
        ids, mask, _, _ = self._encode(exchange)
        if task == "m2t":
            stop = np.flatnonzero(mask)[0]
        else:  # past whatever a template puts first in an answer, such as an empty reasoning block
            stop = np.flatnonzero(ids == self.codebook.begin)[-1]
        spans = []
        if task != "t2m":
            if codes is None:
                raise TokenizationError(f"A prompt for {task} needs codes. Give some.")
            spans = [self._hide(self.codebook.encode(codes)[1:-1], hidden)]
        prompt: list[int] = self.filled(Sample(ids[:stop], mask[:stop]), spans).ids.tolist()
        return prompt

    # The texts.

    def _exchange(
        self, task: MotionTask, text: str | None, participant: str | int | None, system: str | None
    ) -> Exchange:
        check_task(task)
        spelling = self.codebook.spelling
        head = f"{spelling.tasks[task]}{self._participant_token(participant)}\n\n"
        system = system and self._checked_text(system)
        span = spelling.begin + spelling.end
        if task == "denoise":
            return Exchange(system, head + span, span)
        text = self._checked_text(text)
        content, answer = (text, span) if task == "t2m" else (span, text)
        return Exchange(system, head + content, answer)

    def _participant_token(self, participant: str | int | None) -> str:
        token = participant_token(participant)
        if token in self._reserved:
            return token
        if participant is None:
            return ""
        raise TokenizationError(
            f"The participant {participant!r:.60} is not among the tokenizer's. Add it to "
            "motion_participants."
        )

    def _checked_text(self, text: str | None) -> str:
        if not isinstance(text, str) or not text.strip():
            raise TokenizationError(f"Expected some text, but found {text!r:.60}. Give a caption.")
        for start, end in self._tokenizer.marker_search.find(text):
            if text[start:end] in self._reserved:
                raise TokenizationError(
                    f"The text {text!r:.60} spells the motion token {text[start:end]}, which a "
                    "model could not tell from the real one. Reword it."
                )
        self._tokenizer.check_content(text)
        return text

    # Their ids, while the spans are empty. An engine may encode what `render` gives.

    def render(self, exchange: Exchange) -> Transcript:
        if self._template:
            turns = zip(("system", "user", "assistant"), exchange, strict=True)
            messages = [{"role": role, "content": content} for role, content in turns if content]
            return self._chat.render(messages, FIXED_DATE, prompt=False, masks=True)
        system, request, answer = exchange
        text = f"{system}\n\n{request}{answer}" if system else request + answer
        trained = [(len(text) - len(answer), len(text))]
        return Transcript(
            text, literal=[(0, len(text))], trained=trained, media=[], notes=Counter()
        )

    def sample(
        self, transcript: Transcript, ids: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any]
    ) -> Sample:
        """For the ids of `transcript.text` and the characters of each. Its spans are empty."""
        if self._template:
            sample = self._chat.sample(transcript, ids, starts, ends)
            ends_turn = not self._tokenizer.special_ids.isdisjoint(ids[sample.mask].tolist())
            return sample if ends_turn else self._with_end(sample.ids, sample.mask)
        prefix = np.array(self._tokenizer.prefix, np.int64)
        mask = starts >= transcript.trained[0][0]  # a marker stands there, so no token lies across
        return self._with_end(np.append(prefix, ids), np.append(np.zeros(len(prefix), bool), mask))

    def _encode(self, exchange: Exchange) -> Sample:
        transcript = self.render(exchange)
        ids, spans = self._tokenizer.encode_spans(transcript.text, literal=transcript.literal)
        starts, ends = np.array(spans, np.int64).T
        return self.sample(transcript, np.array(ids), starts, ends)

    @cached_property
    def _chat(self) -> "ConversationEncoder":
        return self._tokenizer.conversation_encoder(self._template)

    def _with_end(self, ids: NDArray[np.int64], mask: NDArray[np.bool_]) -> Sample:
        end = self._tokenizer.sep if self._tokenizer.eod is None else self._tokenizer.eod
        if end is None:
            raise ConfigError("This base has no eod token to end an answer. Use one that has.")
        return Sample(np.append(ids, end), np.append(mask, True))

    # The spans.

    def _hide(self, span: list[int], frames: Sequence[int]) -> list[int]:
        levels, masked = self.codebook.levels, list(span)
        for frame in frames:
            if not 0 <= frame < len(span) // levels:
                raise TokenizationError(
                    f"Cannot hide frame {frame} of {len(span) // levels}. Count frames from 0."
                )
            masked[frame * levels : (frame + 1) * levels] = [self.codebook.mask] * levels
        return masked

    def filled(self, empty: Sample, spans: list[list[int]]) -> Sample:
        """`empty` with the codes of `spans` after its begin markers, and trained as those are."""
        begins = np.flatnonzero(empty.ids == self.codebook.begin).tolist()
        if len(begins) != len(spans):
            raise ConfigError("The chat template drops or repeats a turn's content. Use another.")
        ids, repeats = empty.ids.tolist(), np.ones(len(empty.ids), np.int64)
        for begin, span in reversed(list(zip(begins, spans, strict=True))):
            ids[begin + 1 : begin + 1] = span
            repeats[begin] += len(span)
        return Sample(np.array(ids, np.int64), empty.mask.repeat(repeats))
