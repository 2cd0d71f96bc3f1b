"""What a template puts around an assistant's words, learnt by rendering small conversations."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from megatok.errors import TokenizationError
from megatok.tokenizer.templates.messages import SYSTEM_ROLES, TOOL_ROLES, Message
from megatok.tokenizer.templates.template import Renderer, Rendering

MAX_TURNS_BY_PREFIXES = 200

Switches = tuple[tuple[str, Any], ...]

_QUESTION, _ANSWER, _NEXT_QUESTION, _LAST_ANSWER = "Kwaz", "Zorv", "Kwiz", "Zurv"
_ARGUMENTS = {"kwoz": "Zarv"}
_SCHEMA = {"type": "object", "properties": {"kwoz": {"type": "string", "description": "-"}}}
_TOOL = {"name": "zirv", "description": "-", "parameters": {**_SCHEMA, "required": ["kwoz"]}}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}


def _turn(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _call(arguments: Any) -> Message:
    function = {"name": _TOOL["name"], "arguments": arguments}
    call = {"id": "call00001", "type": "function", "function": function}
    return _turn("assistant", "", tool_calls=[call])


_ASKED = [_turn("user", _QUESTION)]
_ANSWERED = [_turn("assistant", _ANSWER)]
_AGAIN = [_turn("user", _NEXT_QUESTION), _turn("assistant", _LAST_ANSWER)]


class Ending(NamedTuple):
    """How a template ends an assistant's turn, where that is not simply with its block."""

    deferred: str
    """An end of turn that is written after the block."""
    overhangs: tuple[str, ...]
    """Headers of the next turn that are written within it."""
    trained: str
    """What is trained after the last word."""
    between: str
    """All that stands between one answer and the next, a question included."""


def switches_of(options: Mapping[str, Any]) -> Switches:
    """The options that may change a header, such as `enable_thinking`."""
    return tuple(item for item in options.items() if isinstance(item[1], bool | int | str))


def with_blocks(
    renderer: Renderer, messages: Sequence[Message], options: Mapping[str, Any], whole: Rendering
) -> Rendering:
    """`whole` with its blocks, for the templates whose loops do not show them too."""
    if all(message["role"] != "assistant" for message in messages):
        return whole
    if not (whole.blocks and _loops_show_turns(renderer)):
        return _by_prefixes(renderer, messages, options, whole)
    for (earlier, (_, end)), (index, (start, _)) in pairwise(whole.blocks.items()):
        if index < earlier or start < end:
            raise unsure(index, "the template mixes it with another answer")
    return whole


@lru_cache(maxsize=16)
def _loops_show_turns(renderer: Renderer) -> bool:
    text, blocks, _ = renderer.render([*_ASKED, *_ANSWERED, *_AGAIN], {})
    first, last = (text[slice(*blocks.get(index, (0, 0)))] for index in (1, 3))
    return _ANSWER in first and _LAST_ANSWER in last and _NEXT_QUESTION not in first + last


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
    return Rendering(whole.text, blocks, whole.tagged)


def unsure(index: int, reason: str) -> TokenizationError:
    return TokenizationError(
        f"Cannot tell for sure what to train in turn {index + 1}: {reason}. Put "
        "{% generation %} tags around what the assistant says, or use another template."
    )


@lru_cache(maxsize=256)
def headers(renderer: Renderer, after_role: str | None, switches: Switches) -> tuple[str, ...]:
    """The ways in which an assistant's block may begin before its words, longest first."""
    options = dict(switches) | (_TOOLS if after_role in TOOL_ROLES else {})
    lead = _lead_in(renderer, after_role)
    alone = _probe(renderer, [*lead, *_ANSWERED], options)
    followed = _probe(renderer, [*lead, *_ANSWERED, *_AGAIN], options)
    # What only some turns have, such as an empty reasoning block, is the assistant's to say.
    fixed = _shared_start(*(_around(probe, len(lead), _ANSWER)[0] for probe in (alone, followed)))
    prompt = _generation_prompt(renderer, lead or _ASKED, options)
    if prompt and prompt in fixed:
        header = fixed[: fixed.rindex(prompt) + len(prompt)]
    else:
        header = fixed if prompt or fixed.strip() else ""
    # A prompt that goes further, and opens the reasoning, is not trained either.
    found = [header, header.rstrip(), *([prompt] if header and prompt[:1] == header[0] else [])]
    return tuple(sorted(set(found), key=len, reverse=True))


