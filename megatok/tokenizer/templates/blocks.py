"""Anthropic's blocks of content, as the fields and turns that OpenAI has for the same."""

from collections.abc import Mapping
from typing import Any

from megatok.errors import TokenizationError

_BLOCKS = ("thinking", "tool_use", "tool_result")


def openai_turns(turn: Any) -> list[Any]:
    """`turn` without parts of those types. Results become turns of their own, before it."""
    content = turn.get("content") if isinstance(turn, Mapping) else None
    if not isinstance(content, list | tuple):
        return [turn]
    blocks: dict[str, list[Any]] = {kind: [] for kind in _BLOCKS}
    rest: list[Any] = []
    for part in content:
        is_block = isinstance(part, Mapping) and part.get("type") in _BLOCKS
        (blocks[part["type"]] if is_block else rest).append(part)
    if len(rest) == len(content):
        return [turn]

    thoughts, uses, results = blocks.values()
    said = {**turn, "content": rest or None}
    if thoughts:
        said["reasoning_content"] = "\n\n".join(map(_thought, thoughts))
    if uses:
        calls = [
            {"id": b.get("id"), "name": b.get("name"), "arguments": b.get("input")} for b in uses
        ]
        said["tool_calls"] = [*(turn.get("tool_calls") or ()), *calls]
    turns = list(map(_result, results))
    return [*turns, said] if rest or thoughts or uses else turns


def _thought(block: Mapping[str, Any]) -> str:
    found = block.get("thinking")
    thought = block.get("text") if found is None else found
    if isinstance(thought, list) and all(isinstance(each, Mapping) for each in thought):
        return "".join(map(_thought, thought))  # Mistral's holds text parts
    if not isinstance(thought, str):
        raise TokenizationError(
            f"The part {block!r:.60} holds no text. Give {{'type': 'thinking', 'thinking': ...}}."
        )
    return thought


def _result(block: Mapping[str, Any]) -> dict[str, Any]:
    content = block.get("content")
    return {
        "role": "tool",
        "content": "" if content is None else content,
        "tool_call_id": block.get("tool_use_id"),
        "is_error": block.get("is_error") or None,
    }
