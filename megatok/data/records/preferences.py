"""Records of preference pairs, each as a document of two samples: the chosen, then the rejected."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatok.data.reading.batches import Record
from megatok.data.records.base import RecordSamples
from megatok.data.records.conversations import CUT, ConversationSamples, RenderedRecord, content_of
from megatok.data.records.shapes import CHOSEN_ONLY, ConversationRecord, read_conversation
from megatok.data.store.names import PREFERENCES
from megatok.errors import ConfigError, RecordError
from megatok.tokenizer.chat.conversational import ConversationTokenizer
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.templates.messages import Message, untrained
from megatok.tokenizer.templates.probes import TAG
from megatok.tokenizer.templates.sample import Sample

EQUAL_SIDES = "pairs left out, as their sides come out equal"


@dataclass(frozen=True, kw_only=True)
class PreferenceSamples(ConversationSamples):
    """Both sides begin with the same ids, the prompt's, and only what follows those is trained.

    A pair is kept, cut or left out whole. The options are those of `ConversationSamples`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_turns or self.last_turn_only:
            flag = "--split-turns" if self.split_turns else "--last-turn-only"
            raise ConfigError(f"A pair trains all that follows its prompt. Drop {flag}.")

    @property
    def name(self) -> str:
        return PREFERENCES

    def content(self, record: Record) -> Any:
        """The prompt alone, so that none is held out with one pair and trained with another."""
        chosen, _, shared = _read_pair(record)
        return content_of(chosen._replace(messages=chosen.messages[:shared]))

    def _render(self, tokenizer: ConversationTokenizer, record: Record) -> RenderedRecord:
        better, worse, shared = _read_pair(record)
        prompt = untrained(better.messages[:shared])
        chosen, rejected = (
            self._render_conversation(
                tokenizer, side._replace(messages=prompt + side.messages[shared:])
            )
            for side in (better, worse)
        )
        notes = chosen.notes | rejected.notes
        del notes[CHOSEN_ONLY]
        if not (chosen.transcripts and rejected.transcripts):
            return chosen._replace(transcripts=[], notes=notes)
        if chosen.media != rejected.media:
            raise RecordError("The two sides differ in their images. Put them all in the prompt.")
        return chosen._replace(transcripts=chosen.transcripts + rejected.transcripts, notes=notes)

    def _finish(self, rendered: RenderedRecord, samples: list[Sample]) -> RecordSamples:
        if not samples:
            return RecordSamples([], rendered.notes, {})
        if all(each.mask.any() for each in samples):
            samples = _with_one_prompt(samples[0], samples[1], rendered.encoder.tokenizer)
        sides = [rendered._replace(notes=Counter()) for _ in samples]
        chosen, rejected = map(self._fitted, samples, sides)
        notes = rendered.notes + (sides[0].notes | sides[1].notes)
        if chosen and rejected and not np.array_equal(chosen.ids, rejected.ids):
            return RecordSamples(
                [chosen, rejected], notes, rendered.media_fields([chosen, rejected])
            )
        if chosen and rejected:
            notes[EQUAL_SIDES] = 1
        del notes[CUT]
        return RecordSamples([], notes, {})


def _read_pair(record: Record) -> tuple[ConversationRecord, ConversationRecord, int]:
    """Both sides, and the number of turns in their prompt: those that they share."""
    chosen, rejected = read_conversation(record), read_conversation(record, rejected=True)
    pairs = list(zip(chosen.messages, rejected.messages, strict=False))
    differing = (at for at, (one, other) in enumerate(pairs) if _said(one) != _said(other))
    shared = next(differing, len(pairs) - 1)
    if roles := {turn["role"] for turn in pairs[shared]} - {"assistant"}:
        raise RecordError(
            f"The two sides part at turn {shared + 1}, a {min(roles)} turn, so they are not two "
            "answers to one prompt. Give them the same turns before their answers."
        )
    return chosen, rejected, shared


def _said(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "train"}


def _with_one_prompt(chosen: Sample, rejected: Sample, tokenizer: Codec) -> list[Sample]:
    """Both trained from one position on, before which their ids are the same.

    On one side alone, the prompt's last token may merge with the answer's first, or the header
    may hold an empty block of reasoning.
    """
    firsts = [int(side.mask.argmax()) for side in (chosen, rejected)]
    differing = np.flatnonzero(chosen.ids[: min(firsts)] != rejected.ids[: min(firsts)])
    sides = list(zip((chosen, rejected), firsts, strict=True))
    if len(differing):
        one, other = (TAG.sub("", tokenizer.detokenize(side.ids[:first])) for side, first in sides)
        if one.rstrip() != other.rstrip():
            raise RecordError(
                "The chat template writes the prompt differently for the two sides. Give each "
                "side one answer, or use another template."
            )
    start = differing.item(0) if len(differing) else min(firsts)
    for side, first in sides:
        side.mask[start:first] = True
    return [chosen, rejected]
