"""Records of motion codes with their word or caption, as samples with a loss mask."""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from megatok.checks import whole_number
from megatok.data.samples.base import Sample
from megatok.data.samples.conversations import TOO_LONG
from megatok.errors import ConfigError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.motion import examples as motion_examples
from megatok.tokenizer.motion.examples import MotionTask as Task
from megatok.tokenizer.motion.spelling import MASK_RATE
from megatok.tokenizer.motion.tokenizer import Codes, MotionTokenizer, motion_tokenizer_in


@dataclass(frozen=True, kw_only=True)
class MotionSamples:
    """Records with `motion_tokens`, a `word` or `text_query`, and perhaps a `participant_id`.

    Args:
        tasks: Each record gives one sample of each, as `MotionTokenizer.motion_example` makes it.
        shares: A weight for each task. A record then gives one sample, of a task drawn so.
        seed: What is drawn depends on it and on the record's content, not on its position.
        max_length: A longer sample is left out and counted, since a span is never cut.
    """

    tasks: Sequence[Task] = ("t2m", "m2t", "denoise")
    shares: Sequence[float] | None = None
    mask_rate: float = MASK_RATE
    seed: int = 0
    system: str | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        tasks, shares = self.tasks, self.shares
        if isinstance(tasks, str) or not tasks or len(set(tasks)) != len(tasks):
            raise ConfigError(f"The motion tasks are {tasks!r}. Give a list, with each task once.")
        for task in tasks:
            motion_examples.check_task(task)
        motion_examples.check_mask_rate(self.mask_rate)
        if shares is not None and not (
            len(shares) == len(tasks) and min(shares) >= 0 and 0 < sum(shares) < math.inf
        ):
            raise ConfigError(
                f"The motion shares are {list(shares)}. Give a weight for each of "
                f"{', '.join(tasks)}: none below 0, and not all 0."
            )
        if self.max_length is not None:
            limit = whole_number("max_length", self.max_length, least=1)
            object.__setattr__(self, "max_length", limit)
        object.__setattr__(self, "tasks", tuple(tasks))
        object.__setattr__(self, "shares", None if shares is None else tuple(shares))

    @property
    def name(self) -> str:
        return "motion"

    def check(self, tokenizer: Tokenizer) -> None:
        motion = motion_tokenizer_in(tokenizer)
        if tokenizer.chat_template != motion.chat_template:
            raise ConfigError(
                f"Motion samples would ignore this {type(tokenizer).__name__}'s prompt format. "
                "Use the MotionTokenizer under it, with --chat-template."
            )
        motion.motion_example("denoise", codes=[[0] * motion.levels], system=self.system)

    def samples(
        self, tokenizer: Tokenizer, record: Mapping[str, Any], notes: Counter[str]
    ) -> Iterator[Sample]:
        motion = motion_tokenizer_in(tokenizer)
        codes = _codes_of(record, motion.levels)
        text = _text_of(record) if self.tasks != ("denoise",) else None
        participant = _participant_of(record, motion, notes)
        for task in self._tasks_for([codes, text, participant]):
            ids, labels = motion.motion_example(
                task,
                codes=codes,
                text=text,
                participant=participant,
                system=self.system,
                mask_rate=self.mask_rate,
                seed=self.seed,
            )
            if self.max_length is not None and len(ids) > self.max_length:
                notes[TOO_LONG] += 1
            else:
                yield Sample(np.array(ids, np.int64), np.array(labels) != IGNORE_INDEX)

    def _tasks_for(self, content: list[Any]) -> Sequence[Task]:
        if self.shares is None:
            return self.tasks
        seed = hashlib.sha256(ascii([self.seed, content]).encode()).digest()
        return random.Random(seed).choices(self.tasks, self.shares)


def _codes_of(record: Mapping[str, Any], levels: int) -> Codes:
    value = record.get("motion_tokens")
    try:
        if isinstance(value, str):
            value = [int(word) for word in value.split()]
        elif type(value) is int:  # a table's reader makes a number of a one-code string
            value = [value]
        codes: list[Any] = msgspec.convert(value, list[int | list[int]])
    except ValueError:
        codes = []
    if not codes:
        raise RecordError(
            f"motion_tokens is {record.get('motion_tokens')!r:.60}. Give integer codes, as a list "
            "or as one string with spaces between."
        )
    if levels == 1 or isinstance(codes[0], list):
        return codes
    if len(codes) % levels:
        raise RecordError(
            f"motion_tokens holds {len(codes)} codes, which are no whole frames of {levels} "
            "levels. Give each frame's codes in turn, or check motion_levels."
        )
    return [codes[first : first + levels] for first in range(0, len(codes), levels)]


def _text_of(record: Mapping[str, Any]) -> str:
    for key in ("word", "text_query"):
        text = record.get(key)
        if type(text) is int or (isinstance(text, str) and text.strip()):  # numbers are signed too
            return str(text)
    raise RecordError(
        "The record has no text in word or text_query. Add one, or use --motion-tasks denoise."
    )


def _participant_of(
    record: Mapping[str, Any], motion: MotionTokenizer, notes: Counter[str]
) -> str | None:
    participant = record.get("participant_id")
    if participant in (None, ""):
        return None
    if not motion.participants:
        notes["participant unused, as the tokenizer lists none"] += 1
        return None
    # pandas saves a column of integers as floats once one of them is missing.
    is_whole = isinstance(participant, float) and participant.is_integer()
    return str(int(participant) if is_whole else participant)
