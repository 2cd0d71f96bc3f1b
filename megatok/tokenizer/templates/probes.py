"""What a template puts around an assistant's words, learnt by rendering small conversations."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.messages import (
    REASONING_MARKERS,
    SYSTEM_ROLES,
    TOOL_ROLES,
    Message,
)
from megatok.tokenizer.templates.renderers import Renderer, Rendering
from megatok.tokenizer.templates.tool_styles import (
    ANSWER,
    ANSWERED,
    ASKED,
    QUESTION,
    RESULT,
    TOOL_OPTIONS,
    tool_style,
)

MAX_TURNS_BY_PREFIXES = 200
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
"""How special tokens are spelled."""

Switches = tuple[tuple[str, Any], ...]
"""The options that may change a header, such as `enable_thinking`."""

_NEXT_QUESTION, _LAST_ANSWER = "Kwiz", "Zurv"
_THOUGHT = "Zyrv"
REASONING = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


_AGAIN = [_turn("user", _NEXT_QUESTION), _turn("assistant", _LAST_ANSWER)]


class Ending(NamedTuple):
    """How a template ends an assistant's turn, where that is not simply with its block."""

    after_block: str
    """An end of turn that is written after the block."""
    next_headers: tuple[str, ...]
    """Headers of the next turn that are written within the block."""
    trained: str
    """What is trained after the last word."""
    between: str
    """All that stands between one answer and the next, a question included."""


def switches_of(options: Mapping[str, Any]) -> Switches:
    return tuple(item for item in options.items() if isinstance(item[1], bool | int | str))


def unsure(index: int, reason: str) -> TokenizationError:
    return TokenizationError(
        f"Cannot tell for sure what to train in turn {index + 1}: {reason}. Put "
        "{% generation %} tags around what the assistant says, or use another template."
    )


# Blocks.


def with_blocks(
    renderer: Renderer, messages: Sequence[Message], options: Mapping[str, Any], whole: Rendering
) -> Rendering:
    """`whole` with its blocks, for the templates whose loops do not show them too."""
    if not (whole.blocks and _loops_show_turns(renderer)):
        if all(message["role"] != "assistant" for message in messages):
            return whole
        return _by_prefixes(renderer, messages, options, whole)
    for (earlier, (_, end)), (index, (start, _)) in pairwise(whole.blocks.items()):
        if index < earlier or start < end:
            raise unsure(index, "the template mixes it with another answer")
    if not whole.tagged and (tags := _inner_result_tags(renderer)):
        return whole._replace(inner_results=_inner_results(messages, whole, *tags))
    return whole


@lru_cache(maxsize=16)
def _loops_show_turns(renderer: Renderer) -> bool:
    probe = renderer.render([ASKED, ANSWERED, *_AGAIN], {})
    first, last = _block(probe, 1), _block(probe, 3)
    return ANSWER in first and _LAST_ANSWER in last and _NEXT_QUESTION not in first + last


def _by_prefixes(
    renderer: Renderer, messages: Sequence[Message], options: Mapping[str, Any], whole: Rendering
) -> Rendering:
    """A turn's block is what it adds to the rendering of the turns before it."""
    if len(messages) > MAX_TURNS_BY_PREFIXES:
        raise TokenizationError(
            f"This conversation has {len(messages)} turns. With a template that does not write "
            f"its turns in a loop over messages, the limit is {MAX_TURNS_BY_PREFIXES}. Split it."
        )
    blocks = {}
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            before = renderer.render(messages[:index], options).text if index else ""
            after = renderer.render(messages[: index + 1], options).text
            if not (after.startswith(before) and whole.text.startswith(after)):
                raise unsure(index, "the template rewrites the text before it")
            blocks[index] = (len(before), len(after))
    return whole._replace(blocks=blocks)


