"""What is said in a conversation, without the text that a chat template puts around it."""

import json
from collections.abc import Iterator
from itertools import zip_longest

from megatok.data.reading.batches import Record
from megatok.data.records.base import SampleFormat
from megatok.data.records.conversations import ConversationSamples
from megatok.data.records.preferences import PreferenceSamples
from megatok.data.records.shapes import read_conversation
from megatok.errors import ConfigError, RecordError, TokenizationError
from megatok.tokenizer.templates.calls import function_of
from megatok.tokenizer.templates.messages import Message, Parts


def check_has_turns(samples: SampleFormat) -> None:
    if samples not in (ConversationSamples(), PreferenceSamples()):
        raise ConfigError(
            f"Cannot count the texts of {samples!r:.200}. Give ConversationSamples() or "
            "PreferenceSamples() without options: every turn is counted whole."
        )


def turn_texts(samples: SampleFormat, record: Record) -> list[str]:
    """Tools as JSON, then each turn's reasoning, content and calls. A pair's prompt comes once."""
    try:
        conversation = read_conversation(record)
        turns = conversation.messages
        if isinstance(samples, PreferenceSamples):
            rejected = read_conversation(record, rejected=True).messages
            sides = zip_longest(turns, rejected)
            turns = turns + [theirs for ours, theirs in sides if theirs not in (ours, None)]
    except TokenizationError as error:
        raise RecordError(str(error)) from error
    said = [*(conversation.tools or ()), *(each for turn in turns for each in _said_in(turn))]
    return [_as_text(each) for each in said if each not in (None, "")]


def _said_in(turn: Message) -> Iterator[object]:
    yield turn.get("reasoning_content")
    content = turn.get("content")
    yield from content.texts if isinstance(content, Parts) else [content]
    for function in map(function_of, turn.get("tool_calls", ())):
        yield from (function.get("name"), function.get("arguments"))
    yield turn.get("function_calls")


def _as_text(said: object) -> str:
    return said if isinstance(said, str) else json.dumps(said, ensure_ascii=False, default=str)
