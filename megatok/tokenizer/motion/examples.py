"""Training examples and prompts for text to motion, motion to text and denoising.

The request is the task token, the participant's token, a blank line and the content. It is encoded
with its spans empty, and their ids are put in afterwards, so codes never pass through text.
"""

import hashlib
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.motion.spelling import TASK_TOKENS, participant_token
from megatok.tokenizer.templates.renderers import FIXED_DATE

if TYPE_CHECKING:
    from megatok.tokenizer.motion.tokenizer import MotionTokenizer

Task = Literal["t2m", "m2t", "denoise"]


class MotionExample(NamedTuple):
    """`labels` are the ids where they are trained, and -100 elsewhere. They are not shifted."""

    input_ids: list[int]
    labels: list[int]


class _Exchange(NamedTuple):
    system: str | None
    request: str
    answer: str


def check_task(task: str) -> None:
    if task not in TASK_TOKENS:
        raise ConfigError(f"Unknown motion task {task!r}. Give {', '.join(TASK_TOKENS)}.")


def check_mask_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ConfigError(f"The mask rate is {rate}. Give a chance from 0 to 1.")


def example(
    tokenizer: "MotionTokenizer",
    task: Task,
    *,
    codes: ArrayLike,
    text: str | None,
    participant: str | int | None,
    system: str | None,
    mask_rate: float,
    seed: int,
) -> MotionExample:
    check_mask_rate(mask_rate)
    exchange = _exchange(tokenizer, task, text, participant, system)
    span = tokenizer.encode_motion(codes)[1:-1]
    spans = [span]
    if task == "denoise":
        # By code, not by id, so that every base hides the same frames.
        numbers = [tokenizer._code_numbers[each] for each in span]
        draw = random.Random(hashlib.sha256(f"{seed} {numbers}".encode()).digest()).random
        hidden = [frame for frame in range(len(span) // tokenizer.levels) if draw() < mask_rate]
        spans = [_hide(tokenizer, span, hidden), span]
    return _fill(tokenizer, _encode(tokenizer, exchange), spans)


def prompt(
    tokenizer: "MotionTokenizer",
    task: Task,
    *,
    text: str | None,
    codes: ArrayLike | None,
    hidden: Sequence[int],
    participant: str | int | None,
    system: str | None,
) -> list[int]:
    exchange = _exchange(tokenizer, task, "?" if task == "m2t" else text, participant, system)
    ids, labels = _encode(tokenizer, exchange)
    if task == "m2t":
        stop = next(place for place, label in enumerate(labels) if label != IGNORE_INDEX)
    else:  # past whatever a template puts first in an answer, such as an empty block of reasoning
        stop = len(ids) - 1 - ids[::-1].index(tokenizer.motion_begin)
    spans = []
    if task != "t2m":
        if codes is None:
            raise TokenizationError(f"A prompt for {task} needs codes. Give some.")
        spans = [_hide(tokenizer, tokenizer.encode_motion(codes)[1:-1], hidden)]
    return _fill(tokenizer, MotionExample(ids[:stop], labels[:stop]), spans).input_ids


def _exchange(
    tokenizer: "MotionTokenizer",
    task: Task,
    text: str | None,
    participant: str | int | None,
    system: str | None,
) -> _Exchange:
    check_task(task)
    head = f"{TASK_TOKENS[task]}{_participant(tokenizer, participant)}\n\n"
    system = system and _checked_text(tokenizer, system)
    span = tokenizer._span_markers
    if task == "denoise":
        return _Exchange(system, head + span, span)
    text = _checked_text(tokenizer, text)
    content, answer = (text, span) if task == "t2m" else (span, text)
    return _Exchange(system, head + content, answer)


def _participant(tokenizer: "MotionTokenizer", participant: str | int | None) -> str:
    token = participant_token(participant)
    if token in tokenizer.markers:
        return token
    if participant is None:
        return ""
    raise TokenizationError(
        f"The participant {participant!r:.60} is not among the tokenizer's "
        f"{len(tokenizer.participants)}. Add it to motion_participants."
    )


def _checked_text(tokenizer: "MotionTokenizer", text: str | None) -> str:
    if not isinstance(text, str) or not text.strip():
        raise TokenizationError(f"Expected some text, but found {text!r:.60}. Give a caption.")
    for start, end in tokenizer.marker_search.find(text):
        if tokenizer.markers.get(text[start:end]) in tokenizer._motion_ids:
            raise TokenizationError(
                f"The text {text!r:.60} spells the motion token {text[start:end]}, which a model "
                "could not tell from the real one. Reword it."
            )
    return text


def _hide(tokenizer: "MotionTokenizer", span: list[int], frames: Sequence[int]) -> list[int]:
    levels, masked = tokenizer.levels, list(span)
    for frame in frames:
        if not 0 <= frame < len(span) // levels:
            raise TokenizationError(
                f"Cannot hide frame {frame} of {len(span) // levels}. Count frames from 0."
            )
        masked[frame * levels : (frame + 1) * levels] = [tokenizer.motion_mask] * levels
    return masked


def _encode(tokenizer: "MotionTokenizer", exchange: _Exchange) -> MotionExample:
    if not tokenizer.chat_template:
        return _with_end(tokenizer, _encode_as_text(tokenizer, exchange))
    chat = _encode_as_chat(tokenizer, tokenizer.chat_template, exchange)
    ends_turn = not tokenizer.special_ids.isdisjoint(chat.labels)
    return chat if ends_turn else _with_end(tokenizer, chat)


def _encode_as_text(tokenizer: "MotionTokenizer", exchange: _Exchange) -> MotionExample:
    request = f"{exchange.system}\n\n{exchange.request}" if exchange.system else exchange.request
    whole = request + exchange.answer
    ids, spans = tokenizer.encode_spans(whole, literal=[(0, len(whole))])
    # A marker stands at the border, so no token lies across it.
    answer = [each for each, (start, _) in zip(ids, spans, strict=True) if start >= len(request)]
    ids = [*tokenizer.prefix, *ids]
    return MotionExample(ids, [IGNORE_INDEX] * (len(ids) - len(answer)) + answer)


def _encode_as_chat(
    tokenizer: "MotionTokenizer", template: str, exchange: _Exchange
) -> MotionExample:
    encoders = tokenizer._chat_encoders
    if template not in encoders:
        encoders[template] = tokenizer.conversation_encoder(template)
    turns = zip(("system", "user", "assistant"), exchange, strict=True)
    conversation = [{"role": role, "content": content} for role, content in turns if content]
    rendered = encoders[template].render(conversation, FIXED_DATE, prompt=False, masks=True)
    ids, mask, _ = encoders[template].encode(rendered)
    return MotionExample(ids.tolist(), np.where(mask, ids, IGNORE_INDEX).tolist())


def _with_end(tokenizer: "MotionTokenizer", frame: MotionExample) -> MotionExample:
    end = tokenizer.sep if tokenizer.eod is None else tokenizer.eod
    if end is None:
        raise ConfigError("This base has no eod token to end an answer. Use one that has.")
    return MotionExample([*frame.input_ids, end], [*frame.labels, end])


def _fill(
    tokenizer: "MotionTokenizer", frame: MotionExample, spans: list[list[int]]
) -> MotionExample:
    """`frame` with the codes of `spans` after its begin markers, and trained as those are."""
    ids, labels = list(frame.input_ids), list(frame.labels)
    places = [place + 1 for place, each in enumerate(ids) if each == tokenizer.motion_begin]
    if len(places) != len(spans):
        raise ConfigError("The chat template drops or repeats a turn's content. Use another one.")
    for place, span in reversed(list(zip(places, spans, strict=True))):
        ids[place:place] = span
        labels[place:place] = (
            [IGNORE_INDEX] * len(span) if labels[place - 1] == IGNORE_INDEX else span
        )
    return MotionExample(ids, labels)
