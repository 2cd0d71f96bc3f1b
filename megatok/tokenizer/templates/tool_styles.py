"""Handing tool calls, their results and their definitions to a template in the style it wants.

Templates disagree on these, and one that gets another style mostly writes nonsense without failing.
So we learn the style by rendering a small conversation in each.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import count, product
from typing import Any, Literal, NamedTuple

from megatok.errors import TokenizationError
from megatok.tokenizer.templates.calls import (
    Call,
    calls_in,
    function_of,
    with_function,
    wrapped_tool,
)
from megatok.tokenizer.templates.messages import SYSTEM_ROLES, TOOL_ROLES, Message, Parts
from megatok.tokenizer.templates.renderers import Renderer

MATCHED_BY_ORDER = "tool results without an id, matched to the calls by their order"

TOOL_FIELDS = ("tools", "functions")
_RESULT_TAG = "<tool_response>"
_TAGGED_RESULT = re.compile(
    r"<tool_response>((?:(?!</?tool_response>).)*)</tool_response>", re.DOTALL
)

# Words that no template holds.
QUESTION, ANSWER, RESULT = "Kwaz", "Zorv", "Kwuz"
NAME, _OTHER_NAME, VALUE = "zirv", "zerv", "Zarv"
_ARGUMENTS = {"kwoz": VALUE}
_SCHEMA = {"type": "object", "properties": {"kwoz": {"type": "string", "description": "-"}}}
_FUNCTION = {"name": NAME, "description": "-", "parameters": {**_SCHEMA, "required": ["kwoz"]}}
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
TOOL_OPTIONS = {"tools": [wrapped_tool(_FUNCTION)]}


class CallStyle(NamedTuple):
    blank: Message
    """What stands for the content of a turn that only calls: nothing, "" or None."""
    is_flat: bool
    """Whether name and arguments lie in the call itself, and not under `function`."""
    arguments: Literal["object", "text", "either"]


class ToolStyle:
    """What one template wants. Each answer is found when a conversation first needs it."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def adapt(self, messages: list[Message], notes: Counter[str]) -> None:
        """Put checked messages into the template's style, in place."""
        uses_tools = has_results = False
        for number, message in enumerate(messages, 1):
            if message["role"] == "developer" and not self._writes_developer:
                message["role"] = "system"
            if message["role"] in TOOL_ROLES:
                self._adapt_result(message)
                has_results = True
            elif len(message) > 2 or "content" not in message:
                try:
                    self._adapt_calls(message)
                except TokenizationError as error:
                    raise TokenizationError(f"Turn {number}: {error}") from None
                uses_tools = uses_tools or "tool_calls" in message
        if has_results and self._tags_results:
            messages[:] = [each for message in messages for each in _untagged(message)]
        if uses_tools and self._needs_ids and (matched := _link(messages)):
            notes[MATCHED_BY_ORDER] += matched

    def tools(self, tools: Any) -> Any:
        if not isinstance(tools, list | tuple) or self._takes_bare_tools:
            return tools
        return list(map(wrapped_tool, tools))

    def take_tools(self, first: Message) -> Any:
        """Remove and give a system turn's definitions, unless the template reads them there."""
        for name in TOOL_FIELDS if first["role"] in SYSTEM_ROLES else ():
            if first.get(name) and name not in self._system_fields:
                tools = first.pop(name)
                try:
                    return list(
                        map(wrapped_tool, json.loads(tools) if isinstance(tools, str) else tools)
                    )
                except (ValueError, TypeError, RecursionError):
                    raise TokenizationError(
                        f"The system turn's {name} are {tools!r:.60}. Give a list."
                    ) from None
        return None

    def example(self, role: str = "tool", *, calls: int = 1, text: str = "") -> list[Message]:
        """A question, a turn of calls and their results, in the template's style."""
        messages = _example(role, calls=calls, text=text)
        self._adapt_calls(messages[1])
        for result in messages[2:]:
            self._adapt_result(result)
        return messages

    def _adapt_calls(self, message: Message) -> None:
        if "function_calls" in message and "tool_calls" not in message:
            is_text = isinstance(message["function_calls"], str)
            if not (is_text and self._writes_function_calls):
                message["tool_calls"] = calls_in(message.pop("function_calls"))
        if "tool_calls" not in message:
            message.setdefault("content", "")
            return
        style = self._call_style
        message["tool_calls"] = [_in_style(call, style) for call in message["tool_calls"]]
        if message.get("content", "") in ("", Parts([""], [], [])):
            message.pop("content", None)
            message |= style.blank

    def _adapt_result(self, message: Message) -> None:
        shown = self._result_roles
        if shown and message["role"] not in shown:
            message["role"] = shown[0]
        content = message.get("content", "")
        if not isinstance(content, str | Parts) and not self._takes_object_results:
            message["content"] = _json_text(content)

    @cached_property
    def _call_style(self) -> CallStyle:
        blanks: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})
        spaced = json.dumps(_ARGUMENTS, separators=(" , ", " : "))
        for is_flat, blank in product((False, True), blanks):
            style = CallStyle(blank, is_flat, "either")
            of_object, of_text, of_spaced = (
                self._call_text(style, each)
                for each in (_ARGUMENTS, json.dumps(_ARGUMENTS), spaced)
            )
            with_text = self._call_text(style._replace(blank=blanks[1]), _ARGUMENTS)
            if of_object and with_text.startswith(of_object) and with_text != of_object:
                continue  # it writes the end of the turn only together with content
            takes_object = VALUE in of_object and repr(_ARGUMENTS) not in of_object
            if spaced not in of_spaced:
                if takes_object:
                    return style._replace(arguments="object")
            elif not takes_object:
                return style._replace(arguments="text")
            else:  # some paste the text in where an object would get a syntax of their own
                return style if of_object == of_text else style._replace(arguments="object")
        return CallStyle(blanks[1], False, "either")  # it writes no calls, as the audit will say

    def _call_text(self, style: CallStyle, arguments: Any) -> str:
        call = _in_style(_call(NAME, 1, arguments), style)
        return self._text([ASKED, {"role": "assistant", **style.blank, "tool_calls": [call]}])

    @cached_property
    def _writes_function_calls(self) -> bool:
        turn = {"role": "assistant", "content": "", "function_calls": VALUE}
        return VALUE in self._text([ASKED, turn])

    @cached_property
    def _result_roles(self) -> list[str]:
        return [role for role in TOOL_ROLES if RESULT in self._result_text(role, RESULT)]

    @cached_property
    def _tags_results(self) -> bool:
        text = self._result_text(next(iter(self._result_roles), "tool"), RESULT)
        return text.partition(RESULT)[0].rstrip().endswith(_RESULT_TAG)

    @cached_property
    def _writes_developer(self) -> bool:
        return RESULT in self._text([{"role": "developer", "content": RESULT}, ASKED], {})

    @cached_property
    def _takes_object_results(self) -> bool:
        text = self._result_text(next(iter(self._result_roles), "tool"), _ARGUMENTS)
        return text.count(VALUE) > self._result_text("tool", "-").count(VALUE) and (
            repr(_ARGUMENTS) not in text
        )

    def _result_text(self, role: str, content: Any) -> str:
        question, call, result = _example(role)
        self._adapt_calls(call)
        return self._text([question, call, result | {"content": content}])

    @cached_property
    def _needs_ids(self) -> bool:
        """Whether it fails on calls without ids, or looks up a result's name by them."""
        for calls in (2, 1):
            messages = self.example(calls=calls)
            if with_ids := self._text(messages):
                for call in messages[1]["tool_calls"]:
                    del call["id"]
                for result in messages[2:]:
                    del result["tool_call_id"], result["name"]
                without = self._text(messages)
                return not without or (without != with_ids and _call_id(1) not in with_ids)
        return False

    @cached_property
    def writes_tools(self) -> bool:
        return NAME in self._text([ASKED])

    @cached_property
    def drops_calls(self) -> bool:
        """Such a template may still write results. Its model spells a call in its answer."""
        text = self._text(self.example())
        return bool(text) and VALUE not in text

    @cached_property
    def _system_fields(self) -> set[str]:
        """Which of `TOOL_FIELDS` it reads in a system turn."""
        turn = {"role": "system", "content": RESULT}
        return {
            each for each in TOOL_FIELDS if NAME in self._text([turn | {each: NAME}, ASKED], {})
        }

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return not self.writes_tools or NAME in self._text([ASKED], {"tools": [_FUNCTION]})

    def _text(self, messages: list[Message], options: Mapping[str, Any] = TOOL_OPTIONS) -> str:
        try:
            return self._renderer.render(messages, options).text
        except TokenizationError:
            return ""