@lru_cache(maxsize=16)
def _inner_result_tags(renderer: Renderer) -> tuple[str, str] | None:
    """The tags around a result, if the template writes it inside the call's block, as Gemma 4's.

    The first is what a call without a result ends with: the token on which a model stops.
    """
    example = tool_style(renderer).example()
    try:
        called = _block(renderer.render(example[:2], TOOL_OPTIONS), 1)
        answered = _block(renderer.render([*example, ANSWERED], TOOL_OPTIONS), 1)
    except TokenizationError:
        return None
    opening, closing = TAG.findall(called)[-1:], TAG.findall(answered.partition(RESULT)[2])[-1:]
    if opening and closing and called.endswith(opening[0]) and answered.startswith(called):
        return opening[0], closing[0]
    return None


def _inner_results(
    messages: Sequence[Message], whole: Rendering, opening: str, closing: str
) -> dict[int, Span]:
    found, text = {}, whole.text
    for index, (start, end) in whole.blocks.items():
        results = 0
        for later in range(index + 1, len(messages)):
            if messages[later]["role"] not in TOOL_ROLES:
                break
            results += 1
        if results and "tool_calls" in messages[index]:
            if not text.count(opening, start, end) == text.count(closing, start, end) == results:
                raise unsure(index, f"it does not hold one {opening} for each result")
            first, last = text.index(opening, start, end), text.rindex(closing, start, end)
            found[index] = (first + len(opening), last + len(closing))
    return found


# Headers.


@lru_cache(maxsize=256)
def headers(renderer: Renderer, after_role: str | None, switches: Switches) -> tuple[str, ...]:
    """The ways in which an assistant's block may begin before its words, longest first."""
    options = dict(switches) | (TOOL_OPTIONS if after_role in TOOL_ROLES else {})
    lead = _lead_in(renderer, after_role)
    alone = _probe(renderer, [*lead, ANSWERED], options)
    followed = _probe(renderer, [*lead, ANSWERED, *_AGAIN], options)
    # What only some turns have, such as an empty reasoning block, is the assistant's to say.
    starts = (_block(probe, len(lead)).partition(ANSWER)[0] for probe in (alone, followed))
    fixed = _shared_start(*starts)
    prompt = _generation_prompt(renderer, lead or [ASKED], options)
    if prompt and prompt in fixed:
        header = fixed[: fixed.rindex(prompt) + len(prompt)]
    else:
        header = fixed if prompt or fixed.strip() else ""
    found = {header, header.rstrip()}
    if header and prompt[:1] == header[0]:
        found.add(prompt)  # it goes further, and opens the reasoning, which is not trained either
    if REASONING_MARKERS[1] in header:  # it closes an empty block, where a turn may have a full one
        found |= _headers_before_reasoning(renderer, lead, options, header)
    return tuple(sorted(found, key=len, reverse=True))


def _headers_before_reasoning(
    renderer: Renderer, lead: list[Message], options: Mapping[str, Any], header: str
) -> set[str]:
    in_content = {"content": _THOUGHT.join(REASONING_MARKERS) + ANSWER}
    found = set()
    for fields in (REASONING, in_content):
        with suppress(TokenizationError):
            probe = _probe(renderer, [*lead, ANSWERED | fields], options)
            start, is_written, _ = _block(probe, len(lead)).partition(_THOUGHT)
            if is_written:
                found.add(_shared_start(header, start))
    return found


@lru_cache(maxsize=256)
def question_prompt(renderer: Renderer, switches: Switches) -> str:
    """The generation prompt after a user's turn."""
    return _generation_prompt(renderer, [ASKED], dict(switches))


@lru_cache(maxsize=256)
def last_answer_follows_prompt(renderer: Renderer, switches: Switches) -> bool:
    prompted = renderer.render([ASKED], dict(switches), prompt=True).text
    return renderer.render([ASKED, ANSWERED], dict(switches)).text.startswith(prompted)


