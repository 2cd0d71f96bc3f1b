"""The one mechanism under every conversation: check, render, audit, encode, mask."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding
from megatok.tokenizer.templates import frames
from megatok.tokenizer.templates.audit import audit
from megatok.tokenizer.templates.disguise import Disguise, controls_for
from megatok.tokenizer.templates.formats import IMAGE
from megatok.tokenizer.templates.messages import (
    REASONING_MARKERS,
    Message,
    Parts,
    checked_messages,
    function_of,
    with_function,
)
from megatok.tokenizer.templates.spans import tokens_over, trained_spans
from megatok.tokenizer.templates.template import CalledRenderer, Renderer, Rendering, jinja_renderer

CONTROLS_AS_TEXT = "conversations with control tokens kept as text"
TOOLS_DROPPED = "conversations whose tool definitions the template drops"

_RESERVED_OPTIONS = ("messages", "add_generation_prompt")
# transformers acts on these. As variables of the template they would do nothing, in silence.
_UNSUPPORTED_ARGUMENTS = (
    *("continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class Rendered:
    text: str
    literal: list[Span]
    """The characters that no control token may cover."""
    trained: list[Span]
    notes: Counter[str]


class ConversationEncoder:
    """
    Args:
        parsed: The control tokens that content may spell; None is all of them.
        image_tags: What goes around an image; None if the tokenizer has no token for one.
        system_message: A system turn to put first, in place of any that is given.
    """

    def __init__(
        self,
        tokenizer: Codec,
        renderer: Renderer,
        *,
        parsed: Collection[str] | None = (),
        image_tags: tuple[str, str] | None = None,
        system_message: str | None = None,
    ) -> None:
        self.tokenizer, self.renderer = tokenizer, renderer
        self._image_tags, self._system_message = image_tags, system_message
        hidden: set[str] = set()
        unprotected: set[str] = set()
        if parsed is not None:
            controls, motion = tokenizer.control_tokens(), tokenizer.unpadded_layout.motion
            frame = turn_frame(renderer)
            hidden = {
                name
                for name, token_id in controls.items()
                if name in frame or not (name in parsed or any(token_id in ids for ids in motion))
            }
            # Some vocabularies mark turns with ordinary added tokens, which are always parsed.
            ordinary = tokenizer.all_markers().keys() - controls.keys()
            unprotected = {name for name in ordinary if name in frame and len(name.strip()) > 2}
        self._controls = controls_for(frozenset(hidden))
        self._controls_in_parts = controls_for(
            frozenset(hidden | {IMAGE} if image_tags else hidden)
        )
        self._unprotected = sorted(unprotected)

    def render(
        self,
        conversation: object,
        options: Mapping[str, Any],
        *,
        prompt: bool,
        masks: bool,
        last_turn_only: bool = False,
    ) -> Rendered:
        messages = checked_messages(conversation)
        if self._system_message is not None:
            given = messages[messages[0]["role"] == "system" :]
            messages = [{"role": "system", "content": self._system_message}, *given]
        if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
            raise TokenizationError(f"{reserved[0]!r} cannot be a template option. Remove it.")
        disguise = Disguise(self._controls, (self.renderer.source, messages, options))
        try:
            options = disguise.value({k: v for k, v in options.items() if v is not None})
            messages = [self._prepared(message, disguise) for message in messages]
        except RecursionError:
            raise TokenizationError("The conversation is nested too deeply. Flatten it.") from None

        messages, rendering, notes = self._audited(messages, options, prompt=prompt, masks=masks)
        trained = []
        if masks:
            turns = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
            turns = turns[-1:] if last_turn_only else turns
            turns = [index for index in turns if messages[index].get("train", True)]
            trained = trained_spans(
                self.renderer, messages, options, rendering, turns, prompt=prompt
            )
        if disguise.spelled:
            notes[CONTROLS_AS_TEXT] += 1
        if options.get("tools") and self.renderer.source and "tools" not in self.renderer.source:
            notes[TOOLS_DROPPED] += 1
        return Rendered(*disguise.lift(rendering.text), trained, notes)

    def encode(self, rendered: Rendered) -> tuple[Encoding, NDArray[np.bool_]]:
        """The ids of the whole text, and which of them are trained."""
        encoding = self.tokenizer.encode_spans(rendered.text, literal=rendered.literal)
        mask = np.zeros(len(encoding.ids), np.bool_)
        for span in rendered.trained:
            first, stop = tokens_over(span, rendered.text, encoding, self.tokenizer.special_ids)
            mask[first:stop] = True
        return encoding, mask

    def _prepared(self, message: Message, disguise: Disguise) -> Message:
        """`message` as the template is to see it, with its content as one string."""
        content, message = message.get("content"), dict(message)
        if content is not None:
            message["content"] = ""  # it keeps its place among the keys
        if len(message) > 2 or content is None:
            if "tool_calls" in message and not frames.takes_json_text(self.renderer):
                message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
            message = disguise.value(message)
        if isinstance(content, Parts):
            if len(content) > 1 and not self._image_tags:
                raise TokenizationError(
                    f"A message holds an image, but this tokenizer has no {IMAGE} token. Use "
                    f"MultimodalTokenizer with {IMAGE} among its special tokens."
                )
            content = IMAGE.join(disguise.text(text, self._controls_in_parts) for text in content)
        else:
            content = disguise.value(content)
        if isinstance(content, str):
            content = self._with_image_tags(content, message["role"])
        for marker in self._unprotected:
            if marker in f"{content}{message}":
                raise TokenizationError(
                    f"A message spells {marker}, which marks turns in this template but is no "
                    "special token, and so cannot stay text. Remove it from the conversation."
                )
        if content is not None:
            message["content"] = content
        return message

    def _with_image_tags(self, content: str, role: str) -> str:
        if not self._image_tags or IMAGE not in content:
            return content
        if role == "assistant":
            raise TokenizationError(
                f"An assistant turn holds {IMAGE}. Move the image to a user turn; to keep the "
                "word as text, give it in a text part."
            )
        return content.replace(IMAGE, IMAGE.join(self._image_tags))

    def _audited(
        self, messages: list[Message], options: Mapping[str, Any], *, prompt: bool, masks: bool
    ) -> tuple[list[Message], Rendering, Counter[str]]:
        def render(turns: Sequence[Message]) -> Rendering:
            whole = self.renderer.render(turns, options, prompt=prompt)
            return frames.with_blocks(self.renderer, turns, options, whole) if masks else whole

        def attempt(turns: list[Message]) -> tuple[list[Message], Rendering, Counter[str]]:
            rendering = render(turns)
            return turns, rendering, audit(turns, rendering, render, self._controls, masks=masks)

        try:
            return attempt(messages)
        except TokenizationError:
            # Beside a tool call, a template may want the content absent, empty or null.
            if any(map(_says_nothing, messages)):
                for blank in ("", None):
                    with suppress(TokenizationError):
                        return attempt(
                            [m | {"content": blank} if _says_nothing(m) else m for m in messages]
                        )
            raise


def renderer_for(tokenizer: Codec, template: str | None) -> Renderer:
    """For `template`, or else for the tokenizer's own way to render."""
    if template:
        roles = tokenizer.roles.named()
        names = {token_id: name for name, token_id in tokenizer.control_tokens().items()}
        spelled = {
            role: names.get(each) or tokenizer.inv_vocab[each] for role, each in roles.items()
        }
        return jinja_renderer(template, tuple((f"{r}_token", name) for r, name in spelled.items()))
    if call := getattr(tokenizer, "render_conversation", None):
        return CalledRenderer(call)
    raise ConfigError(
        "This tokenizer has no chat template. Give one with --chat-template, or choose a prompt "
        "format that brings its own."
    )


