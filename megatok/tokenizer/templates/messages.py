"""Checking a conversation, and copying it into one form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatok.errors import TokenizationError
from megatok.tokenizer.templates.blocks import openai_turns
from megatok.tokenizer.templates.calls import calls_in

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "observation", "environment")
REASONING_MARKERS = ("<think>", "</think>")
MEDIA_PARTS = {
    "image": ("image", "image_url", "input_image"),
    "video": ("video", "video_url", "input_video"),
}
_ROLES = dict.fromkeys((*SYSTEM_ROLES, "user", "assistant", *TOOL_ROLES))
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KINDS = {part: kind for kind, parts in MEDIA_PARTS.items() for part in parts}
# How OpenAI, Axolotl, ms-swift, slime and torchtune say whether a turn is trained.
_TRAIN_FLAGS = frozenset(
    (
        *("train", "training", "trainable", "weight", "masked"),
        *("loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
    )
)
TURN_FIELDS = frozenset(("role", "content", "train", "tool_calls", *_REASONING_KEYS))
_RESULT_FIELDS = TURN_FIELDS | {"name", "tool_call_id"}  # they only say which call is answered


class Parts(NamedTuple):
    """Content given as typed parts: its texts, with an image or a video between each two."""

    texts: list[str]
    kinds: list[str]
    given: Sequence[Mapping[str, Any]] = ()
    """The part of each image or video, which may say where it lies."""


class MediaContent(list[dict[str, str]]):
    """Typed parts as a vision template takes them."""


def checked_messages(conversation: object) -> list[Message]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise TokenizationError(
            f"Expected a conversation, but found {conversation!r:.60}. Give a list of one or more "
            "messages, such as [{'role': 'user', 'content': 'Hello'}]."
        )
    messages: list[Message] = []
    try:
        for turn in conversation:
            messages += [dict(turn)] if is_plain(turn) else map(checked_turn, openai_turns(turn))
    except TokenizationError as error:
        raise TokenizationError(f"Turn {len(messages) + 1}: {error}") from None
    return messages


def _with_train_flag(message: Message) -> Message:
    """`message` with `train` in place of the other ways to say so."""
    if _TRAIN_FLAGS.isdisjoint(message):
        return message
    said = set()
    for key in sorted(_TRAIN_FLAGS.intersection(message)):
        if message[key] not in (0, 1):
            raise TokenizationError(
                f"{key} is {message[key]!r:.40}, and a mask takes only 0 or 1. Give a boolean."
            )
        said.add(not message[key] if key == "masked" else bool(message[key]))
    if len(said) > 1:
        names = " and ".join(sorted(_TRAIN_FLAGS.intersection(message)))
        raise TokenizationError(f"{names} disagree on whether to train it. Keep one of them.")
    return {k: v for k, v in message.items() if k not in _TRAIN_FLAGS} | {"train": said.pop()}


def untrained(messages: Sequence[Message]) -> list[Message]:
    return [each | {"train": False} if each["role"] == "assistant" else each for each in messages]


def text_of(message: Message) -> Any:
    """Its content, with typed parts as the string that says the same."""
    content = message.get("content") or ""
    if not isinstance(content, Parts):
        return content
    tags = ["", *(f"<{kind}>" for kind in content.kinds)]
    return "".join(tag + text for tag, text in zip(tags, content.texts, strict=True))


def other_fields(message: Message) -> set[str]:
    """The fields that mean nothing to us. A template may read them."""
    return message.keys() - (_RESULT_FIELDS if message["role"] in TOOL_ROLES else TURN_FIELDS)


def is_plain(turn: Any) -> bool:
    """Whether it needs no checking and no change, as by far the most turns do."""
    is_text = type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str
    return is_text and turn.get("role") in ("user", "assistant", "system", "tool")


def checked_turn(turn: Any) -> Message:
    """Without null fields. Its content is a string or `Parts`, or a tool's JSON value."""
    if not isinstance(turn, dict | Mapping) or not isinstance(turn.get("role"), str):
        raise TokenizationError(f"{turn!r:.60} is no message. Give it a role and content.")
    message = _with_train_flag({key: value for key, value in turn.items() if value is not None})
    role = message["role"] = message["role"].lower()
    if role not in _ROLES:
        raise TokenizationError(f"The role {role!r:.40} is unknown. Use {', '.join(_ROLES)}.")

    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = calls_in(calls)
    for key in ("function_call", "function_calls"):
        if not message.get(key):
            message.pop(key, None)
    has_calls = "tool_calls" in message or "function_calls" in message
    if has_calls and role != "assistant":
        raise TokenizationError(f"A {role} turn has tool_calls. Move them to an assistant turn.")
    for key in _REASONING_KEYS:
        if key in message:  # templates differ in the name that they read
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
            break

    content = message.get("content")
    if content is None:
        if not has_calls and "reasoning_content" not in message:
            raise TokenizationError("It has no content. Give a string, if only ''.")
    elif isinstance(content, str):
        pass
    elif isinstance(content, list | tuple) and (role not in TOOL_ROLES or _are_parts(content)):
        message["content"] = _parts(content)
    elif role not in TOOL_ROLES:
        raise TokenizationError(
            f"The content {content!r:.60} is no text. Give a string or a list of parts."
        )
    return message


def _are_parts(content: Sequence[Any]) -> bool:
    kinds = (*_TEXT_PARTS, *_MEDIA_KINDS)
    return bool(content) and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)


def _parts(content: Sequence[Any]) -> Parts:
    texts: list[list[str]] = [[]]
    kinds, given = [], []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, Mapping) else ""
        if kind in _MEDIA_KINDS:
            kinds.append(_MEDIA_KINDS[kind])
            given.append(part)
            texts.append([])
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts[-1].append(part["text"])
        else:
            raise TokenizationError(
                f"The part {part!r:.60} is unknown. Give {{'type': 'text', 'text': ...}}, "
                "{'type': 'image'} or {'type': 'video'}."
            )
    return Parts(list(map("".join, texts)), kinds, given)
