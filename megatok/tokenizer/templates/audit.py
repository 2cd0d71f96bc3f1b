"""Making sure that a template lost nothing that matters, and made no control token of content."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.calls import function_of, with_function
from megatok.tokenizer.templates.disguise import ControlSpellings, control_spellings
from megatok.tokenizer.templates.messages import (
    REASONING_MARKERS,
    SYSTEM_ROLES,
    TOOL_ROLES,
    MediaContent,
    Message,
)
from megatok.tokenizer.templates.probes import unsure, with_blocks
from megatok.tokenizer.templates.renderers import Renderer, Rendering
from megatok.tokenizer.templates.tool_styles import ANSWER, ANSWERED, TOOL_OPTIONS, tool_style

REASONING_STRIPPED = "turns whose reasoning the template strips"
SYSTEM_DROPPED = "system turns that the template drops"
TEXT_DROPPED = "turns whose text beside a tool call the template drops"

_LABEL = "zq{}x{}qz"
_ANY_LABEL = re.compile(_LABEL.format(r"\d+", r"\d+"))
# A first block may lack its opening tag, which was in the prompt.
_THOUGHTS = re.compile(r"(?:\A|{0})(?:(?!{0}).)*?{1}".format(*REASONING_MARKERS), re.DOTALL)


def audit(
    renderer: Renderer,
    messages: Sequence[Message],
    rendering: Rendering,
    render: Callable[[Sequence[Message]], Rendering],
    controls: ControlSpellings,
    *,
    masks: bool,
) -> list[str]:
    """Raise for a loss that would spoil the sample, and give a note for each of the others.

    Mostly every turn is found as it was given. If not, we render again with a label in each turn
    and call, and see where the labels land. With `masks`, each must lie where the mask expects it.
    """
    altered, most_calls = _not_found_as_given(messages, rendering)
    if not altered and (not most_calls or _writes_tools_in_place(renderer, min(most_calls, 2))):
        return []
    labelled = [_labelled(each, i, controls, i in altered) for i, each in enumerate(messages)]
    text, second = rendering.text, render(labelled)
    notes = list(_losses(messages, second, masks))
    if altered and (forged := _spelled(text, controls) - _spelled(second.text, controls)):
        raise TokenizationError(
            f"The chat template edits a message so that it spells {next(iter(forged))}. "
            "Remove that text from the conversation."
        )
    return notes


def _not_found_as_given(messages: Sequence[Message], rendering: Rendering) -> tuple[set[int], int]:
    """The turns whose text or calls are not where they belong, and the most calls in a turn."""
    text, altered = rendering.text, set()
    calls, most_calls = (), 0
    latest = 0  # turns mostly come in order, and looking there first keeps this linear
    for index, (start, end) in enumerate(_places(messages, rendering)):
        message = messages[index]
        content, is_result = message.get("content") or "", message["role"] in TOOL_ROLES
        if not is_result and (calls := message.get("tool_calls", ())):
            most_calls = max(most_calls, len(calls))
            if any(text.find(function_of(call)["name"], start, end) < 0 for call in calls):
                altered.add(index)
        if not isinstance(content, str):
            altered.add(index)
            continue
        content = content.strip()
        if is_result and not (content and calls):  # only a label can show that it was written
            altered.add(index)
        elif (found := text.find(content, max(start, latest), end)) >= 0:
            latest = found + len(content)
        elif is_result or text.find(content, start, end) < 0:  # a result may repeat a question
            altered.add(index)
    return altered, most_calls


def stripped_reasoning(
    messages: Sequence[Message], rendering: Rendering, turns: Collection[int]
) -> int:
    """The number of `turns` whose reasoning is not in the text."""
    text, count = rendering.text, 0
    for index in turns:
        if reasoning := _reasoning(messages[index]):
            start, end = rendering.blocks.get(index, (0, 0 if rendering.blocks else len(text)))
            if text.find(reasoning, start, end) < 0:
                count += 1
    return count


def check_answers_whole(
    messages: Sequence[Message], rendering: Rendering, turns: Collection[int]
) -> None:
    """Templates that take reasoning out of the content expect one block, at its start."""
    opening, closing = REASONING_MARKERS
    for index in turns:
        content = messages[index].get("content")
        if not isinstance(content, str) or closing not in content:
            continue
        thought, _, answer = content.lstrip().partition(closing)
        if thought.rfind(opening) <= 0 and closing not in answer:
            continue
        start, end = rendering.blocks.get(index, (0, len(rendering.text)))
        for said in map(str.strip, _THOUGHTS.split(content)):
            if (found := rendering.text.find(said, start, end)) < 0:
                raise TokenizationError(
                    f"The chat template would drop {said!r:.40} from turn {index + 1}, as it cuts "
                    f"answers at {closing}. Give one block of reasoning, before the answer."
                )
            start = found + len(said)


@lru_cache(maxsize=64)
def _writes_tools_in_place(renderer: Renderer, calls: int) -> bool:
    """Whether an example with that many calls in a turn loses nothing. It saves a rendering."""
    example = tool_style(renderer).example(calls=calls, text=ANSWER)
    messages = [*example, ANSWERED] * 2
    nothing = control_spellings(frozenset())
    labelled = [_labelled(each, index, nothing, False) for index, each in enumerate(messages)]
    try:
        whole = renderer.render(labelled, TOOL_OPTIONS)
        whole = with_blocks(renderer, labelled, TOOL_OPTIONS, whole)
        return not any(_losses(messages, whole, masks=True))
    except TokenizationError:
        return False


def _places(messages: Sequence[Message], rendering: Rendering) -> list[Span]:
    """Where each turn belongs: in its block, or between the assistant's blocks around it."""
    blocks, size = rendering.blocks, len(rendering.text)
    places: list[Span] = []
    start = 0
    for index, message in enumerate(messages):
        if block := blocks.get(index):
            places += [(start, block[0])] * (index - len(places))
            places.append(block)
            start = block[1]
        elif blocks and message["role"] == "assistant":
            places += [(start, size)] * (index - len(places))
            places.append((start, start))
    return places + [(start, size)] * (len(messages) - len(places))


