"""Checking a conversation, and copying it into the shape that templates are given."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatok.errors import TokenizationError

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "observation")
REASONING_MARKERS = ("<think>", "</think>")
_ROLES = dict.fromkeys((*SYSTEM_ROLES, "user", "assistant", *TOOL_ROLES))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")


class Parts(tuple[str, ...]):
    """Content given as typed parts: its texts, with an image between each two."""


def checked_messages(conversation: object) -> list[Message]:
    """Copies without null fields. Content is a string or `Parts`, or a tool's JSON value."""
    if not _is_list(conversation) or not conversation:
        raise TokenizationError(
            f"Expected a conversation, but found {conversation!r:.60}. Give a list of one or more "
            "messages, such as [{'role': 'user', 'content': 'Hello'}]."
        )
    assert isinstance(conversation, Sequence)
    return [_checked(turn, number) for number, turn in enumerate(conversation, 1)]


def _checked(turn: object, number: int) -> Message:
    if not isinstance(turn, dict | Mapping) or not isinstance(turn.get("role"), str):
        raise TokenizationError(f"Turn {number} is {turn!r:.60}. Give it a role and content.")
    message = {key: value for key, value in turn.items() if value is not None}
    role = message["role"] = message["role"].lower()
    if role not in _ROLES:
        raise TokenizationError(
            f"Turn {number} has the role {role!r:.40}. Use one of {', '.join(_ROLES)}."
        )
    content = message.get("content")
    if len(message) == 2 and type(content) is str:
        return message

    if not isinstance(message.get("train", True), bool):
        raise TokenizationError(f"Turn {number} has train={turn['train']!r:.40}. Give a boolean.")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _checked_calls(calls, role, number)
    for key in _REASONING_KEYS:
        if key in message:  # templates differ in the name that they read
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
            break
    if content is None:
        if not calls and "reasoning_content" not in message:
            raise TokenizationError(f"Turn {number} has no content. Give a string, if only ''.")
    elif _is_list(content) and (role not in TOOL_ROLES or _are_parts(content)):
        message["content"] = _parts(content, number)
    elif not isinstance(content, str) and role not in TOOL_ROLES:
        raise TokenizationError(
            f"Turn {number} has the content {content!r:.60}. Give a string or a list of parts."
        )
    return message


def _checked_calls(calls: Any, role: str, number: int) -> list[Any]:
    if role != "assistant":
        raise TokenizationError(f"Turn {number} is a {role} turn with tool_calls. Remove them.")
    if not _is_list(calls) or not all(
        isinstance(call, Mapping)
        and isinstance(function := function_of(call), Mapping)
        and isinstance(function.get("name"), str)
        for call in calls
    ):
        raise TokenizationError(
            f"Turn {number} has the tool_calls {calls!r:.80}. Give a list such as "
            "[{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}]."
        )
    return list(calls)


def function_of(call: Mapping[str, Any]) -> Any:
    """What holds a call's name and arguments, in OpenAI's nested form or the flat one."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    """A copy of `call` with another name or other arguments."""
    changed = {**function_of(call), **fields}
    return {**call, "function": changed} if call.get("function") else changed


def _are_parts(content: Sequence[Any]) -> bool:
    kinds = (*_TEXT_PARTS, *_IMAGE_PARTS)
    return bool(content) and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)


def _parts(content: Sequence[Any], number: int) -> Parts:
    texts: list[list[str]] = [[]]
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _IMAGE_PARTS:
            texts.append([])
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts[-1].append(part["text"])
        else:
            raise TokenizationError(
                f"Turn {number} has the part {part!r:.60}. Give {{'type': 'text', 'text': ...}} "
                "or {'type': 'image'}."
            )
    return Parts(map("".join, texts))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