tool_style = lru_cache(maxsize=16)(ToolStyle)


def _in_style(call: Call, style: CallStyle) -> Call:
    arguments = call["function"]["arguments"]
    if style.arguments == "text" and not isinstance(arguments, str):
        call = with_function(call, arguments=_json_text(arguments))
    elif style.arguments == "object" and isinstance(arguments, str):
        try:
            call = with_function(call, arguments=json.loads(arguments.strip() or "{}"))
        except (ValueError, RecursionError):
            raise TokenizationError(
                f"The arguments {arguments!r:.60} are not JSON, and the chat template needs an "
                "object. Mend them."
            ) from None
    if style.is_flat:
        outer = {key: value for key, value in call.items() if key != "function"}
        return {**outer, **call["function"]}
    return call


def _untagged(message: Message) -> list[Message]:
    """Hermes' data holds the results of a turn's calls in one text, each within tags."""
    content = message.get("content")
    if message["role"] not in TOOL_ROLES or not isinstance(content, str):
        return [message]
    pieces = _TAGGED_RESULT.split(content)
    if len(pieces) == 1 or "".join(pieces[::2]).strip():
        return [message]
    return [message | {"content": result.strip("\n")} for result in pieces[1::2]]


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise TokenizationError(f"{value!r:.60} is no JSON value. Give JSON values.") from None


