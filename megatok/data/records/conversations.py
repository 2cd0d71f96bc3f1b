"""Records of conversations as samples with a loss mask."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.checks import whole_number
from megatok.data.reading.batches import Record
from megatok.data.records.base import RecordSamples, encode_transcripts
from megatok.data.records.shapes import ConversationRecord, read_conversation
from megatok.data.records.variables import fields_for
from megatok.data.store.names import CONVERSATIONS
from megatok.errors import ConfigError, MegatokError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.conversational import ConversationTokenizer
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.motion.tokenizer import end_outside_spans
from megatok.tokenizer.templates import media
from megatok.tokenizer.templates.audit import REASONING_STRIPPED
from megatok.tokenizer.templates.encoder import (
    CALLS_WITHOUT_END,
    PROMPT_SPLIT_OTHERWISE,
    ConversationEncoder,
)
from megatok.tokenizer.templates.masks import Transcript
from megatok.tokenizer.templates.media import Medium
from megatok.tokenizer.templates.messages import MEDIA_PARTS, Message, text_of
from megatok.tokenizer.templates.sample import Sample
from megatok.tokenizer.templates.spans import PROMPT_DIFFERS

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder

NOTHING_TO_TRAIN = "left out with nothing to train on"
CUT = "cut to max_length"
TOO_LONG = "left out for max_length"
# Each sample of split turns repeats the turns before it, so together they grow as a square.
MAX_SPLIT_TURNS = 1000
MAX_SPLIT_CHARACTERS = 1 << 26

_BATCH_CHARACTERS = 1 << 18
# A huge text is not encoded to its end.
_CHARACTERS_PER_ID = 32  # far more than any real text has
_SPARE_IDS = 64
_NOTES_OF_TURNS = {REASONING_STRIPPED, CALLS_WITHOUT_END, PROMPT_DIFFERS, PROMPT_SPLIT_OTHERWISE}
_END_OF_WORD = re.compile(r"[^\W\d](?=[ \n])")


class RenderedRecord(NamedTuple):
    """A record whose samples are rendered but not yet encoded."""

    conversation: ConversationRecord
    encoder: ConversationEncoder
    eod: int | None
    """What to end a trained last turn with."""
    transcripts: list[Transcript]
    media: list[Medium]
    sizes: list[int]
    """The positions of each image and video."""
    notes: Counter[str]

    def completed(self, sample: Sample | MegatokError) -> Sample:
        """An encoded transcript with all the positions of its images, and its `eod`."""
        if isinstance(sample, MegatokError):
            raise sample
        sample = media.expanded(sample, self.media, self.sizes)
        ids, mask, eod = sample.ids, sample.mask, self.eod
        if eod is None or not mask[-1:].any() or _ends_with(eod, ids, self.encoder.tokenizer):
            return sample
        return sample._replace(ids=np.append(ids, eod), mask=np.append(mask, True))

    def media_fields(self, samples: list[Sample]) -> dict[str, Any]:
        """For the record's source: the paths of its images and videos, and their positions."""
        fields: dict[str, Any] = {}
        for kind in ("image", "video") if self.media else ():
            places = (
                zip(media.placeholders_in(s, self.media), self.media, strict=False) for s in samples
            )
            positions = [[list(span) for span, m in each if m.kind == kind] for each in places]
            if count := max(map(len, positions), default=0):
                paths = self.conversation.paths_of(kind)
                fields[f"{kind}s"] = paths if len(paths) >= count else [None] * count
                fields[f"{kind}_positions"] = positions
        return fields


