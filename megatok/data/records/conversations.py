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
from megatok.data.records.base import RecordSamples, Sample, encode_rendered
from megatok.data.records.shapes import ConversationRecord, paths_of, read_conversation
from megatok.data.records.turns import role_of
from megatok.errors import ConfigError, MegatokError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.tokenizers import ConversationTokenizer, EncodedConversation
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.templates import media
from megatok.tokenizer.templates.audit import REASONING_STRIPPED
from megatok.tokenizer.templates.encoder import CALLS_WITHOUT_END, ConversationEncoder
from megatok.tokenizer.templates.masks import Rendered, Tokens, expanded
from megatok.tokenizer.templates.renderers import FIXED_DATE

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
_END_OF_WORD = re.compile(r"[^\W\d](?=[ \n])")


class _Draft(NamedTuple):
    """A record whose samples are rendered but not yet encoded."""

    conversation: ConversationRecord
    encoder: ConversationEncoder
    renderings: list[Rendered]
    sizes: list[int]
    """The positions of each image and video."""
    notes: Counter[str]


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
        return "conversations"

    def check(self, tokenizer: Tokenizer) -> None:
        _conversational(tokenizer)
        if self.append_eod and tokenizer.eod is None:
            raise ConfigError("This tokenizer has no eod token to append. Drop --append-eod.")

    def content(self, record: Record) -> Any:
        conversation = read_conversation(record)
        turns = [
            [turn.get("role"), turn.get("content") or "", len(turn.get("tool_calls", ()))]
            for turn in conversation.messages
            if isinstance(turn, dict)
        ]
        return [turns, conversation.media]

    def encode(self, tokenizer: Tokenizer, record: Record) -> EncodedConversation:
        """A record's whole conversation, however long."""
        whole = replace(self, max_length=None, split_turns=False)
        draft = whole._draft(_conversational(tokenizer), record)
        tokens = expanded(draft.encoder.encode(draft.renderings[0]), draft.sizes)
        return EncodedConversation.of(tokens, draft.notes)

    def samples(
        self, tokenizer: Tokenizer, record: Record, notes: Counter[str]
    ) -> Iterator[Sample]:
        draft = self._draft(_conversational(tokenizer), record)
        result = self._finish(draft, list(map(draft.encoder.encode, draft.renderings)))
        notes.update(result.notes)
        yield from result.samples

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]:
        """What `samples` gives for each record, through an engine."""
        results: list[RecordSamples | MegatokError] = []
        for drafts in self._batches(_conversational(tokenizer), records):
            texts = [
                (draft.encoder, rendered)
                for draft in drafts
                if isinstance(draft, _Draft)
                for rendered in draft.renderings
            ]
            encoded = iter(encode_rendered(encoder, texts, usage))
            for draft in drafts:
                if isinstance(draft, MegatokError):
                    results.append(draft)
                    continue
                try:
                    results.append(self._finish(draft, [next(encoded) for _ in draft.renderings]))
                except MegatokError as error:
                    results.append(error)
        return results

    def _batches(
        self, tokenizer: ConversationTokenizer, records: Sequence[Record]
    ) -> Iterator[list[_Draft | MegatokError]]:
        """Split turns make far more text than the records hold, so we do not render all first."""
        drafts: list[_Draft | MegatokError] = []
        size = 0
        for record in records:
            try:
                draft = self._draft(tokenizer, record)
            except MegatokError as error:
                drafts.append(error)
                continue
            drafts.append(draft)
            size += sum(len(rendered.text) for rendered in draft.renderings)
            if size >= _BATCH_CHARACTERS:
                yield drafts
                drafts, size = [], 0
        yield drafts

    # From a record to text.

    def _draft(self, tokenizer: ConversationTokenizer, record: Record) -> _Draft:
        conversation = read_conversation(record)
        messages, notes = conversation.messages, conversation.notes
        image_tokens = conversation.image_tokens
        image_tokens = self.image_tokens if image_tokens is None else image_tokens
        options = {**FIXED_DATE, **self.template_options, **conversation.options}
        if conversation.tools:
            options["tools"] = conversation.tools
        encoder = tokenizer.conversation_encoder(
            tools=options.get("tools"), image_tokens=image_tokens
        )
        comes_with = [kind for kind, paths in conversation.media.items() if paths]

        def render(turns: list[Any], *, masks: bool = True) -> Rendered:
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
            return _Draft(conversation, encoder, [], [], notes)

        whole = render(messages, masks=not ends)
        for kind, paths in conversation.media.items():
            media.check_count(whole.media, kind, len(paths))
        sizes = media.sizes_of(whole.media, image_tokens)
        if whole.notes:
            notes.update(whole.notes)
        renderings = []
        for rendered in _split(messages, ends, render, notes) if ends else [whole]:
            if not self._is_huge(rendered) or not self._overflows(encoder, rendered):
                renderings.append(rendered)
            elif self.too_long == "cut":
                renderings.append(self._beginning(rendered, at_word=True))
            else:
                self._leave_out(notes)
        return _Draft(conversation, encoder, renderings, sizes, notes)

    # Input far past max_length should cost little more than input at it.

    def _first_turns(self, messages: list[Any]) -> list[Any] | None:
        """Of a conversation with more turns than a sample may have ids: just over that many.

        They end with a question, so that a template strips no less than it does from the whole.
        """
        if self.max_length is None or self.too_long == "cut" or self.split_turns:
            return None
        for index in range(self.max_length + _SPARE_IDS, len(messages)):
            if role_of(messages[index]) == "user":
                return messages[: index + 1]
        return None

    @property
    def _enough_ids(self) -> int:
        return (self.max_length or 0) + _SPARE_IDS

    def _is_huge(self, rendered: Rendered) -> bool:
        is_long = len(rendered.text) > self._enough_ids * _CHARACTERS_PER_ID
        return is_long and self.max_length is not None

    def _overflows(self, encoder: ConversationEncoder, rendered: Rendered) -> bool:
        """Whether the beginning alone has more ids than a sample may have."""
        start = self._beginning(rendered, at_word=False)
        ids = encoder.tokenizer.encode_spans(start.text, literal=start.literal).ids
        return len(ids) > self._enough_ids

    def _beginning(self, rendered: Rendered, *, at_word: bool) -> Rendered:
        """`at_word` goes on to the end of a word, where a cut changes no id before it."""
        size = self._enough_ids * _CHARACTERS_PER_ID
        if at_word:
            found = _END_OF_WORD.search(rendered.text, size)
            size = found.end() if found else len(rendered.text)
        return rendered.up_to(size)

    def _leave_out(self, notes: Counter[str], length: int | None = None) -> None:
        if self.too_long == "error":
            found = "far more" if length is None else f"{length:,}"
            raise RecordError(
                f"The conversation has {found} ids, and max_length is {self.max_length:,}. Raise "
                "that, or use --too-long cut or drop."
            )
        notes[TOO_LONG] += 1

    # From ids to samples.

    def _finish(self, draft: _Draft, encoded: Sequence[Tokens | MegatokError]) -> RecordSamples:
        kept = []
        for tokens in encoded:
            if isinstance(tokens, MegatokError):
                raise tokens
            tokens = expanded(tokens, draft.sizes[: len(tokens.media)])
            if sample := self._fitted(tokens, draft.encoder.tokenizer, draft.notes):
                kept.append(sample)
        fields: dict[str, Any] = {}
        for kind in ("image", "video") if draft.sizes else ():
            positions = [[list(m.placeholder) for m in t.media if m.kind == kind] for t in kept]
            if count := max(map(len, positions), default=0):
                paths = paths_of(draft.conversation, kind)
                fields[f"{kind}s"] = paths if len(paths) >= count else [None] * count
                fields[f"{kind}_positions"] = positions
        return RecordSamples([Sample(ids, mask) for ids, mask, _ in kept], draft.notes, fields)

    def _fitted(self, tokens: Tokens, tokenizer: Codec, notes: Counter[str]) -> Tokens | None:
        """`tokens` with its `eod` and within `max_length`, unless it is left out."""
        ids, mask, found = tokens
        eod = tokenizer.eod if self.append_eod else None
        if eod is not None and mask[-1:].any() and not _ends_with(eod, ids, tokenizer):
            ids, mask = np.append(ids, eod), np.append(mask, True)
        limit = self.max_length or len(ids)
        if len(ids) > limit and self.too_long != "cut":
            self._leave_out(notes, len(ids))
            return None
        for number, (kind, _, (start, stop)) in enumerate(found, 1):
            if start < limit < stop:
                raise RecordError(
                    f"max_length {limit:,} falls inside {kind} {number}, which takes the positions "
                    f"{start:,} to {stop - 1:,}. Raise it, or use --too-long drop."
                )
        if not mask[1:limit].any():  # the first id is no position's label
            notes[NOTHING_TO_TRAIN] += 1
            return None
        if len(ids) > limit:
            notes[CUT] += 1
        return Tokens(ids[:limit], mask[:limit], [m for m in found if m.whole[0] < limit])


