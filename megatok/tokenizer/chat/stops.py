"""The tokens with which a template ends what an assistant says, learnt from small examples."""

from collections.abc import Mapping
from typing import Any

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates import probes
from megatok.tokenizer.templates.encoder import ConversationEncoder
from megatok.tokenizer.templates.messages import Message
from megatok.tokenizer.templates.tool_styles import (
    ANSWER,
    ANSWERED,
    ASKED,
    NAME,
    TOOL_OPTIONS,
    VALUE,
    example_call,
)


def stop_tokens(encoder: ConversationEncoder, for_tools: ConversationEncoder) -> list[str]:
    """Those that end a last answer, an earlier one, and a turn of calls, in that order.

    A token that also stands inside a turn is none. gpt-oss ends an earlier answer with the one
    that follows its reasoning.
    """
    last_answer = _trained_markers(encoder, [ASKED, ANSWERED], {}, ANSWER)
    earlier_answer = _trained_markers(encoder, [ASKED, ANSWERED, ASKED], {}, ANSWER)
    reasoned = _trained_markers(encoder, [ASKED, ANSWERED | probes.REASONING], {}, ANSWER)
    one_call, two_calls = (
        _trained_markers(for_tools, [ASKED, _calling(count)], TOOL_OPTIONS, VALUE)
        for count in (1, 2)
    )
    examples = (last_answer, earlier_answer, reasoned, one_call, two_calls)
    inside = {marker for inner, _ in examples for marker in inner}
    return list(dict.fromkeys(last for _, last in examples if last and last not in inside))


def last_marker(encoder: ConversationEncoder, text: str, span: Span) -> str:
    """The token that a stretch of text ends with, but for whitespace, if it is a marker."""
    said = text[slice(*span)].rstrip()
    found = list(encoder.tokenizer.marker_search.find(said))
    return said[found[-1][0] :] if found and found[-1][1] == len(said) else ""


def _calling(count: int) -> Message:
    return {"role": "assistant", "tool_calls": [example_call(n + 1, NAME) for n in range(count)]}


def _trained_markers(
    encoder: ConversationEncoder, messages: list[Message], options: Mapping[str, Any], word: str
) -> tuple[list[str], str]:
    """The markers that are trained before the last `word`, and the one that ends the turn."""
    try:
        text, _, trained, _, _ = encoder.render(messages, options, prompt=False, masks=True)
    except TokenizationError:  # not every template takes reasoning or calls
        return [], ""
    if not trained:
        return [], ""
    inner = text[trained[0][0] : trained[-1][1]].rpartition(word)[0]
    markers = [inner[start:end] for start, end in encoder.tokenizer.marker_search.find(inner)]
    return markers, last_marker(encoder, text, trained[-1])