def _link(messages: list[Message]) -> int:
    """Give each call an id, and each result that names no call the next one. Counts the latter."""
    numbers, matched = count(1), 0
    waiting: Iterator[Call] = iter(())
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                call.setdefault("id", _call_id(next(numbers)))
            waiting = iter(calls)
        elif message["role"] in TOOL_ROLES:
            answered = next(waiting, None)
            if answered and "tool_call_id" not in message:
                name = function_of(answered)["name"]
                if message.setdefault("name", name) != name:
                    raise TokenizationError(
                        f"A result of {message['name']!r:.40} stands where that of {name!r:.40} "
                        "is due. Give each result a tool_call_id, or put them in order."
                    )
                message["tool_call_id"] = answered["id"]
                matched += 1
    return matched


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates want nine letters and digits


def _call(name: str, number: int, arguments: Any) -> Call:
    function = {"name": name, "arguments": arguments}
    return {"id": _call_id(number), "type": "function", "function": function}


def example_call(number: int, name: str) -> Call:
    return _call(name, number, _ARGUMENTS)


def _example(role: str, *, calls: int = 1, text: str = "") -> list[Message]:
    names = list(enumerate((NAME, _OTHER_NAME)[:calls], 1))
    made = [example_call(number, name) for number, name in names]
    results = [
        {"role": role, "content": RESULT, "name": name, "tool_call_id": _call_id(number)}
        for number, name in names
    ]
    return [dict(ASKED), {"role": "assistant", "content": text, "tool_calls": made}, *results]
