"""Images and videos: the markup that a template has for them, and the positions that they take."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from megatok.errors import TokenizationError
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.templates.messages import MediaContent, Parts
from megatok.tokenizer.templates.probes import TAG
from megatok.tokenizer.templates.renderers import Renderer
from megatok.tokenizer.templates.sample import Sample
from megatok.tokenizer.templates.tool_styles import QUESTION

MAX_IMAGE_POSITIONS = 1 << 24

_BRACKET = re.compile("start|begin|end|^</")


class Markup(NamedTuple):
    """How an image or a video is written."""

    placeholder: str
    """The token whose positions a model fills with features."""
    before: str = ""
    after: str = ""
    is_templates: bool = False
    """Whether the template writes it, given a typed part. If not, we put it into the text."""
    ends_line: bool = False


class Medium(NamedTuple):
    """An image or a video in a text."""

    kind: str
    placeholder_id: int
    span: Span
    """With the tags around the placeholder."""


@lru_cache(maxsize=32)
def template_markup(renderer: Renderer, kind: str) -> Markup | None:
    """What the template writes for a part of this kind, if that is any token."""
    text = {"type": "text", "text": QUESTION}
    try:
        without, with_one = (
            renderer.render([{"role": "user", "content": content}], {}).text
            for content in ([text], [{"type": kind}, text])
        )
    except TokenizationError:
        return None
    known = set(TAG.findall(without))
    added = [tag for tag in TAG.findall(with_one) if tag not in known]
    candidates = [tag for tag in added if f"</{tag[1:]}" not in added]
    if len(candidates) > 1:
        candidates = [tag for tag in candidates if not _BRACKET.search(tag.lower())]
    if not candidates or candidates[-1].startswith("</"):
        return None
    place = added.index(candidates[-1])
    before, after = "".join(added[:place]), "".join(added[place + 1 :])
    ends_line = f"{added[-1]}\n" in with_one
    return Markup(added[place], before, after, is_templates=True, ends_line=ends_line)


def split_at_tags(text: str, markups: Mapping[str, Markup]) -> Parts:
    """LLaVA's way to place an image, `<image>` in the text, as parts."""
    pieces = re.split(f"<({'|'.join(markups)})>", text)
    texts, kinds = pieces[::2], pieces[1::2]
    for number, kind in enumerate(kinds, 1):
        if markups[kind].ends_line:  # the customary line break is the template's to write
            texts[number] = texts[number].removeprefix("\n")
    return Parts(texts, kinds)


def content_for(parts: Parts, markups: Mapping[str, Markup]) -> str | MediaContent:
    """Typed parts where the template has its own markup, and otherwise text."""
    content, text = MediaContent(), parts.texts[0]
    for kind, following in zip(parts.kinds, parts.texts[1:], strict=True):
        markup = markups[kind]
        if markup.is_templates:
            content += [{"type": "text", "text": text}] if text else []
            content.append({"type": kind})
            text = following
        else:
            text += markup.before + markup.placeholder + markup.after + following
    if content and text:
        content.append({"type": "text", "text": text})
    return content or text


def media_in(
    text: str, markups: Mapping[str, Markup], given: Counter[str], ids: Mapping[str, int]
) -> list[Medium]:
    """The placeholders in a rendering, in order. `given` counts what the template was handed."""
    found = []
    for kind, (placeholder, before, after, is_templates, _) in markups.items():
        if is_templates and not given[kind]:
            continue  # any placeholder is from a text that was rendered before it came to us
        spans = [each.span() for each in re.finditer(re.escape(placeholder), text)]
        if is_templates and len(spans) != given[kind]:
            raise TokenizationError(
                f"The chat template writes {len(spans)} {placeholder} for {given[kind]} {kind}(s). "
                f"Put each {kind} into a user turn, and leave {placeholder} to the template."
            )
        for start, end in spans:
            first = start - len(before) if text.endswith(before, 0, start) else start
            last = end + len(after) if text.startswith(after, end) else end
            found.append(Medium(kind, ids[placeholder], (first, last)))
    return sorted(found, key=lambda medium: medium.span)


def check_count(media: Sequence[Medium], kind: str, listed: int | None) -> None:
    found = sum(medium.kind == kind for medium in media)
    if listed not in (None, found):
        raise TokenizationError(
            f"The conversation has {found} <{kind}> placeholder(s) for {listed} {kind}(s). "
            f"Give one placeholder for each {kind}."
        )


def sizes_of(media: Sequence[Medium], image_tokens: Any) -> list[int]:
    """The positions that each of `media` takes."""
    is_each = isinstance(image_tokens, list | tuple | np.ndarray)
    if not (media or is_each):
        return []
    sizes: list[Any] = list(image_tokens) if is_each else [image_tokens] * len(media)
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in sizes) or (
        sum(map(int, sizes)) > MAX_IMAGE_POSITIONS
    ):
        raise TokenizationError(
            f"image_tokens is {image_tokens!r:.60}. Give whole numbers from 1, which come to at "
            f"most {MAX_IMAGE_POSITIONS:,} in a conversation."
        )
    if len(sizes) != len(media):
        raise TokenizationError(
            f"The conversation has {len(media)} <image> placeholder(s) for {len(sizes)} image(s) "
            "in image_tokens. Give one number for each image and video."
        )
    return list(map(int, sizes))


def placeholders_in(sample: Sample, media: Sequence[Medium]) -> list[Span]:
    """The positions that a model fills with features, for as many of `media` as `sample` holds."""
    found = []
    for (start, stop), medium in zip(sample.images, media, strict=False):
        places = start + np.flatnonzero(sample.ids[start:stop] == medium.placeholder_id)
        found.append((places.item(0), places.item(-1) + 1))
    return found


def expanded(sample: Sample, media: Sequence[Medium], sizes: Sequence[int]) -> Sample:
    """`sample` with the placeholder of each image or video repeated."""
    if not sample.images:
        return sample
    repeats = np.ones(len(sample.ids), np.int64)
    repeats[[start for start, _ in placeholders_in(sample, media)]] = sizes[: len(sample.images)]
    moved = np.concatenate([[0], repeats.cumsum()]).item
    images = [(moved(start), moved(stop)) for start, stop in sample.images]
    return Sample(sample.ids.repeat(repeats), sample.mask.repeat(repeats), images, sample.notes)
