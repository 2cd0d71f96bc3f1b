"""What a tokenizer for conversations does: masks, prompts, stops and rollouts."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from megatok.errors import ConfigError, ExportError, TokenizationError
from megatok.io.files import output_path
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.pad import choose_pad, new_pad, pad_with_a_row
from megatok.tokenizer.chat.rollout import Rollout
from megatok.tokenizer.chat.serving import (
    add_stop_ids,
    saving_stop_ids,
    served_template,
    template_digest,
)
from megatok.tokenizer.chat.stops import stop_tokens
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.loading import as_tokenizer
from megatok.tokenizer.templates import media, probes
from megatok.tokenizer.templates.encoder import ConversationEncoder, turn_frame
from megatok.tokenizer.templates.messages import Message, checked_messages
from megatok.tokenizer.templates.prompt_formats import IMAGE, format_named, with_processor_markup
from megatok.tokenizer.templates.renderers import FIXED_DATE, RESERVED_OPTIONS, JinjaRenderer
from megatok.tokenizer.templates.sample import Sample
from megatok.tokenizer.templates.tool_styles import TOOL_FIELDS

logger = logging.getLogger("megatok")

Conversation = Sequence[Mapping[str, Any]]
Int64Array = NDArray[np.int64]
SpecialTokensInText = Literal["auto", "parse", "literal"]


class ConversationTokenizer(ExtendedTokenizer):
    """What MultimodalTokenizer and SFTTokenizer share: a base, a format, and a real pad."""

    _has_warned = False

    def __init__(
        self,
        tokenizer: Any,
        prompt_format: str,
        special_tokens: Sequence[str] | None,
        *,
        chat_template: str | None,
        special_tokens_in_text: SpecialTokensInText,
        pad_token: str | None,
        image_tags: tuple[str, str] | None = None,
        force_system_message: bool = False,
    ) -> None:
        self.prompt_format, self._format = prompt_format, format_named(prompt_format)
        if chat_template and self._format.template:
            raise ConfigError(
                f"The prompt format {prompt_format} has a template of its own. Leave out the chat "
                "template, or use the format 'default'."
            )
        if special_tokens_in_text not in ("auto", "parse", "literal"):
            raise ConfigError(
                f"special_tokens_in_text is {special_tokens_in_text!r}. Use auto, parse or literal."
            )
        if isinstance(special_tokens, str):
            raise ConfigError(f"special_tokens is one string. Give [{special_tokens!r}].")
        base = as_tokenizer(tokenizer)
        self._declared, self._in_text = list(special_tokens or ()), special_tokens_in_text
        # A pad that we add is no reason to parse documents that the base keeps literal.
        auto = bool(self._declared) or base.parse_special
        template = self._format.template or chat_template
        if self._format.unspaced_template and _adds_space_after("[INST]", base):
            template = self._format.unspaced_template
        self._renderer = base.renderer(template)
        self._pad_token = pad_token or choose_pad(
            base, self._renderer, wanted=self._format.pad, declared=self._declared
        )
        is_new = base.token_id(self._pad_token) is None
        if not is_new and self._pad_token not in base.control_tokens():
            raise ConfigError(f"pad_token {pad_token!r} is ordinary text. Give a special token.")
        super().__init__(
            base,
            tokens=[*self._declared, self._pad_token] if is_new else self._declared,
            roles={"pad": self._pad_token},
            parse_special=auto if self._in_text == "auto" else self._in_text == "parse",
        )
        self.note(chat_template=self._renderer.source or None)
        if self.chat_template != base.chat_template:
            self.note(named_templates=None)
        if self._format.adds_bos and self.bos is not None:
            self.prefix = (self.bos,)
        self._image_tags = image_tags if IMAGE in self.control_tokens() else None
        self._system_message = self._format.system_message if force_system_message else None
        self._encoders: dict[str | None, ConversationEncoder] = {}

    def conversation_encoder(
        self, template: str | None = None, *, tools: object = None, image_tokens: Any = 1
    ) -> ConversationEncoder:
        source = self.chosen_template(template, tools=tools)
        if (
            source != self.chat_template
            and source not in (self.context.named_templates or {}).values()
        ):
            return super().conversation_encoder(source)
        if source and "<start_of_image>" in source and _takes_several(image_tokens):
            source = with_processor_markup(source, self.all_markers())
        if source not in self._encoders:
            self._encoders[source] = ConversationEncoder(
                self,
                self._renderer if source == self.chat_template else self.base.renderer(source),
                parsed=self._parsed_in_content(),
                image_tags=self._image_tags,
                system_message=self._system_message,
                trains_role_markers=self._format.template is None,  # Megatron's ids stay
                defaults=FIXED_DATE,
                pad=self.pad,
            )
        return self._encoders[source]

    def encoder_for(
        self, messages: Sequence[Message], options: Mapping[str, Any], image_tokens: Any = 1
    ) -> ConversationEncoder:
        tools = options.get("tools") or any(map(messages[0].get, TOOL_FIELDS))
        return self.conversation_encoder(tools=tools, image_tokens=image_tokens)

    def checked_options(self, options: object, tools: object = None) -> dict[str, Any]:
        """The variables for a template. One that no template reads is likely misspelt."""
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"template_options is {options!r:.60}. Give a dict.")
        if options and isinstance(self._renderer, JinjaRenderer):  # other code may read any
            read = (
                self._renderer.variables | self.conversation_encoder(tools=True).renderer.variables
            )
            always = {"tools", *FIXED_DATE, *RESERVED_OPTIONS}
            for name in sorted(options.keys() - read - always):
                advice = [f"Give {each!r}." for each in get_close_matches(str(name), read, n=1)]
                raise ConfigError(
                    f"The chat template does not read the option {name!r:.40}. "
                    + (advice[0] if advice else "Remove it.")
                )
        return {**(options or {}), **({"tools": tools} if tools else {})}

    def check_trainable(self) -> None:
        """Raise ConfigError if this template and vocabulary would spoil every sample."""
        if self.needs_eod and self.eod is None:
            raise ConfigError(
                "This prompt format has no end of turn and this tokenizer no eod token, so a "
                "model would not learn to stop. Use another format."
            )
        is_spaced = "[INST]" in self._renderer.source and "[INST] " in turn_frame(self._renderer)
        if (
            is_spaced
            and self.innermost.markers_restart_text
            and _adds_space_after("[INST]", self.base)
        ):
            raise ConfigError(
                "The chat template writes a space after [INST], where this SentencePiece model "
                "adds one itself. Use the prompt format mistral, or the Hugging Face folder."
            )

    def _parsed_in_content(self) -> list[str] | None:
        """The control tokens that content may spell. None is all of them."""
        if self._in_text == "literal":
            return []
        if self._in_text == "parse" or self._format.parses_content:
            return None
        return [*self._declared, *([IMAGE, *self._image_tags] if self._image_tags else [])]

    def encode_conversation(
        self,
        conversation: Conversation,
        *,
        add_generation_prompt: bool = False,
        last_turn_only: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        num_images: int | None = None,
        image_tokens: int | Sequence[int] = 1,
        with_mask: bool = True,
    ) -> Sample:
        """The ids of the whole rendering, and which of them are trained.

        Args:
            last_turn_only: Train only the last assistant turn.
            template_options: Variables for the template, such as `enable_thinking`.
            num_images: The number of images that come with it, to check the placeholders against.
            image_tokens: The positions that each image or video takes, or a number for each.
            with_mask: Without it nothing is trained, and the template need not show its spans.
        """
        messages = checked_messages(conversation)
        options = self.checked_options(template_options, tools)
        encoder = self.encoder_for(messages, options, image_tokens)
        transcript = encoder.render(
            messages,
            options,
            prompt=add_generation_prompt,
            masks=with_mask,
            last_turn_only=last_turn_only,
            comes_with=["image"] if num_images else [],
        )
        media.check_count(transcript.media, "image", num_images)
        sizes = media.sizes_of(transcript.media, image_tokens)
        return media.expanded(encoder.encode(transcript), transcript.media, sizes)

    @overload
    def tokenize_conversation(
        self,
        conversation: Conversation,
        return_target: Literal[True],
        add_generation_prompt: bool,
        **options: Any,
    ) -> tuple[Int64Array, Int64Array]: ...

    @overload
    def tokenize_conversation(
        self,
        conversation: Conversation,
        return_target: Literal[False],
        add_generation_prompt: bool,
        **options: Any,
    ) -> Int64Array: ...

    def tokenize_conversation(
        self,
        conversation: Conversation,
        return_target: bool,
        add_generation_prompt: bool,
        **options: Any,
    ) -> Int64Array | tuple[Int64Array, Int64Array]:
        """Ids, or ids and unshifted targets that are -100 where nothing is trained.

        `options` are those of `encode_conversation`.
        """
        if return_target and self.needs_eod and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This prompt format trains no end of turn, and these targets are Megatron's. "
                "Unless your dataset appends eod, use 'megatok preprocess --conversations'."
            )
        ids, mask, _, _ = self.encode_conversation(
            conversation,
            with_mask=return_target,
            add_generation_prompt=add_generation_prompt,
            **options,
        )
        return (ids, np.where(mask, ids, IGNORE_INDEX)) if return_target else ids

    def tokenize(
        self,
        text: str | Conversation,
        *,
        bos: bool | None = None,
        eos: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids of a text, or of a conversation as a prompt for generation.

        With `continue_final_message` the last turn is left open, and no new one begins.
        """
        if isinstance(text, str) or not isinstance(text, list | tuple):
            if tools or template_options or continue_final_message:
                raise TokenizationError("These options are a conversation's. Give a list of turns.")
            return super().tokenize(text, bos=bos, eos=eos)  # type: ignore[arg-type]
        if bos is not None or eos is not None:
            raise TokenizationError("A conversation's template places bos and eos. Leave them out.")
        messages, options = checked_messages(text), self.checked_options(template_options, tools)
        encoder = self.encoder_for(messages, options)
        prompt = encoder.prompt(messages, options, continued=continue_final_message)
        ids: list[int] = encoder.encode(prompt).ids.tolist()
        return ids

    def rollout(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Rollout:
        """The prompt for `messages`, to which a model's ids and further turns can be added."""
        checked, options = checked_messages(messages), self.checked_options(template_options, tools)
        return Rollout(self.encoder_for(checked, options), checked, options, self.stop_ids)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end an assistant's turn or call. The first ends a last answer."""
        if self._stop_tokens:
            return [self.all_markers()[name] for name in self._stop_tokens]
        return [] if self.eod is None or self._ends_turns else [self.eod]

    @property
    def template_digests(self) -> list[str]:
        """That of the chat template which a server needs, unless code renders the turns."""
        if not self._renderer.source:
            return []
        named = {"default": self._renderer.source, **(self.context.named_templates or {})}
        served = partial(served_template, eos=None, system_message=self._system_message)
        return [template_digest({name: served(each) for name, each in named.items()})]

    @property
    def generation_config(self) -> dict[str, list[int]]:
        """Where Megatron's newest servers look for the ends of a turn."""
        return {"eos_token_id": self.stop_ids}

    @cached_property
    def _stop_tokens(self) -> list[str]:
        return stop_tokens(self.conversation_encoder(), self.conversation_encoder(tools=True))

    @cached_property
    def _ends_turns(self) -> bool:
        """With a token. No server stops on an end that the vocabulary splits like any text."""
        try:
            probes.ending(self._renderer, ())
        except TokenizationError:  # it gives no masks either, and says why when one is asked for
            return True
        return bool(self._stop_tokens)

    @property
    def needs_eod(self) -> bool:
        """Whether only an appended `eod` can teach a model to stop. `identity` adds nothing."""
        return not self._ends_turns and not self._format.parses_content

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """The id of a token, or a list for a list. As in transformers, an unknown one is `unk`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self.token_id(tokens)
        return self.unk if found is None else found

    @property
    def special_tokens_in_text(self) -> str:
        return self._in_text

    @property
    def force_eod(self) -> bool:
        """Whether Megatron 0.15's SFT dataset is to end each conversation with `eod`."""
        return self._format.force_eod

    def warnings(self) -> list[str]:
        """What about this format and vocabulary is likely to be a mistake."""
        found = []
        if missing := [name for name in self._format.markers if self.token_id(name) is None]:
            found.append(
                f"The prompt format {self.prompt_format} writes {', '.join(missing)}, which this "
                "vocabulary splits up like any text. Choose another format, or add them as "
                "special tokens."
            )
        try:
            probes.ending(self._renderer, ())
        except TokenizationError as error:
            found.append(f"This chat template may give no loss masks. {error}")
        return found

    def _piece(self, token_id: int) -> Piece | None:
        """As the base's, but a control token is always written out."""
        name = self.base.control_names.get(token_id)
        piece = super()._piece(token_id)
        if name is None or (piece and name.encode() in piece.inside):
            return piece
        return self.innermost.marker_piece(name)  # it knows how the text after it was encoded

    def _arguments(self) -> dict[str, Any]:
        return {
            "tokenizer": self.base,
            "prompt_format": self.prompt_format,
            "special_tokens": self._declared,
            "chat_template": None if self._format.template else self._renderer.source or None,
            "special_tokens_in_text": self._in_text,
            "pad_token": self._pad_token,
        }

    def for_transformers(self) -> Tokenizer:
        """Without the pad that we have added for Megatron, if a model need grow for no other id."""
        if self.new_tokens != [new_pad(self.base, self._declared)]:
            return self
        pad = pad_with_a_row(self.base, self._renderer, self._declared)
        return self.rebuilt_over(self.base, pad_token=pad) if pad else self

    def huggingface_files(self) -> dict[str, bytes]:
        if self.prefix != self.base.prefix:
            raise ExportError(
                f"The prompt format {self.prompt_format} puts a BOS before each text, which the "
                "base's tokenizer.json does not. Use a base that does."
            )
        files = super().huggingface_files()
        config = json.loads(files["tokenizer_config.json"])
        eos = config.get("eos_token")
        config["eos_token"] = self.inv_vocab[self.stop_ids[0]] if self.stop_ids else eos
        served = partial(
            served_template,
            eos=None if config["eos_token"] == eos else eos,
            system_message=self._system_message,
        )
        if self.context.named_templates:
            for each in config["chat_template"]:
                each["template"] = served(each["template"])
        elif self._renderer.source:
            config["chat_template"] = served(self._renderer.source)
        if config["split_special_tokens"] and self._writes_control_tokens():
            config["split_special_tokens"] = False  # or every prompt would have other ids
        return files | {"tokenizer_config.json": json.dumps(config, indent=2).encode()}

    def _writes_control_tokens(self) -> bool:
        written = self._renderer.source + turn_frame(self._renderer)
        names = (*self.control_tokens(), "bos_token", "eos_token")
        return self.needs_eod or any(name in written for name in names)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        super().save_pretrained(folder)
        add_stop_ids(output_path(folder), self.stop_ids)

    def to_huggingface(self) -> Any:
        return saving_stop_ids(super().to_huggingface(), self.stop_ids)


def _adds_space_after(marker: str, tokenizer: Tokenizer) -> bool:
    """Whether a word after this control token gets the ids that it has after a space."""
    if marker not in tokenizer.control_tokens():
        return False
    word_ids = tokenizer.encode_spans(f"{marker}a", literal=[]).ids[1:]
    return tokenizer.detokenize(word_ids * 2) == "a a"


def _takes_several(image_tokens: Any) -> bool:
    sizes = image_tokens if isinstance(image_tokens, list | tuple | np.ndarray) else [image_tokens]
    return any(isinstance(size, int | np.integer) and size > 1 for size in sizes)