def _reasoning(message: Message) -> str:
    if "reasoning_content" in message:
        return str(message["reasoning_content"]).strip()
    opening, closing = REASONING_MARKERS
    content = message.get("content")
    if not isinstance(content, str) or closing not in content:
        return ""
    return content.partition(closing)[0].rpartition(opening)[2].strip()


def _labelled(message: Message, index: int, controls: ControlSpellings, altered: bool) -> Message:
    """A copy with a label after its text and after the name of each call."""

    def harmless(text: str) -> str:  # no edit can now make a control token of it
        return controls.opener.sub("?", text) if altered else text

    copy, content, label = dict(message), message.get("content"), _LABEL.format(index, 0)
    if isinstance(content, MediaContent):
        parts = [
            part | {"text": harmless(part["text"])} if "text" in part else part for part in content
        ]
        copy["content"] = [*parts, {"type": "text", "text": label}]
    elif _has_text(message):
        copy["content"] = harmless(content) + label if isinstance(content, str) else label
    if "tool_calls" in message:
        copy["tool_calls"] = [
            with_function(call, name=function_of(call)["name"] + _LABEL.format(index, number))
            for number, call in enumerate(message["tool_calls"], 1)
        ]
    return copy


def _has_text(message: Message) -> bool:
    content = message.get("content") or ""
    return message["role"] in TOOL_ROLES or not isinstance(content, str) or bool(content.strip())


def _losses(messages: Sequence[Message], labelled: Rendering, masks: bool) -> Iterator[str]:
    def labels_in(span: Span) -> set[str]:
        return set(_ANY_LABEL.findall(labelled.text, *span))

    written = labels_in((0, len(labelled.text)))
    said = {
        label: index
        for index, block in labelled.blocks.items()
        for label in labels_in(block) - labels_in(labelled.inner_results.get(index, (0, 0)))
    }
    trained = set().union(*map(labels_in, labelled.tagged)) if labelled.tagged else said.keys()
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


def _spelled(text: str, controls: ControlSpellings) -> Counter[str]:
    return Counter(text[start:end] for start, end in controls.find(text))
