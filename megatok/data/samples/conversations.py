"""Records of conversations, in OpenAI's shape or ShareGPT's, as samples with a loss mask."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from megatok.checks import whole_number
from megatok.data.samples.base import Sample
from megatok.errors import ConfigError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.tokenizers import ConversationTokenizer, EncodedConversation
from megatok.tokenizer.templates.template import FIXED_DATE

NOTHING_TO_TRAIN = "left out with nothing to train on"
CUT = "cut to max_length"
TOO_LONG = "left out for max_length"

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


@dataclass(frozen=True, kw_only=True)
class ConversationSamples:
    """Records with `messages` or `conversations`, and perhaps `tools` and `chat_template_kwargs`.

    Args:
        too_long: What becomes of a sample of over `max_length` ids: `cut` keeps its beginning,
            `drop` leaves it out, and `error` makes it a bad record. An image is never cut.
        last_turn_only: Train only the last assistant turn.
        template_options: Variables for the chat template. A record's own replace them.
        image_tokens: The positions that each image takes, unless the record says.
        append_eod: End with a trained `eod` each conversation whose last turn is trained.
    """

    max_length: int | None = None
    too_long: Literal["cut", "drop", "error"] = "cut"
    last_turn_only: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    image_tokens: int = 1
    append_eod: bool = False

    def __post_init__(self) -> None:
        for name in ("max_length", "image_tokens"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        if self.too_long not in ("cut", "drop", "error"):
            raise ConfigError(f"too_long is {self.too_long!r}. Give cut, drop or error.")

    @property
    def name(self) -> str:
        return "conversations"

    def check(self, tokenizer: Tokenizer) -> None:
        _conversational(tokenizer)
        if self.append_eod and tokenizer.eod is None:
            raise ConfigError("This tokenizer has no eod token to append. Drop --append-eod.")

    def encode(self, tokenizer: Tokenizer, record: Mapping[str, Any]) -> EncodedConversation:
        """A record's whole conversation, however long."""
        options = _json_field(record, "chat_template_kwargs", dict) or {}
        images = _first_of(record, "images", "image")
        if images is not None:
            images = len(images) if isinstance(images, list) else 1
        image_tokens = record.get("image_tokens")
        return _conversational(tokenizer).encode_conversation(
            _messages_of(record),
            last_turn_only=self.last_turn_only,
            tools=_json_field(record, "tools", list),
            template_options={**FIXED_DATE, **self.template_options, **_present(options)},
            num_images=images,
            image_tokens=self.image_tokens if image_tokens is None else image_tokens,
        )

    def samples(
        self, tokenizer: Tokenizer, record: Mapping[str, Any], notes: Counter[str]
    ) -> Iterator[Sample]:
        ids, mask, images, template_notes = self.encode(tokenizer, record)
        notes.update(template_notes)
        eod = tokenizer.eod if self.append_eod else None
        if eod is not None and mask[-1:].any() and not _ends_with(eod, ids, tokenizer):
            ids, mask = np.append(ids, eod), np.append(mask, True)
        limit = self.max_length
        is_too_long = limit is not None and len(ids) > limit
        if limit is not None and is_too_long:
            if self.too_long == "drop":
                notes[TOO_LONG] += 1
                return
            self._check_cut(len(ids), limit, images)
        if not mask[1:limit].any():  # the first id is no position's label
            notes[NOTHING_TO_TRAIN] += 1
            return
        if is_too_long:
            notes[CUT] += 1
        yield Sample(ids[:limit], mask[:limit])

    def _check_cut(self, length: int, limit: int, images: list[tuple[int, int]]) -> None:
        if self.too_long == "error":
            raise RecordError(
                f"The conversation has {length:,} ids, and max_length is {limit:,}. Raise that, "
                "or use --too-long cut or drop."
            )
        for number, (start, stop) in enumerate(images, 1):
            if start < limit < stop:
                raise RecordError(
                    f"max_length {limit:,} falls inside image {number}, which takes the positions "
                    f"{start:,} to {stop - 1:,}. Raise it, or use --too-long drop."
                )


def _conversational(tokenizer: Tokenizer) -> ConversationTokenizer:
    if not isinstance(tokenizer, ConversationTokenizer):
        raise ConfigError(
            f"{tokenizer!r} does not encode conversations. Use --tokenizer-type SFTTokenizer with "
            "--sft-tokenizer-prompt-format default for the model's own template, or "
            "MultimodalTokenizer for images."
        )
    return tokenizer


def _ends_with(token_id: int, ids: NDArray[np.int64], tokenizer: Tokenizer) -> bool:
    """Whether nothing but whitespace follows the last `token_id`."""
    places = np.flatnonzero(ids == token_id)
    return len(places) > 0 and not tokenizer.detokenize(ids[places[-1] + 1 :]).strip()


def _messages_of(record: Mapping[str, Any]) -> list[Any]:
    key = "conversations" if record.get("messages") is None else "messages"
    turns = _json_field(record, key, list)
    if turns is None:
        raise RecordError(
            f"The record has no messages and no conversations, only {list(record)!r:.80}. Give "
            "OpenAI's messages or ShareGPT's conversations."
        )
    messages = list(map(_as_message, turns))
    if system := record.get("system"):
        if messages and isinstance(messages[0], dict) and messages[0].get("role") == "system":
            if messages[0].get("content") != system:
                raise RecordError("The record has both a system field and another system turn.")
        else:
            messages.insert(0, {"role": "system", "content": system})
    return messages


def _as_message(turn: Any) -> Any:
    """A turn in OpenAI's shape. What is in neither shape is left for the tokenizer to refuse."""
    if not isinstance(turn, Mapping):
        return turn
    message = _present(turn)
    if "weight" in message:  # OpenAI's way to say train: false
        weight = message.pop("weight")
        if weight not in (0, 1):
            raise RecordError(f"A turn has the weight {weight!r:.40}. A mask takes only 0 or 1.")
        message.setdefault("train", bool(weight))
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        if speaker == "function_call":
            message["tool_calls"] = _calls_in(message.pop("value", None))
            speaker = "assistant"
        elif "value" in message:
            message["content"] = message.pop("value")
        message["role"] = _SHAREGPT_ROLES.get(speaker.lower(), speaker)
    if call := message.pop("function_call", None):  # OpenAI's older form
        message.setdefault("tool_calls", _calls_in(call))
    return message


def _calls_in(value: Any) -> list[Any]:
    calls = _json_field({"function_call": value}, "function_call", dict | list)
    calls = calls if isinstance(calls, list) else [calls]
    return [{"type": "function", "function": call} for call in calls]


def _json_field(record: Mapping[str, Any], key: str, kind: Any) -> Any:
    """A field that tables often hold as JSON text. None if it is absent or empty."""
    value = record.get(key)
    try:
        value = json.loads(value or "null") if isinstance(value, str) else value
        if value is None or isinstance(value, kind):
            return value
    except (ValueError, RecursionError):
        pass
    expected = "a list" if kind is list else "an object"
    raise RecordError(f"{key} is {record[key]!r:.60}. Give {expected}, or its JSON text.")


def _first_of(record: Mapping[str, Any], *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the nulls that a table adds for the fields of other rows."""
    return {key: value for key, value in fields.items() if value is not None}
