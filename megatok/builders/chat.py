"""Builders of MultimodalTokenizer and SFTTokenizer."""

from megatok.builders.build import build_base, logger
from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.chat.tokenizers import ConversationTokenizer
from megatok.tokenizer.templates.formats import IMAGE


def build_multimodal(config: TokenizerConfig) -> Tokenizer:
    follows_template = config.chat_template and config.tokenizer_prompt_format is None
    prompt_format = "default" if follows_template else config.required("tokenizer_prompt_format")
    tokenizer = MultimodalTokenizer(
        build_base(config),
        prompt_format,
        [IMAGE] if config.special_tokens is None else config.special_tokens,
        config.image_tag_type,
        config.force_system_message,
        chat_template=config.chat_template,
        special_tokens_in_text=config.special_tokens_in_text,
    )
    return _with_warnings(tokenizer, config)


def build_sft(config: TokenizerConfig) -> Tokenizer:
    follows_template = config.chat_template and "sft_tokenizer_prompt_format" not in config.given()
    tokenizer = SFTTokenizer(
        build_base(config),
        "default" if follows_template else config.sft_tokenizer_prompt_format,
        special_tokens=config.special_tokens,
        chat_template=config.chat_template,
        special_tokens_in_text=config.special_tokens_in_text,
    )
    return _with_warnings(tokenizer, config)


def _with_warnings(tokenizer: ConversationTokenizer, config: TokenizerConfig) -> Tokenizer:
    for warning in () if config.rank else tokenizer.warnings():
        logger.warning(warning)
    return tokenizer
