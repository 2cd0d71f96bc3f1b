"""Records of motion codes with their captions, as samples with a loss mask."""

import hashlib
import math
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from megatok.checks import whole_number
from megatok.data.reading.batches import Record
from megatok.data.reading.input_files import InputFile
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading
from megatok.data.records import motion_records
from megatok.data.records.base import RecordSamples, encode_transcripts
from megatok.data.records.conversations import TOO_LONG
from megatok.data.records.motion_clips import clip_inputs
from megatok.data.records.motion_records import Caption
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.motion.examples import (
    Draft,
    ExampleWriter,
    Exchange,
    MotionTask,
    check_mask_rate,
    check_task,
)
from megatok.tokenizer.motion.spelling import FRAME_RATE, MASK_RATE
from megatok.tokenizer.motion.tokenizer import motion_tokenizer_in
from megatok.tokenizer.templates.sample import Sample

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder

PARTICIPANT_UNUSED = "participant unused, as the tokenizer lists none"
EMPTY_PART = "captions left out, as their seconds hold no code"
PART = "captions of a part of their clip, cut at {:g} frames of codes a second"

_NEWER = {"omit_default": True}  # left out of the manifest until it is used


@dataclass(frozen=True, kw_only=True)
class MotionSamples:
    """Records with `motion_tokens`, one caption or several, and perhaps a `participant_id`.

    Args:
        tasks: Each caption gives one sample of each, as `MotionTokenizer.motion_example` makes it.
            Captions of the same codes share one sample of `denoise`.
        shares: A weight for each task. A caption then gives one sample, of a task drawn so.
        seed: What is drawn depends on it and on the record's content, not on its position.
        max_length: A longer sample is left out and counted, since a span is never cut.
        codebook: The spelling of the codes' codebook, if not that of the one added last.
        frame_rate: The frames of codes in a second, for captions that give a start and an end.
        codes_folder: Makes each input a list of clips, whose codes are the `.npy` files there.
        texts_folder: The clips' captions, if they are not in `texts` beside the list.
    """

    tasks: Sequence[MotionTask] = ("t2m", "m2t", "denoise")
    shares: Sequence[float] | None = None
    mask_rate: float = MASK_RATE
    seed: int = 0
    system: str | None = None
    max_length: int | None = None
    codebook: str | None = field(default=None, metadata=_NEWER)
    frame_rate: float = field(default=FRAME_RATE, metadata=_NEWER)
    codes_folder: str | os.PathLike[str] | None = field(default=None, compare=False)
    texts_folder: str | os.PathLike[str] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        tasks, shares = self.tasks, self.shares
        if isinstance(tasks, str) or not tasks or len(set(tasks)) != len(tasks):
            raise ConfigError(f"The motion tasks are {tasks!r}. Give a list, with each task once.")
        for task in tasks:
            check_task(task)
        check_mask_rate(self.mask_rate)
        if shares is not None and not (
            len(shares) == len(tasks) and min(shares) >= 0 and 0 < sum(shares) < math.inf
        ):
            raise ConfigError(
                f"The motion shares are {list(shares)}. Give a weight for each of "
                f"{', '.join(tasks)}: none below 0, and not all 0."
            )
        if not 0 < self.frame_rate < math.inf:
            raise ConfigError(f"The frame rate is {self.frame_rate}. Give a number above 0.")
        if self.texts_folder and not self.codes_folder:
            raise ConfigError("--motion-texts has no effect without --motion-codes. Add that.")
        if self.max_length is not None:
            limit = whole_number("max_length", self.max_length, least=1)
            object.__setattr__(self, "max_length", limit)
        object.__setattr__(self, "tasks", tuple(tasks))
        object.__setattr__(self, "shares", None if shares is None else tuple(shares))

    @property
    def name(self) -> str:
        return "motion"

    def check(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template != motion_tokenizer_in(tokenizer).chat_template:
            raise ConfigError(
                f"Motion samples would ignore this {type(tokenizer).__name__}'s prompt format. "
                "Use the MotionTokenizer under it, with --chat-template."
            )
        writer = self._writer(tokenizer)
        writer.example(self._draft(writer, "denoise", [[0] * writer.codebook.levels], None, None))

    def inputs(self, given: Inputs, reading: Reading) -> list[InputFile]:
        if not self.codes_folder:
            return find_inputs(given, input_format=reading.input_format)
        texts = os.fspath(self.texts_folder) if self.texts_folder else None
        return clip_inputs(given, reading, codes=os.fspath(self.codes_folder), texts=texts)

    def content(self, record: Record) -> Any:
        """The codes alone, so that no motion is held out under one caption and not another."""
        try:
            return np.ravel(motion_records.given_codes(record)).tolist()
        except ValueError:  # it is a bad record, on whichever side
            return None

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]:
        writer = self._writer(tokenizer)
        transcripts = {}  # each text once: all denoising samples of a participant have the same
        plans: list[tuple[list[Draft], Counter[str]] | MegatokError] = []
        for record in records:
            notes = Counter[str]()
            try:
                drafts = list(self._drafts(writer, record, notes))
                for exchange, _ in drafts:
                    if exchange not in transcripts:
                        transcripts[exchange] = writer.render(exchange)
                plans.append((drafts, notes))
            except MegatokError as error:
                plans.append(error)
        encoded = encode_transcripts(
            encoder, [(writer, each) for each in transcripts.values()], usage
        )
        empty = dict(zip(transcripts, encoded, strict=True))
        return [
            plan if isinstance(plan, MegatokError) else self._finished(writer, empty, *plan)
            for plan in plans
        ]

    def _writer(self, tokenizer: Tokenizer) -> ExampleWriter:
        motion = motion_tokenizer_in(tokenizer)
        return ExampleWriter(tokenizer, motion.codebook(self.codebook), motion.motion_tokens)

    # From a record to drafts.

    def _drafts(
        self, writer: ExampleWriter, record: Record, notes: Counter[str]
    ) -> Iterator[Draft]:
        frames = motion_records.frames_of(record, writer.codebook.levels)
        participant = motion_records.participant_of(record)
        if participant is not None and not writer.has_participants:
            notes[PARTICIPANT_UNUSED] += 1
            participant = None
        if self.tasks == ("denoise",):
            yield self._draft(writer, "denoise", frames, None, participant)
            return
        denoised = []
        for caption in motion_records.captions_of(record):
            if not (codes := self._described(frames, caption, notes)):
                continue
            for task in self._tasks_for([codes, caption.text, participant]):
                if task == "denoise" and self.shares is None:
                    if codes in denoised:
                        continue
                    denoised.append(codes)
                yield self._draft(writer, task, codes, caption.text, participant)

    def _described(self, frames: list[Any], caption: Caption, notes: Counter[str]) -> list[Any]:
        if caption.seconds is None:
            return frames
        first, stop = (int(min(time * self.frame_rate, len(frames))) for time in caption.seconds)
        notes[PART.format(self.frame_rate) if first < stop else EMPTY_PART] += 1
        return frames[first:stop]

    def _tasks_for(self, content: list[Any]) -> Sequence[MotionTask]:
        if self.shares is None:
            return self.tasks
        seed = hashlib.sha256(ascii([self.seed, content]).encode()).digest()
        return random.Random(seed).choices(self.tasks, self.shares)

    def _draft(
        self,
        writer: ExampleWriter,
        task: MotionTask,
        codes: list[Any],
        text: str | None,
        participant: str | None,
    ) -> Draft:
        return writer.draft(
            task,
            codes=codes,
            text=text,
            participant=participant,
            system=self.system,
            mask_rate=self.mask_rate,
            seed=self.seed,
        )

    # From examples to samples.

    def _finished(
        self,
        writer: ExampleWriter,
        empty: Mapping[Exchange, Sample | MegatokError],
        drafts: list[Draft],
        notes: Counter[str],
    ) -> RecordSamples | MegatokError:
        samples = []
        for exchange, spans in drafts:
            if isinstance(sample := empty[exchange], MegatokError):
                return sample
            try:
                sample = writer.filled(sample, spans)
            except MegatokError as error:
                return error
            if self.max_length is not None and len(sample.ids) > self.max_length:
                notes[TOO_LONG] += 1
            else:
                samples.append(sample)
        return RecordSamples(samples, notes, {})
