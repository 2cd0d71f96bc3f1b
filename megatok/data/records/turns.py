"""A record's turns in OpenAI's shape, from ShareGPT's, ms-swift's, XTuner's or a table's."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from megatok.data.records.stored_values import as_list, at, parsed, present
from megatok.errors import RecordError, TokenizationError
from megatok.tokenizer.templates.blocks import openai_turns
from megatok.tokenizer.templates.calls import calls_in
from megatok.tokenizer.templates.messages import Message, checked_turn, is_plain

CONTENT_AS_JSON = "turns whose content is a JSON value, taken as its text"

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_PLAIN_ROLES = ("user", "assistant", "system")
_PAIRS = ({"human": "user", "assistant": "assistant"}, {"input": "user", "output": "assistant"})
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def turns_or_text(value: Any) -> Any:
    """The turns that `value` spells, if it is their JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        found = parsed(value)
        turns = found if isinstance(found, list) else [found]
        if turns and all(at(turn, "role") or at(turn, "from") for turn in turns):
            return turns
    return value


def dialogue_or_text(value: Any) -> Any:
    """As `turns_or_text`, and the turns of a string as hh-rlhf writes them."""
    if not isinstance(value, str) or not value.startswith("\n\nHuman:"):
        return turns_or_text(value)
    pieces = _SPEAKER.split(value.removesuffix("\n\nAssistant:"))  # which ends a prompt
    said = zip(pieces[1::2], pieces[2::2], strict=True)
    return [{"role": speaker, "content": text.removeprefix(" ")} for speaker, text in said]


def turns_of(value: Any, role: str, notes: Counter[str]) -> list[Message]:
    """A field that holds a list of turns, one turn, or just what `role` says."""
    if isinstance(value, dict) and ("role" in value or "from" in value):
        is_one_turn = isinstance(value.get("role") or value.get("from"), str)
        return messages_in([value] if is_one_turn else as_list(value, "A list of turns"), notes)
    if isinstance(value, list) and not any(at(v, "type") and not at(v, "role") for v in value):
        return messages_in(value, notes)
    return messages_in([{"role": role, "content": value}], notes)


def messages_in(turns: list[Any], notes: Counter[str]) -> list[Message]:
    """Checked turns in OpenAI's shape."""
    messages: list[Message] = []
    try:
        for turn in turns:
            if is_plain(turn):
                messages.append(turn)
            else:
                _append(messages, parsed(turn), notes)
    except TokenizationError as error:
        raise RecordError(f"Turn {len(messages) + 1}: {error}") from error
    return messages


def _append(messages: list[Message], turn: Any, notes: Counter[str]) -> None:
    if not isinstance(turn, Mapping):
        raise TokenizationError(f"{turn!r:.60} is no message. Give it a role and content.")
    message = present(turn)
    if roles := next((each for each in _PAIRS if each.keys() <= message.keys()), None):
        _append_pair(messages, message, roles, notes)
        return
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = "tool" if speaker.lower() == "observation" else speaker
    if isinstance(role := message.get("role"), str):
        message["role"] = role = _ROLES.get(role.lower(), role.lower())
    if role in _CALL_ROLES:
        _append_calls(messages, message)
        return
    content = message.get("content")
    if isinstance(content, dict) and isinstance(content.get("type"), list):
        message["content"] = as_list(content, "content")
    elif role in _PLAIN_ROLES and isinstance(content, int | float | dict):
        # A table's JSON column cannot tell the text "42" from the number.
        message["content"] = json.dumps(content, ensure_ascii=False, default=_not_json)
        notes[CONTENT_AS_JSON] += 1
    if "tool_calls" in message:
        message["tool_calls"] = as_list(message["tool_calls"], "tool_calls")
    messages += map(checked_turn, openai_turns(message))


def _append_pair(
    messages: list[Message], pair: dict[str, Any], roles: dict[str, str], notes: Counter[str]
) -> None:
    """A question and its answer in one object. Other fields, such as flags, are the answer's."""
    if system := pair.pop("system", None):
        _append(messages, {"role": "system", "content": system}, notes)
    asked, answered = ({"role": role, "content": pair.pop(key)} for key, role in roles.items())
    _append(messages, asked, notes)
    _append(messages, pair | answered, notes)


def _append_calls(messages: list[Message], turn: Message) -> None:
    """A turn that is only calls belongs to what the assistant has just said, if anything."""
    value = turn.pop("content", None)
    if isinstance(value, str) and (thought := _LEADING_THOUGHT.match(value)):
        turn["content"], value = thought[0], value[thought.end() :]
    turn = checked_turn(turn | {"role": "assistant", "tool_calls": calls_in(value)})
    before = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if before and "content" not in turn and before.get("train", True) == turn.get("train", True):
        calls = [*before.get("tool_calls", ()), *turn["tool_calls"]]
        messages[-1] = {**turn, **before, "tool_calls": calls}
    else:
        messages.append(turn)


def _not_json(value: object) -> None:
    raise RecordError(f"A turn's content holds a {type(value).__name__}. Give text.")
