"""A record's turns and tools in OpenAI's shape, from ShareGPT's, ms-swift's or a table's."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from megatok.data.records.stored_values import as_list, at, parsed, present, without_nulls
from megatok.errors import RecordError, TokenizationError
from megatok.tokenizer.templates.calls import Call, calls_in, wrapped_tool
from megatok.tokenizer.templates.messages import Message, checked_turn, is_plain

CONTENT_AS_JSON = "turns whose content is a JSON value, taken as its text"
NULL_ARGUMENTS = "tool calls with a null argument, which is kept"

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_PLAIN_ROLES = ("user", "assistant", "system")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def turns_or_text(value: Any) -> Any:
    """The turns that `value` spells, if it is their JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        found = parsed(value)
        turns = found if isinstance(found, list) else [found]
        if turns and all(at(turn, "role") or at(turn, "from") for turn in turns):
            return turns
    return value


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
    if "human" in turn and "assistant" in turn:
        messages.append(checked_turn({"role": "user", "content": turn["human"]}))
        messages.append(checked_turn({"role": "assistant", "content": turn["assistant"]}))
        return
    message = present(turn)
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
    messages.append(checked_turn(message))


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


# Tools.


def tools_in(fields: dict[str, Any]) -> list[Any] | None:
    if "tools" in fields:
        tools = as_list(fields["tools"], "tools")
    else:  # OpenAI's older form
        tools = list(map(wrapped_tool, as_list(fields.get("functions", []), "functions")))
    return [_with_parsed_schema(parsed(tool)) for tool in tools] or None


def _with_parsed_schema(tool: Any) -> Any:
    """Tables often hold the part of a definition that varies as JSON text."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_parsed_schema(parsed(tool["function"]))}
    return tool | {"parameters": parsed(tool["parameters"])} if "parameters" in tool else tool


def without_padding(
    tools: list[Any] | None, messages: list[Message], calls: list[Call], notes: Counter[str]
) -> tuple[list[Any] | None, list[Message]]:
    """JSON Lines exported from a table has a null for every field of any other row's calls.

    A null may also be meant. We drop them only where one cannot be: as the schema of a parameter,
    or as an argument that the tool does not have.
    """
    declared = {}
    for tool in tools or ():
        function = at(tool, "function") or tool
        if isinstance(properties := at(function, "parameters", "properties"), dict):
            declared[str(function.get("name"))] = properties
    is_padded = any(None in properties.values() for properties in declared.values())
    count = 0
    for call in calls:
        function = call["function"]
        arguments = function["arguments"]
        if isinstance(arguments, dict) and None in arguments.values():
            count += 1
            nulls = {key for key, value in arguments.items() if value is None}
            if not nulls.issubset(declared.get(str(function.get("name")), nulls)):
                is_padded = True
    if is_padded:
        try:
            return without_nulls(tools), [_with_bare_calls(message) for message in messages]
        except RecursionError:
            raise RecordError("The conversation is nested too deeply. Flatten it.") from None
    if count:
        notes[NULL_ARGUMENTS] = count
    return tools, messages


def _with_bare_calls(message: Message) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": without_nulls(calls)} if calls else message