@dataclass(frozen=True, kw_only=True)
class ConversationSamples:
    """Records in any shape that docs/conversations.md lists.

    Args:
        too_long: What becomes of a sample of over `max_length` ids: `cut` keeps its beginning,
            `drop` leaves it out, and `error` makes it a bad record. An image is never cut.
        last_turn_only: Train only the last assistant turn.
        split_turns: Give a sample for each assistant turn, which ends with it and trains only it.
        template_options: Variables for the chat template. A record's own replace them.
        image_tokens: The positions that each image or video takes, unless the record says.
        append_eod: End with a trained `eod` each conversation whose last turn is trained.
            A template without an end of turn gets it anyway.
    """

    max_length: int | None = None
    too_long: Literal["cut", "drop", "error"] = "cut"
    last_turn_only: bool = False
    split_turns: bool = field(default=False, metadata={"omit_default": True})
    template_options: Mapping[str, Any] = field(default_factory=dict)
    image_tokens: int = 1
    append_eod: bool = False

    def __post_init__(self) -> None:
        for name in ("max_length", "image_tokens"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        if self.too_long not in ("cut", "drop", "error"):
            raise ConfigError(f"too_long is {self.too_long!r}. Give cut, drop or error.")
        if self.split_turns and self.last_turn_only:
            raise ConfigError(
                "--split-turns trains every assistant turn, and --last-turn-only just the last. "
                "Drop one of them."
            )

    @property
    def name(self) -> str:
        return CONVERSATIONS

    def check(self, tokenizer: Tokenizer) -> None:
        chat = _conversational(tokenizer)
        chat.checked_options(self.template_options)
        chat.check_trainable()
        if self.append_eod and tokenizer.eod is None:
            raise ConfigError("This tokenizer has no eod token to append. Drop --append-eod.")

    def content(self, record: Record) -> Any:
        return content_of(read_conversation(record))

    def encode(self, tokenizer: Tokenizer, record: Record) -> Sample:
        """A record's whole conversation, however long."""
        whole = replace(self, max_length=None, split_turns=False)
        rendered = whole._render(_conversational(tokenizer), record)
        sample = rendered.encoder.encode(rendered.transcripts[0])
        return rendered.completed(sample)._replace(notes=rendered.notes)

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]:
        results: list[RecordSamples | MegatokError] = []
        for batch in self._batches(_conversational(tokenizer), records):
            texts = [
                (rendered.encoder, transcript)
                for rendered in batch
                if isinstance(rendered, RenderedRecord)
                for transcript in rendered.transcripts
            ]
            encoded = iter(encode_transcripts(encoder, texts, usage))
            for rendered in batch:
                if isinstance(rendered, MegatokError):
                    results.append(rendered)
                    continue
                samples = [next(encoded) for _ in rendered.transcripts]
                try:
                    results.append(self._finish(rendered, list(map(rendered.completed, samples))))
                except MegatokError as error:
                    results.append(error)
        return results

    def _batches(
        self, tokenizer: ConversationTokenizer, records: Sequence[Record]
    ) -> Iterator[list[RenderedRecord | MegatokError]]:
        """Split turns make far more text than the records hold, so we do not render all first."""
        batch: list[RenderedRecord | MegatokError] = []
        size = 0
        for record in records:
            try:
                rendered = self._render(tokenizer, record)
            except MegatokError as error:
                batch.append(error)
                continue
            batch.append(rendered)
            size += sum(len(transcript.text) for transcript in rendered.transcripts)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    # From a record to text.

    def _render(self, tokenizer: ConversationTokenizer, record: Record) -> RenderedRecord:
        return self._render_conversation(tokenizer, read_conversation(record))

    def _render_conversation(
        self, tokenizer: ConversationTokenizer, conversation: ConversationRecord
    ) -> RenderedRecord:
        messages, notes = conversation.messages, conversation.notes
        image_tokens = conversation.image_tokens
        image_tokens = self.image_tokens if image_tokens is None else image_tokens
        options = {**self.template_options, **conversation.options}
        if conversation.tools:
            options["tools"] = conversation.tools
        encoder = tokenizer.encoder_for(messages, options, image_tokens)
        if conversation.other_fields or conversation.options:
            options |= fields_for(encoder.renderer, conversation)
        eod = tokenizer.eod if self.append_eod or tokenizer.needs_eod else None
        comes_with = [kind for kind, paths in conversation.media.items() if paths]

        def render(turns: list[Message], *, masks: bool = True) -> Transcript:
            return encoder.render(
                turns,
                options,
                prompt=False,
                masks=masks,
                last_turn_only=self.last_turn_only or self.split_turns,
                comes_with=comes_with,
            )

        ends = _ends_of_trained_turns(messages) if self.split_turns else []
        first_turns = self._first_turns(messages)
        if first_turns and self._overflows(encoder, render(first_turns, masks=False)):
            self._leave_out(notes)
            return RenderedRecord(conversation, encoder, eod, [], [], [], notes)

        whole = render(messages, masks=not ends)
        for kind, paths in conversation.media.items():
            media.check_count(whole.media, kind, len(paths))
        sizes = media.sizes_of(whole.media, image_tokens)
        if whole.notes:
            notes.update(whole.notes)
        transcripts = []
        for transcript in _split(messages, ends, render, notes) if ends else [whole]:
            if not self._is_huge(transcript) or not self._overflows(encoder, transcript):
                transcripts.append(transcript)
            elif self.too_long == "cut":
                transcripts.append(self._beginning(transcript, at_word=True))
            else:
                self._leave_out(notes)
        return RenderedRecord(conversation, encoder, eod, transcripts, whole.media, sizes, notes)

    # Input far past max_length should cost little more than input at it.

    def _first_turns(self, messages: list[Message]) -> list[Message] | None:
        """Of a conversation with more turns than a sample may have ids: just over that many.

        They end with a question, so that a template strips no less than it does from the whole.
        """
        if self.max_length is None or self.too_long == "cut" or self.split_turns:
            return None
        for index in range(self.max_length + _SPARE_IDS, len(messages)):
            if messages[index]["role"] == "user":
                return messages[: index + 1]
        return None

    @property
    def _enough_ids(self) -> int:
        return (self.max_length or 0) + _SPARE_IDS

    def _is_huge(self, transcript: Transcript) -> bool:
        is_long = len(transcript.text) > self._enough_ids * _CHARACTERS_PER_ID
        return is_long and self.max_length is not None

    def _overflows(self, encoder: ConversationEncoder, transcript: Transcript) -> bool:
        """Whether the beginning alone has more ids than a sample may have."""
        start = self._beginning(transcript, at_word=False)
        ids = encoder.tokenizer.encode_spans(start.text, literal=start.literal).ids
        return len(ids) > self._enough_ids

    def _beginning(self, transcript: Transcript, *, at_word: bool) -> Transcript:
        """`at_word` goes on to the end of a word, where a cut changes no id before it."""
        size = self._enough_ids * _CHARACTERS_PER_ID
        if at_word:
            found = _END_OF_WORD.search(transcript.text, size)
            size = found.end() if found else len(transcript.text)
        return transcript.up_to(size)

    def _leave_out(self, notes: Counter[str], length: int | None = None) -> None:
        if self.too_long == "error":
            found = "far more" if length is None else f"{length:,}"
            raise RecordError(
                f"The conversation has {found} ids, and max_length is {self.max_length:,}. Raise "
                "that, or use --too-long cut or drop."
            )
        notes[TOO_LONG] += 1

    # From ids to samples.

    def _finish(self, rendered: RenderedRecord, samples: list[Sample]) -> RecordSamples:
        kept = [fitted for sample in samples if (fitted := self._fitted(sample, rendered))]
        return RecordSamples(kept, rendered.notes, rendered.media_fields(kept))

    def _fitted(self, sample: Sample, rendered: RenderedRecord) -> Sample | None:
        """`sample` within `max_length`, unless it is left out."""
        ids, mask, images, _ = sample
        notes = rendered.notes
        limit = self.max_length or len(ids)
        if len(ids) > limit and self.too_long != "cut":
            self._leave_out(notes, len(ids))
            return None
        if len(ids) > limit:
            limit = end_outside_spans(rendered.encoder.tokenizer, ids, limit)
        for number, (start, stop) in enumerate(images, 1):
            if start < limit < stop:
                kind = rendered.media[number - 1].kind
                raise RecordError(
                    f"max_length {limit:,} falls inside {kind} {number}, which takes the positions "
                    f"{start:,} to {stop - 1:,}. Raise it, or use --too-long drop."
                )
        if not np.count_nonzero(mask[1:limit]):  # the first id is no position's label
            notes[NOTHING_TO_TRAIN] += 1
            return None
        if len(ids) > limit:
            notes[CUT] += 1
        return Sample(ids[:limit], mask[:limit], [span for span in images if span[0] < limit])


