"""Making sure that a template lost nothing that matters, and made no control token of content."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.disguise import Controls
from megatok.tokenizer.templates.frames import unsure
from megatok.tokenizer.templates.messages import (
    REASONING_MARKERS,
    SYSTEM_ROLES,
    TOOL_ROLES,
    Message,
    function_of,
    with_function,
)
from megatok.tokenizer.templates.template import Rendering

REASONING_STRIPPED = "turns whose reasoning the template strips"
SYSTEM_DROPPED = "system turns that the template drops"
TEXT_DROPPED = "turns whose text beside a tool call the template drops"

_LABEL = "zq{}x{}qz"
_ANY_LABEL = re.compile(_LABEL.format(r"\d+", r"\d+"))


def audit(
    messages: Sequence[Message],
    rendering: Rendering,
    render: Callable[[Sequence[Message]], Rendering],
    controls: Controls,
    *,
    masks: bool,
) -> Counter[str]:
    """Raise for a loss that would spoil the sample, and count the others.

    With `masks`, each turn must also lie where the mask takes it to be.
    """
    notes: Counter[str] = Counter()
    text, altered, uses_tools = rendering.text, set(), False
    latest = 0  # turns mostly come in order, and looking there first keeps this linear
    for index, (start, end) in enumerate(_places(messages, rendering)):
        message = messages[index]
        content = message.get("content") or ""
        uses_tools = uses_tools or "tool_calls" in message or message["role"] in TOOL_ROLES
        if not isinstance(content, str):
            altered.add(index)
        elif (found := text.find(content.strip(), max(start, latest), end)) >= 0:
            latest = found
        elif text.find(content.strip(), start, end) < 0:
            altered.add(index)
        if message["role"] == "assistant" and (index in altered or len(message) > 2):
            reasoning = _reasoning(message)
            if reasoning and text.find(reasoning, start, end) < 0:
                notes[REASONING_STRIPPED] += 1
    # Mostly every turn is found as it was given. If not, labels show what became of each.
    if altered or uses_tools:
        labelled = [_labelled(each, i, controls, i in altered) for i, each in enumerate(messages)]
        second = render(labelled)
        notes.update(_losses(messages, second, masks))
        if altered and (forged := _spelled(text, controls) - _spelled(second.text, controls)):
            raise TokenizationError(
                f"The chat template edits a message so that it spells {next(iter(forged))}. "
                "Remove that text from the conversation."
            )
    return notes


def _places(messages: Sequence[Message], rendering: Rendering) -> Iterator[Span]:
    """Where each turn belongs: in its block, or between the assistant's blocks around it."""
    start, waiting = 0, 0
    for index in range(len(messages)):
        if block := rendering.blocks.get(index):
            yield from [(start, block[0])] * waiting
            yield block
            start, waiting = block[1], 0
        elif rendering.blocks and messages[index]["role"] == "assistant":
            yield from [(start, len(rendering.text))] * waiting
            yield start, start
            waiting = 0
        else:
            waiting += 1
    yield from [(start, len(rendering.text))] * waiting


def _reasoning(message: Message) -> str:
    if "reasoning_content" in message:
        return str(message["reasoning_content"]).strip()
    opening, closing = REASONING_MARKERS
    thought, is_closed, _ = str(message.get("content") or "").partition(closing)
    return thought.rpartition(opening)[2].strip() if is_closed else ""


def _labelled(message: Message, index: int, controls: Controls, altered: bool) -> Message:
    """A copy with a label after its text and after the name of each call."""
    copy, content = dict(message), message.get("content")
    if _has_text(message):
        content = content if isinstance(content, str) else ""
        if altered:  # no edit can now make a control token of it
            content = controls.opener.sub("?", content)
        copy["content"] = content + _LABEL.format(index, 0)
    if "tool_calls" in message:
        copy["tool_calls"] = [
            with_function(call, name=function_of(call)["name"] + _LABEL.format(index, number))
            for number, call in enumerate(message["tool_calls"], 1)
        ]
    return copy


def _has_text(message: Message) -> bool:
    return message["role"] in TOOL_ROLES or bool((message.get("content") or "").strip())


def _losses(messages: Sequence[Message], labelled: Rendering, masks: bool) -> Iterator[str]:
    written = set(_ANY_LABEL.findall(labelled.text))
    said = {
        label: index
        for index, (start, end) in labelled.blocks.items()
        for label in _ANY_LABEL.findall(labelled.text, start, end)
    }
    trained = (
        {label for span in labelled.tagged for label in _ANY_LABEL.findall(labelled.text, *span)}
        if labelled.tagged
        else said.keys()
    )
    for index, message in enumerate(messages):
        role, label = message["role"], _LABEL.format(index, 0)
        for number in range(1, len(message.get("tool_calls", ())) + 1):
            if _LABEL.format(index, number) not in written:
                raise _dropped(f"a tool call of turn {index + 1}")
        if not _has_text(message):
            continue
        if label in written:
            is_astray = said.get(label) != index if role == "assistant" else label in trained
            if masks and is_astray:
                raise unsure(index, f"the template writes this {role} turn within another")
        elif role in SYSTEM_ROLES:
            yield SYSTEM_DROPPED
        elif "tool_calls" in message:
            yield TEXT_DROPPED
        else:
            raise _dropped(f"turn {index + 1}, a {role} turn")


def _dropped(what: str) -> TokenizationError:
    return TokenizationError(
        f"The prompt format would drop {what}. Use a chat template that renders it, or take it "
        "out of the conversation."
    )


def _spelled(text: str, controls: Controls) -> Counter[str]:
    return Counter(text[start:end] for start, end in controls.find(text))
