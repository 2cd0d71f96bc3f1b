"""A conversation that grows as a model samples it, for reinforcement learning."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from megatok.errors import TokenizationError
from megatok.tokenizer.chat.stops import last_marker
from megatok.tokenizer.core.decoding import Ids, as_id_list
from megatok.tokenizer.core.spans import Place
from megatok.tokenizer.templates.calls import function_of
from megatok.tokenizer.templates.encoder import ConversationEncoder
from megatok.tokenizer.templates.masks import Transcript
from megatok.tokenizer.templates.messages import (
    SYSTEM_ROLES,
    TOOL_ROLES,
    Message,
    Parts,
    checked_messages,
    untrained,
)
from megatok.tokenizer.templates.tool_styles import (
    ANSWER,
    ANSWERED,
    ASKED,
    example_call,
    tool_style,
)

_UNKNOWN_TOOL = "zyrvkwaz"  # a name that no conversation holds
_NUMBER = re.compile(r"\d+")


class Rollout:
    """`ids` only ever grows, and `mask` is true for just those that were sampled.

    What was sampled is never decoded and rendered again. To learn what follows it, the new turns
    are rendered after a short made-up exchange, so a step costs the same at any length. Only a
    template that numbers its turns, calls or images is given an outline of all earlier ones.
    """

    def __init__(
        self,
        encoder: ConversationEncoder,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        stop_ids: Sequence[int],
    ) -> None:
        self._encoder, self._options, self._stop_ids = encoder, options, stop_ids
        # Templates read switches, such as /no_think, from the system turn.
        self._system = [each for each in messages[:1] if each["role"] in SYSTEM_ROLES]
        self._outline, self._calls = untrained(messages), 0
        self._is_numbered: dict[frozenset[str], bool] = {}
        self.ids: list[int] = encoder.encode(encoder.prompt(messages, options)).ids.tolist()
        self.mask = [False] * len(self.ids)
        self._turn_start = len(self.ids)

    def add_sampled(self, ids: Ids) -> None:
        """Append a model's ids as they are. A turn may come in several calls."""
        sampled, size = as_id_list(ids), self._encoder.tokenizer.layout.padded_size
        if sampled and not 0 <= min(sampled) <= max(sampled) < size:
            raise TokenizationError(
                f"The sampled ids run from {min(sampled)} to {max(sampled)}, and the vocabulary "
                f"has {size}. Give the model's new ids, without labels or padding."
            )
        if self._repeats_prompt(sampled):
            raise TokenizationError(
                "The sampled ids begin with the rollout's own, as the output of generate does. "
                "Give only the new ids: those after the prompt."
            )
        if self._is_padded(sampled):
            raise TokenizationError(
                f"The sampled ids are filled up with the id {sampled[-1]} after their stop token, "
                "as a row of a batch is. Give them only up to and with that token."
            )
        self.ids += sampled
        self.mask += [True] * len(sampled)

    def add_messages(self, turns: Sequence[Mapping[str, Any]]) -> None:
        """Close the sampled turn, and append tool results or a user's turn, and the next prompt."""
        messages, sampled = checked_messages(turns), self.ids[self._turn_start :]
        if not sampled:
            raise TokenizationError(
                "The rollout ends with a generation prompt, which cannot be taken back. Call "
                "add_sampled first, or give all these turns in one call."
            )
        step, opening = self._step(messages, self._calls), [*self._system, ASKED]
        transcript = self._after_sampled(opening, step)
        if _UNKNOWN_TOOL in transcript.text:
            step = self._step(self._with_names(messages, sampled), self._calls)
            transcript = self._after_sampled(opening, step)
        if self._numbers(opening, step, transcript.text):
            transcript = self._after_sampled(self._outline, step)
        ids, is_closing, _, _ = self._encoder.encode(transcript, Place.LATER)
        added = ids[self._already_said(sampled, ids[is_closing].tolist()) :].tolist()
        self.ids += added
        self.mask += [False] * len(added)
        self._turn_start = len(self.ids)
        self._outline += untrained(step)
        self._calls += len(step[0].get("tool_calls", ()))

    def record(self) -> dict[str, Any]:
        """What `preprocess` takes: a copy of the ids and the mask."""
        return {"input_ids": list(self.ids), "mask": list(map(int, self.mask))}

    def _repeats_prompt(self, sampled: list[int]) -> bool:
        """Perhaps after padding on the left. A model may well echo a prompt of plain text."""
        if not 0 < len(self.ids) <= len(sampled):
            return False
        own = _run_length(self.ids) if sampled[0] == self.ids[0] else 0
        start = max(_run_length(sampled) - own, 0)
        is_repeated = sampled[start : start + len(self.ids)] == self.ids
        return is_repeated and not self._encoder.tokenizer.special_ids.isdisjoint(self.ids)

    def _is_padded(self, sampled: list[int]) -> bool:
        """Whether they end with a stop token and then a run of one id, which is no whitespace."""
        if len(sampled) < 2:
            return False
        tokenizer, run = self._encoder.tokenizer, _run_length(sampled[::-1])
        before = sampled[-run - 1 : -run] + sampled[-2:-1]  # the filler may be that token itself
        has_stopped = any(each in self._stop_ids or each == tokenizer.eod for each in before)
        return has_stopped and not tokenizer.detokenize(sampled[-1:]).isspace()

    def _step(self, messages: list[Message], earlier_calls: int) -> list[Message]:
        """`messages`, after a made-up turn of the assistant's that they can follow."""
        results = enumerate(takewhile(_is_result, messages), earlier_calls + 1)
        calls = [_call_for(result, number) for number, result in results]
        if not calls or tool_style(self._encoder.renderer).drops_calls:
            return [ANSWERED, *untrained(messages)]
        return [{"role": "assistant", "tool_calls": calls}, *untrained(messages)]

    def _numbers(self, opening: list[Message], step: list[Message], text: str) -> bool:
        """Whether such a step gets other numbers the second time. Each kind is tried once."""
        contents = (each["content"] for each in step if isinstance(each.get("content"), Parts))
        kind = frozenset(each["role"] for each in step).union(*(each.kinds for each in contents))
        if kind not in self._is_numbered:
            anonymous = [
                {k: v for k, v in each.items() if k != "tool_call_id"} for each in step[1:]
            ]
            earlier = self._step(anonymous, self._calls + len(step))
            again = text
            with suppress(TokenizationError):  # DeepSeek R1's gives a second turn of calls no mask
                again = self._after_sampled(opening + untrained(earlier), step).text
            self._is_numbered[kind] = _NUMBER.findall(again) != _NUMBER.findall(text)
        return self._is_numbered[kind]

    def _after_sampled(self, before: list[Message], step: list[Message]) -> Transcript:
        """The end of the step's first turn, marked as trained, then its others and the prompt."""
        whole = self._encoder.render(before + step, self._options, prompt=True, masks=True)
        if "tool_calls" not in step[0]:
            start, end = whole.trained[0][0], whole.trained[-1][1]
            return whole.after(whole.text.rindex(ANSWER, start, end) + len(ANSWER))
        for span in whole.trained:  # how a call is closed is the model's to say, up to its stop
            marker = last_marker(self._encoder, whole.text, span)
            if marker and self._encoder.tokenizer.token_id(marker) in self._stop_ids:
                rest = whole.after(whole.text.rindex(marker, *span))
                return rest._replace(trained=rest.trained[:1])
        return whole.after(whole.trained[-1][1])

    def _already_said(self, sampled: list[int], closing: list[int]) -> int:
        """How many ids of the template's end of turn the model has said, or replaced by its own."""
        tokenizer, end = self._encoder.tokenizer, len(sampled)
        while end and sampled[end - 1] not in self._stop_ids:
            if tokenizer.detokenize(sampled[end - 1 : end]).strip():
                break
            end -= 1
        if not end or sampled[end - 1] not in self._stop_ids:
            return _overlap(sampled, closing)
        place = next((at for at, each in enumerate(closing) if each in self._stop_ids), None)
        if place is None:  # the template has no end of turn, and the model said eod
            return len(closing)
        if self._encoder.role_markers and closing[place] != sampled[end - 1]:
            return place  # the model expected another role to speak next
        return place + 1 + _overlap(sampled[end:], closing[place + 1 :])

    def _with_names(self, messages: list[Message], sampled: list[int]) -> list[Message]:
        """For a template that writes which tool a result is from: those that were called."""
        tools = {function_of(each)["name"] for each in self._options.get("tools") or ()}
        words = re.findall(r"[\w-]+", self._encoder.tokenizer.detokenize(sampled))
        named = [word for word in words if word in tools]
        results = list(takewhile(_is_result, messages))
        times = max(len(named) // len(results), 1)  # a template may name each call twice
        called = named[:1] * len(results) if len(set(named)) == 1 else named[::times]
        is_clear = len(set(named)) == 1 or named == [name for name in called for _ in range(times)]
        if not is_clear or len(called) != len(results):
            raise TokenizationError(
                "The chat template writes which tool a result is from, and the sampled turn does "
                "not make that clear. Give each result a name."
            )
        given = [{"name": name} | each for name, each in zip(called, results, strict=True)]
        return given + messages[len(results) :]


def _is_result(message: Message) -> bool:
    return message["role"] in TOOL_ROLES


def _call_for(result: Message, number: int) -> dict[str, Any]:
    call = example_call(number, result.get("name", _UNKNOWN_TOOL))
    return call | {"id": result["tool_call_id"]} if "tool_call_id" in result else call


def _run_length(ids: list[int]) -> int:
    """How many ids at the start are the same."""
    return next((at for at, each in enumerate(ids) if each != ids[0]), len(ids))


def _overlap(before: list[int], after: list[int]) -> int:
    """The most ids that both end `before` and start `after`."""
    return next((size for size in range(len(after), 0, -1) if before[-size:] == after[:size]), 0)