def _shared_start(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    shared = "".join(character for character, _ in pairs)
    # <think> and </think> share their first character by chance.
    return shared if one == other else re.sub(r"<[^<>\s]*\Z", "", shared)


def _lead_in(renderer: Renderer, role: str | None) -> list[Message]:
    if role is None:
        return []
    if role in TOOL_ROLES:
        arguments = json.dumps(_ARGUMENTS) if takes_json_text(renderer) else _ARGUMENTS
        result = _turn(role, "Kwuz", name=_TOOL["name"], tool_call_id="call00001")
        return [*_ASKED, _call(arguments), result]
    if role in SYSTEM_ROLES:
        return [_turn(role, _QUESTION)]
    return [*_ASKED, _turn(role, "Kwuz")] if role == "assistant" else _ASKED


def _generation_prompt(renderer: Renderer, lead: list[Message], options: Mapping[str, Any]) -> str:
    prompted = renderer.render(lead, options, prompt=True).text
    answered = _probe(renderer, [*lead, *_ANSWERED], options)
    block_start = answered.blocks[len(lead)][0]
    for before in (answered.text[:block_start], renderer.render(lead, options).text):
        if prompted.startswith(before):
            return prompted[len(before) :]
    return ""


@lru_cache(maxsize=256)
def ending(renderer: Renderer, switches: Switches) -> Ending:
    options = dict(switches)
    probe = _probe(renderer, [*_ASKED, *_ANSWERED, *_AGAIN], options)
    text, (_, first_end), (_, last_end) = probe.text, probe.blocks[1], probe.blocks[3]
    closing, last_closing = _around(probe, 1, _ANSWER)[1], _around(probe, 3, _LAST_ANSWER)[1]

    overhangs = []
    prompt = _generation_prompt(renderer, _ASKED, options)
    if prompt.strip() and last_closing.endswith(prompt) and not closing.endswith(prompt):
        overhangs.append(prompt)  # written after the last turn, whether asked for or not
    if text.startswith(_NEXT_QUESTION, first_end):  # its header, if any, came with the answer
        opening = text[: text.find(_QUESTION)]
        last_line = opening[opening.rstrip().rfind("\n") + 1 :]
        overhangs += [last_line] if last_line.strip() and closing.endswith(last_line) else []

    between = text.partition(_ANSWER)[2].partition(_LAST_ANSWER)[0]
    after = text[last_end:]
    deferred = "" if last_closing.strip() else after.removesuffix(prompt)
    trained = last_closing + deferred
    if probe.tagged:
        trained = text[: probe.tagged[-1][1]].partition(_LAST_ANSWER)[2]
    return Ending(deferred, tuple(overhangs), trained, between)


@lru_cache(maxsize=16)
def takes_json_text(renderer: Renderer) -> bool:
    """Whether a call's arguments may be JSON text, as OpenAI has them, and not be quoted again."""
    arguments = json.dumps(_ARGUMENTS, separators=(" , ", " : "))
    for blank in ("", None):
        with suppress(TokenizationError):
            call = _call(arguments) | {"content": blank}
            if arguments in renderer.render([*_ASKED, call], _TOOLS).text:
                return True
    return False


def _probe(renderer: Renderer, messages: list[Message], options: Mapping[str, Any]) -> Rendering:
    probe = with_blocks(renderer, messages, options, renderer.render(messages, options))
    for index, message in enumerate(messages):
        if message["content"] in (_ANSWER, _LAST_ANSWER):
            block = probe.text[slice(*probe.blocks.get(index, (0, 0)))]
            if block.count(message["content"]) != 1:
                raise unsure(index, "the template does not write an answer once, in its turn")
    return probe


def _around(probe: Rendering, index: int, word: str) -> tuple[str, str]:
    before, _, after = probe.text[slice(*probe.blocks[index])].partition(word)
    return before, after