def _shared_start(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    shared = "".join(character for character, _ in pairs)
    # <think> and </think> share their first character by chance.
    return shared if one == other else re.sub(r"<[^<>\s]*\Z", "", shared)


def _lead_in(renderer: Renderer, role: str | None) -> list[Message]:
    if role is None:
        return []
    if role in TOOL_ROLES:
        return tool_style(renderer).example(role)
    if role in SYSTEM_ROLES:
        return [_turn(role, QUESTION)]
    return [ASKED, _turn(role, RESULT)] if role == "assistant" else [ASKED]


def _generation_prompt(renderer: Renderer, lead: list[Message], options: Mapping[str, Any]) -> str:
    prompted = renderer.render(lead, options, prompt=True).text
    answered = _probe(renderer, [*lead, ANSWERED], options)
    block_start = answered.blocks[len(lead)][0]
    for before in (answered.text[:block_start], renderer.render(lead, options).text):
        if prompted.startswith(before):
            return prompted[len(before) :]
    return ""


# Ends of turns.


@lru_cache(maxsize=256)
def ending(renderer: Renderer, switches: Switches) -> Ending:
    options = dict(switches)
    probe = _probe(renderer, [ASKED, ANSWERED, *_AGAIN], options)
    text, (_, first_end), (_, last_end) = probe.text, probe.blocks[1], probe.blocks[3]
    closing = _block(probe, 1).partition(ANSWER)[2]
    last_closing = _block(probe, 3).partition(_LAST_ANSWER)[2]

    next_headers = []
    prompt = question_prompt(renderer, switches)
    if prompt.strip() and last_closing.endswith(prompt) and not closing.endswith(prompt):
        next_headers.append(prompt)  # written after the last turn, whether asked for or not
    if text.startswith(_NEXT_QUESTION, first_end):  # its header, if any, came with the answer
        opening = text[: text.find(QUESTION)]
        last_line = opening[opening.rstrip().rfind("\n") + 1 :]
        if last_line.strip() and closing.endswith(last_line):
            next_headers.append(last_line)

    between = text.partition(ANSWER)[2].partition(_LAST_ANSWER)[0]
    after_block = "" if last_closing.strip() else text[last_end:].removesuffix(prompt)
    trained = last_closing + after_block
    if probe.tagged:
        trained = text[: probe.tagged[-1][1]].partition(_LAST_ANSWER)[2]
    return Ending(after_block, tuple(next_headers), trained, between)


@lru_cache(maxsize=16)
def role_markers(renderer: Renderer) -> dict[str, str]:
    """For a template without an end of turn, such as GLM's: the marker that follows an answer.

    There is one for each of `user`, `system` and `tool` that has one, with the space before it.
    """
    if ending(renderer, ()).trained.strip():
        return {}
    conversations = {
        "user": [ASKED, ANSWERED, _turn("user", RESULT)],
        "system": [ASKED, ANSWERED, _turn("system", RESULT)],
        "tool": tool_style(renderer).example(),
    }
    markers = {}
    for role, messages in conversations.items():
        try:
            probe = _probe(renderer, messages, {})
        except TokenizationError:
            continue
        if 1 in probe.blocks and not probe.tagged:
            header, is_found, _ = probe.text[probe.blocks[1][1] :].partition(RESULT)
            if is_found and (marker := re.match(rf"\s*({TAG.pattern})", header)):
                markers[role] = marker[0]
    return markers


@lru_cache(maxsize=16)
def forgets_end_of_lone_call(renderer: Renderer) -> bool:
    """Whether a turn of several calls gets an end and one of a single call none, as in R1's."""
    try:
        one, two = (
            _block(_probe(renderer, tool_style(renderer).example(calls=calls), TOOL_OPTIONS), 1)
            for calls in (1, 2)
        )
    except TokenizationError:
        return False
    return TAG.findall(one)[-1:] != TAG.findall(two)[-1:]


def _probe(renderer: Renderer, messages: list[Message], options: Mapping[str, Any]) -> Rendering:
    probe = with_blocks(renderer, messages, options, renderer.render(messages, options))
    for index, message in enumerate(messages):
        word = message.get("content")
        if word in (ANSWER, _LAST_ANSWER) and _block(probe, index).count(word) != 1:
            raise unsure(index, "the template does not write an answer once, in its turn")
    return probe


def _block(probe: Rendering, index: int) -> str:
    return probe.text[slice(*probe.blocks.get(index, (0, 0)))]
