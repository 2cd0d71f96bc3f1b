"""The images and videos of a conversation's record: their paths, and where they go."""

from collections import Counter
from typing import Any

from megatok.data.records.stored_values import parsed, take
from megatok.tokenizer.templates.messages import MEDIA_PARTS, Message, Parts

IMAGES_PUT_FIRST = "records without placeholders, whose images or videos go before the question"

Paths = dict[str, list[str | None]]
"""Under `image` and `video`: a path for each, where it has one."""


def take_paths(fields: dict[str, Any]) -> Paths:
    paths = {}
    for kind in MEDIA_PARTS:
        listed = take(fields, f"{kind}s", kind)
        if isinstance(listed, str) and listed.startswith("["):
            listed = parsed(listed)
        if listed is not None and listed != "":
            paths[kind] = list(map(_path, listed if isinstance(listed, list) else [listed]))
    return paths


def paths_in_parts(messages: list[Message], kind: str) -> list[str | None]:
    contents = (each["content"] for each in messages if isinstance(each.get("content"), Parts))
    pairs = (pair for parts in contents for pair in zip(parts.kinds, parts.given, strict=True))
    return [_path(part) for its_kind, part in pairs if its_kind == kind]


def _path(value: Any) -> str | None:
    """Where a picture is, from a string, a typed part or a cell of `datasets`' Image column."""
    if isinstance(value, dict):
        keys = ("path", "url", "image", "image_url", "video", "video_url")
        return next(filter(None, (_path(value.get(key)) for key in keys)), None)
    return value if isinstance(value, str) and not value.startswith("data:") else None


def with_placeholders(messages: list[Message], media: Paths, notes: Counter[str]) -> list[Message]:
    """If no turn says where the images go, they open the first question, as in TRL."""
    contents = [each.get("content") for each in messages]
    missing = [
        kind
        for kind, paths in media.items()
        if not paths_in_parts(messages, kind)
        and not any(isinstance(text, str) and f"<{kind}>" in text for text in contents)
        for _ in paths
    ]
    first = next((index for index, each in enumerate(messages) if each["role"] == "user"), None)
    if not missing or first is None:
        return messages
    notes[IMAGES_PUT_FIRST] = 1
    content = messages[first].get("content")
    if isinstance(content, Parts):
        texts, given = [""] * len(missing), [{"type": kind} for kind in missing]
        content = Parts(texts + content.texts, missing + content.kinds, [*given, *content.given])
    elif isinstance(content, str):
        content = "".join(f"<{kind}>" for kind in missing) + content
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]
