"""The builder of HuggingFaceTokenizer."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.io.files import naming, read_text
from megatok.io.locations import Location, locate
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.formats.stock_check import Difference, published_differences
from megatok.tokenizer.formats.transformers_folder import (
    load_definition,
    load_transformers,
    published_file,
)
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.loading import adopt

logger = logging.getLogger("megatok")


def build(config: TokenizerConfig) -> Tokenizer:
    return with_special_tokens(adopt_as_configured(_load(config), config), config)


def differences_from_file(config: TokenizerConfig) -> list[Difference]:
    """Where the published tokenizer.json gives other ids than `build`, which has loaded it."""
    location = _location(config)
    path = published_file(location) if location.is_folder else None
    if path is None:
        return []
    return published_differences(build(replace(config, special_tokens=None, rank=1)), path)


def adopt_as_configured(loaded: Any, config: TokenizerConfig) -> Tokenizer:
    return adopt(
        loaded,
        borrow_roles=compat_of(config).borrows_roles,
        parse_special=config.parses_special(auto=not loaded.split_special_tokens),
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


def _load(config: TokenizerConfig) -> Any:
    location = _location(config)
    if not location.is_folder:
        return _load_lone_file(location.fetch())
    return load_transformers(
        location.name,
        revision=location.revision,
        trust_remote_code=config.trust_remote_code,
        rules=config.tokenizer_hf_rules,
        warn=logger.debug if config.rank else logger.warning,
        use_fast=not config.tokenizer_hf_no_use_fast,
    )


def _load_lone_file(path: Path) -> Any:
    """A tokenizer.json without its config. It does not say which token ends a document."""
    definition = read_text(path).encode()
    with naming(path):
        HuggingFaceTokenizer(definition=definition, roles={})  # for its errors
    return load_definition(definition)