def content_of(conversation: ConversationRecord) -> Any:
    turns = [
        [turn["role"], text_of(turn), len(turn.get("tool_calls", ()))]
        for turn in conversation.messages
    ]
    paths = {kind: found for kind in MEDIA_PARTS if (found := conversation.paths_of(kind))}
    return [turns, conversation.media | paths]


def _conversational(tokenizer: Tokenizer) -> ConversationTokenizer:
    if not isinstance(tokenizer, ConversationTokenizer):
        raise ConfigError(
            f"{tokenizer!r} does not encode conversations. Add --tokenizer-type SFTTokenizer, "
            "which follows --sft-tokenizer-prompt-format or --chat-template, or for images "
            "MultimodalTokenizer."
        )
    return tokenizer


def _ends_of_trained_turns(messages: list[Message]) -> list[int]:
    if len(messages) > MAX_SPLIT_TURNS:
        raise _too_big_to_split(f"{MAX_SPLIT_TURNS:,} turns in a conversation")
    return [
        end
        for end, turn in enumerate(messages, 1)
        if turn["role"] == "assistant" and turn.get("train", True)
    ]


def _split(
    messages: list[Message],
    ends: list[int],
    render: Callable[[list[Message]], Transcript],
    notes: Counter[str],
) -> Iterator[Transcript]:
    del notes[REASONING_STRIPPED]  # what counts is what a turn loses in its own sample
    size = 0
    for end in ends:
        transcript = render(messages[:end])
        size += len(transcript.text)
        if size > MAX_SPLIT_CHARACTERS:
            raise _too_big_to_split(f"{MAX_SPLIT_CHARACTERS:,} characters in a record's samples")
        for note in transcript.notes.keys() & _NOTES_OF_TURNS:
            notes[note] += 1
        yield transcript


def _too_big_to_split(limit: str) -> RecordError:
    return RecordError(
        "Each sample of --split-turns repeats the turns before it, so there is a limit of "
        f"{limit}. Divide this conversation."
    )


def _ends_with(token_id: int, ids: NDArray[np.int64], tokenizer: Codec) -> bool:
    """Whether nothing but whitespace follows the last `token_id`."""
    places = np.flatnonzero(ids == token_id)
    return len(places) > 0 and not tokenizer.detokenize(ids[places[-1] + 1 :]).strip()
