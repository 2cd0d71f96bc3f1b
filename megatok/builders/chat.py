"""Builders of MultimodalTokenizer and SFTTokenizer."""

import logging
from collections.abc import Callable

from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.tokenizers import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.templates.prompt_formats import IMAGE

logger = logging.getLogger("megatok")


def build_multimodal(config: TokenizerConfig, build_base: Callable[[], Tokenizer]) -> Tokenizer:
    follows_template = config.chat_template and config.tokenizer_prompt_format is None
    prompt_format = "default" if follows_template else config.required("tokenizer_prompt_format")
    base = build_base()
    return MultimodalTokenizer(
        base,
        prompt_format,
        [IMAGE] if config.special_tokens is None else config.special_tokens,
        config.image_tag_type,
        config.force_system_message,
        chat_template=config.chat_template,
        special_tokens_in_text=config.special_tokens_in_text,
        pad_token=_pad_token(config, base),
    )


def build_sft(config: TokenizerConfig, build_base: Callable[[], Tokenizer]) -> Tokenizer:
    has_format = config.was_given("sft_tokenizer_prompt_format")
    follows_template = config.chat_template and not has_format
    if follows_template and has_format is None and not config.rank:
        logger.warning(
            "Following the chat template: these arguments do not show whether the prompt format "
            "%s was given, or is just the default. To get that format, leave out the template.",
            config.sft_tokenizer_prompt_format,
        )
    base = build_base()
    return SFTTokenizer(
        base,
        "default" if follows_template else config.sft_tokenizer_prompt_format,
        special_tokens=config.special_tokens,
        chat_template=config.chat_template,
        special_tokens_in_text=config.special_tokens_in_text,
        pad_token=_pad_token(config, base),
    )


def _pad_token(config: TokenizerConfig, base: Tokenizer) -> str | None:
    """`--pad-token`, unless it is misspelt: these tokenizers would add whatever they are given."""
    coming = [*(config.special_tokens or ()), *(config.add_special_tokens or ())]
    return config.pad_token if config.pad_token in {*base.all_markers(), *coming} else None
