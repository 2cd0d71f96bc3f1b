"""From a rendering to the characters that are trained, and from those to tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding
from megatok.tokenizer.templates import frames
from megatok.tokenizer.templates.messages import Message
from megatok.tokenizer.templates.template import Renderer, Rendering

_START, _END = itemgetter(0), itemgetter(1)


def trained_spans(
    renderer: Renderer,
    messages: Sequence[Message],
    options: Mapping[str, Any],
    rendering: Rendering,
    turns: Sequence[int],
    *,
    prompt: bool,
) -> list[Span]:
    """What the assistant says in `turns`, each up to and including its end."""
    text, blocks, tagged = rendering
    if tagged:
        return _tagged_in(turns, rendering)
    last = len(messages) - 1
    if prompt and last in blocks:  # some templates write the prompt within their loop
        plain = renderer.render(messages, options)
        if last in plain.blocks and text.startswith(plain.text[: plain.blocks[last][1]]):
            blocks = {**blocks, last: plain.blocks[last]}

    switches = frames.switches_of(options)
    deferred, overhangs, _, _ = frames.ending(renderer, switches)
    spans = []
    for index in turns:
        if index not in blocks:  # an empty turn that the template passes over
            continue
        start, end = blocks[index]
        after_role = messages[index - 1]["role"] if index else None
        for header in frames.headers(renderer, after_role, switches):
            if text.startswith(header, start, end):
                break
        else:
            raise frames.unsure(index, f"it starts {text[start : start + 40]!r}, not {header!r}")
        for overhang in overhangs:
            end -= len(overhang) if text.endswith(overhang, start, end) else 0
        if deferred and text.startswith(deferred, end):
            end += len(deferred)
        spans.append((start + len(header), end))
    return spans


def _tagged_in(turns: Sequence[int], rendering: Rendering) -> list[Span]:
    """A span between generation tags belongs to the last answer that began before it."""
    answers, wanted = list(rendering.blocks), set(turns)
    starts = [start for start, _ in rendering.blocks.values()]
    places = ((span, bisect_right(starts, span[0])) for span in rendering.tagged)
    return [span for span, place in places if place and answers[place - 1] in wanted]


def tokens_over(span: Span, text: str, encoding: Encoding, special_ids: frozenset[int]) -> Span:
    """The run of tokens that touch `span`: a token that straddles its edge counts."""
    (start, end), (ids, spans) = span, encoding
    if start >= end:
        return 0, 0
    first, stop = bisect_right(spans, start, key=_END), bisect_left(spans, end, key=_START)
    # A header's token that has merely swallowed the space beside it stays a header.
    if first < stop and ids[first] in special_ids and spans[first][0] < start:
        first += text[start : spans[first][1]].isspace()
    if first < stop and ids[stop - 1] in special_ids and spans[stop - 1][1] > end:
        stop -= text[spans[stop - 1][0] : end].isspace()
    return first, stop
