"""The builder of HuggingFaceTokenizer."""

import logging

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.io.locations import Location, locate
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.formats.stock_check import Difference, published_differences
from megatok.tokenizer.formats.transformers_folder import published_file
from megatok.tokenizer.loading import Conversion, convert

logger = logging.getLogger("megatok")


def build(config: TokenizerConfig) -> Tokenizer:
    warn = logger.debug if config.rank else logger.warning
    return with_special_tokens(convert(_location(config), conversion_of(config), warn=warn), config)


def differences_from_file(config: TokenizerConfig) -> list[Difference]:
    """Where the published tokenizer.json gives other ids than `build`, which has loaded it."""
    location = _location(config)
    path = published_file(location) if location.is_folder else None
    if path is None:
        return []
    return published_differences(convert(location, conversion_of(config), warn=logger.debug), path)


def conversion_of(config: TokenizerConfig) -> Conversion:
    in_text = config.special_tokens_in_text
    return Conversion(
        rules=config.tokenizer_hf_rules,
        use_fast=not config.tokenizer_hf_no_use_fast,
        trust_remote_code=config.trust_remote_code,
        borrow_roles=compat_of(config).borrows_roles,
        parse_special=None if in_text == "auto" else in_text == "parse",
        add_special_tokens=not config.tokenizer_hf_no_include_special_tokens,
    )


def with_special_tokens(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokens = config.special_tokens
    if not tokens or not compat_of(config).appends_special_tokens:
        return tokenizer
    return ExtendedTokenizer(
        tokenizer, tokens=tokens, additional=tokens, parse_special=tokenizer.parse_special
    )


def _location(config: TokenizerConfig) -> Location:
    """A folder or repository, or else a local tokenizer.json that has no config beside it."""
    location = config.location("tokenizer_model")
    if location.is_folder:
        return location
    path = location.fetch()
    has_config = path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists()
    return locate(path.parent if has_config else path)