def _conversational(tokenizer: Tokenizer) -> ConversationTokenizer:
    if not isinstance(tokenizer, ConversationTokenizer):
        raise ConfigError(
            f"{tokenizer!r} does not encode conversations. Use --tokenizer-type SFTTokenizer with "
            "--sft-tokenizer-prompt-format default for the model's own template, or "
            "MultimodalTokenizer for images."
        )
    return tokenizer


def _ends_of_trained_turns(messages: list[Any]) -> list[int]:
    if len(messages) > MAX_SPLIT_TURNS:
        raise _too_big_to_split(f"{MAX_SPLIT_TURNS:,} turns in a conversation")
    return [
        end
        for end, turn in enumerate(messages, 1)
        if role_of(turn) == "assistant" and turn.get("train", True)
    ]


def _split(
    messages: list[Any],
    ends: list[int],
    render: Callable[[list[Any]], Rendered],
    notes: Counter[str],
) -> Iterator[Rendered]:
    del notes[REASONING_STRIPPED]  # what counts is what a turn loses in its own sample
    size = 0
    for end in ends:
        rendered = render(messages[:end])
        size += len(rendered.text)
        if size > MAX_SPLIT_CHARACTERS:
            raise _too_big_to_split(f"{MAX_SPLIT_CHARACTERS:,} characters in a record's samples")
        for note in rendered.notes.keys() & {REASONING_STRIPPED, CALLS_WITHOUT_END}:
            notes[note] += 1
        yield rendered


def _too_big_to_split(limit: str) -> RecordError:
    return RecordError(
        "Each sample of --split-turns repeats the turns before it, so there is a limit of "
        f"{limit}. Divide this conversation."
    )


def _ends_with(token_id: int, ids: NDArray[np.int64], tokenizer: Codec) -> bool:
    """Whether nothing but whitespace follows the last `token_id`."""
    places = np.flatnonzero(ids == token_id)
    return len(places) > 0 and not tokenizer.detokenize(ids[places[-1] + 1 :]).strip()