def turn_frame(renderer: Renderer) -> str:
    """Text that holds every token with which the template opens or ends a turn."""
    try:
        frame = frames.ending(renderer, ()).between
    except TokenizationError:  # it may still serve for ids alone
        frame = renderer.source
    return re.sub("|".join(REASONING_MARKERS), "", frame)  # those are the assistant's to say


def apply_chat_template(
    encoder: ConversationEncoder,
    conversation: object,
    arguments: Mapping[str, Any],
    *,
    text_is_parsed: bool = False,
) -> str | list[int]:
    """The ids or the text of a conversation. `arguments` are the keywords that transformers takes.

    `text_is_parsed` says that the caller will take every control token in the text for real.
    """
    options = dict(arguments)
    tokenize = options.pop("tokenize", True)
    prompt = options.pop("add_generation_prompt", False)
    for name in filter(options.get, _UNSUPPORTED_ARGUMENTS):
        raise ConfigError(f"megatok's apply_chat_template does not take {name}. Leave it out.")
    rendered = encoder.render(conversation, options, prompt=prompt, masks=False)
    if tokenize:
        return encoder.encode(rendered)[0].ids
    if text_is_parsed and rendered.notes[CONTROLS_AS_TEXT]:
        raise TokenizationError(
            "A message spells a control token, which cannot stay text in a request with images. "
            "Remove it from the conversation."
        )
    return rendered.text


def _says_nothing(message: Message) -> bool:
    return "content" not in message or ("tool_calls" in message and not message["content"])


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function_of(call).get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError):
            return with_function(call, arguments=json.loads(arguments or "{}"))
    return call
