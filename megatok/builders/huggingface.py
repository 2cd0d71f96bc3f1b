"""The builder of HuggingFaceTokenizer."""

from pathlib import Path
from typing import Any

from megatok.builders.build import reading
from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.files import existing_path, fetch, is_hub_name, is_url, read_text
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.from_transformers import adopt, load_definition, load_transformers
from megatok.tokenizer.huggingface import HuggingFaceTokenizer


def build(config: TokenizerConfig) -> Tokenizer:
    return with_special_tokens(adopt_as_configured(_load(config), config), config)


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


def _load(config: TokenizerConfig) -> Any:
    location = config.required("tokenizer_model")
    names_hub_file = is_hub_name(location) and location.count("/") > 1
    local = existing_path(location)
    if is_url(location) or names_hub_file or (local and local.is_file()):
        path = fetch(location, revision=config.tokenizer_revision)
        if path.name != "tokenizer.json" or not path.with_name("tokenizer_config.json").exists():
            return _load_lone_file(path)
        location = str(path.parent)
    return load_transformers(
        location,
        revision=config.tokenizer_revision,
        trust_remote_code=config.trust_remote_code,
        use_fast=not config.tokenizer_hf_no_use_fast,
    )


def _load_lone_file(path: Path) -> Any:
    """A tokenizer.json without its config. It does not say which token ends a document."""
    definition = read_text(path).encode()
    with reading(path):
        HuggingFaceTokenizer(definition=definition, roles={})  # for its errors
    return load_definition(definition)
