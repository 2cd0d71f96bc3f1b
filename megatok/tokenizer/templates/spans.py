"""From a rendering to the characters that are trained."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates import probes
from megatok.tokenizer.templates.messages import Message
from megatok.tokenizer.templates.renderers import Renderer, Rendering

PROMPT_DIFFERS = "turns trained after another prompt than a server gives"
EARLIER_PROMPT_DIFFERS = f"{PROMPT_DIFFERS}, which --split-turns mends"


def trained_spans(
    renderer: Renderer,
    messages: Sequence[Message],
    options: Mapping[str, Any],
    rendering: Rendering,
    turns: Sequence[int],
    *,
    prompt: bool,
    role_markers: Mapping[str, str],
) -> tuple[list[Span], str]:
    """What the assistant says in `turns`, each up to and including its end, and text to append.

    `role_markers` end the turns of a template that has no end of its own. No marker follows the
    last turn, so the one that would is appended: otherwise a model would not learn to stop.
    """
    text, blocks = rendering.text, rendering.blocks
    if rendering.tagged:
        return _tagged_in(turns, rendering), ""
    last = len(messages) - 1
    if prompt and last in blocks:  # some templates write the prompt within their loop
        plain = renderer.render(messages, options)
        if last in plain.blocks and text.startswith(plain.text[: plain.blocks[last][1]]):
            blocks = {**blocks, last: plain.blocks[last]}

    switches = probes.switches_of(options)
    after_block, next_headers, _, _ = probes.ending(renderer, switches)
    spans, appended = [], ""
    for index in turns:
        if index not in blocks:  # an empty turn that the template passes over
            continue
        start, end = blocks[index]
        after_role = messages[index - 1]["role"] if index else None
        for header in probes.headers(renderer, after_role, switches):
            if text.startswith(header, start, end):
                break
        else:
            raise probes.unsure(index, f"it starts {text[start : start + 40]!r}, not {header!r}")
        start += len(header)
        for next_header in next_headers:
            if text.endswith(next_header, start, end):
                end -= len(next_header)
        if after_block and text.startswith(after_block, end):
            end += len(after_block)

        if role_markers and index == last and end == len(text):
            appended = role_markers.get("tool" if "tool_calls" in messages[index] else "user", "")
            end += len(appended)
        elif role_markers and index < last and messages[index + 1]["role"] != "assistant":
            end += len(next((m for m in role_markers.values() if text.startswith(m, end)), ""))

        if results := rendering.inner_results.get(index):
            spans += [(start, results[0]), (results[1], end)]
        else:
            spans.append((start, end))
    return spans, appended


def unserved_turns(
    renderer: Renderer,
    messages: Sequence[Message],
    options: Mapping[str, Any],
    rendering: Rendering,
    turns: Sequence[int],
) -> Iterator[str]:
    """A note for each of `turns` that does not open with the generation prompt."""
    switches, differing = probes.switches_of(options), []
    prompt = None
    for index in turns:
        if index and index in rendering.blocks and messages[index - 1]["role"] == "user":
            prompt = prompt or probes.question_prompt(renderer, switches)
            start = rendering.blocks[index][0]
            if rendering.text.find(prompt, max(start - len(prompt), 0), start + len(prompt)) < 0:
                differing.append(index)
    last = len(messages) - 1
    for index in differing:
        is_mended = index < last and probes.last_answer_follows_prompt(renderer, switches)
        yield EARLIER_PROMPT_DIFFERS if is_mended else PROMPT_DIFFERS


def _tagged_in(turns: Sequence[int], rendering: Rendering) -> list[Span]:
    """A span between generation tags belongs to the last answer that began before it."""
    answers, wanted = list(rendering.blocks), set(turns)
    starts = [start for start, _ in rendering.blocks.values()]
    places = ((span, bisect_right(starts, span[0])) for span in rendering.tagged)
    return [span for span, place in places if place and answers[place - 1] in wanted]
