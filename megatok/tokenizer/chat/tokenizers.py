"""Megatron's two tokenizers for conversations. Pickles name this module."""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.conversational import ConversationTokenizer, SpecialTokensInText
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.templates.prompt_formats import IMAGE, IMAGE_TAGS


class SFTTokenizer(ConversationTokenizer):
    """Conversations for supervised fine-tuning.

    Args:
        tokenizer: One of megatok's or of transformers', its folder or Hub name, or any object
            with `encode`, `decode` and a length. It is left unchanged.
        prompt_format: One of Megatron's; `default` is the chat template.
        special_tokens: Tokens to append, which content may spell.
        chat_template: Jinja text, in place of the tokenizer's own.
        pad_token: A special token that is never trained. By default one is found or added.
    """

    backend = "sft"

    def __init__(
        self,
        tokenizer: Tokenizer | str | os.PathLike[str] | Any,
        prompt_format: str = "default",
        *,
        special_tokens: Sequence[str] | None = None,
        chat_template: str | None = None,
        special_tokens_in_text: SpecialTokensInText = "auto",
        pad_token: str | None = None,
    ) -> None:
        super().__init__(
            tokenizer,
            prompt_format,
            special_tokens,
            chat_template=chat_template,
            special_tokens_in_text=special_tokens_in_text,
            pad_token=pad_token,
        )


class MultimodalTokenizer(ConversationTokenizer):
    """Conversations with images. The other arguments are those of `SFTTokenizer`.

    Args:
        image_tag_type: What goes around each `<image>`: `nvlm`, `internvl`, or `""` for nothing.
        force_system_message: Put the format's own system turn first. Only the Qwen ones have one.
    """

    backend = "multimodal"

    def __init__(
        self,
        tokenizer: Tokenizer | str | os.PathLike[str] | Any,
        prompt_format: str,
        special_tokens: Sequence[str] | None,
        image_tag_type: str,
        force_system_message: bool = False,
        *,
        chat_template: str | None = None,
        special_tokens_in_text: SpecialTokensInText = "auto",
        pad_token: str | None = None,
    ) -> None:
        if image_tag_type not in IMAGE_TAGS:
            raise ConfigError(
                f"Unknown image_tag_type {image_tag_type!r}. Give nvlm, internvl or '' for none."
            )
        self.image_tag_type, self.force_system_message = image_tag_type, force_system_message
        super().__init__(
            tokenizer,
            prompt_format,
            special_tokens,
            chat_template=chat_template,
            special_tokens_in_text=special_tokens_in_text,
            pad_token=pad_token,
            image_tags=IMAGE_TAGS[image_tag_type],
            force_system_message=force_system_message,
        )
        if image_tag_type and IMAGE not in self._declared:
            raise ConfigError(
                f"image_tag_type {image_tag_type} goes around {IMAGE}. Add that to special_tokens."
            )

    def _apply_image_tag(self, text: Any) -> Any:
        """A string, or a copy of a conversation, with the tags around each `<image>`."""
        if isinstance(text, str):
            return text.replace(IMAGE, IMAGE.join(IMAGE_TAGS[self.image_tag_type]))
        return [
            {**turn, "content": self._apply_image_tag(turn["content"])}
            if isinstance(turn.get("content"), str)
            else dict(turn)
            for turn in text
        ]

    def describe(self) -> Description | None:
        inner = super().describe()
        if inner and self.image_tag_type and self.parse_special:
            return inner.leaving_to_reference([IMAGE])
        return inner

    def _encode_spans(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        """A document's images get their tags, whose tokens share the span of the image."""
        is_tagged = literal is None and self.image_tag_type and self.parse_special
        if not is_tagged or IMAGE not in text:
            return super()._encode_spans(text, literal, place)
        ids, spans = super()._encode_spans(self._apply_image_tag(text), None, place)
        growth = sum(map(len, IMAGE_TAGS[self.image_tag_type]))
        images = [found.start() for found in re.finditer(IMAGE, text)]
        tagged = [start + growth * number for number, start in enumerate(images)]

        def source_of(position: int) -> Span:
            passed = bisect_right(tagged, position)
            if passed and position < tagged[passed - 1] + len(IMAGE) + growth:
                return images[passed - 1], images[passed - 1] + len(IMAGE)
            return position - growth * passed, position - growth * passed + 1

        return Encoding(ids, [(source_of(a)[0], source_of(max(b - 1, a))[1]) for a, b in spans])

    def warnings(self) -> list[str]:
        found = super().warnings()
        if self.force_system_message and self._system_message is None:
            found.append(f"{self.prompt_format} has no system message to force: ignored.")
        return found

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {
            "image_tag_type": self.image_tag_type,
            "force_system_message": self.force_system_message,
        }
