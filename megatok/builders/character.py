"""The builder of CharacterTokenizer."""

from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.character.tokenizer import CharacterTokenizer


def build(config: TokenizerConfig) -> Tokenizer:
    location = config.tokenizer_model or config.vocab_file
    if not location or (config.tokenizer_model and config.vocab_file):
        raise ConfigError(
            "CharacterTokenizer needs either tokenizer_model (--tokenizer-model) or vocab_file "
            "(--vocab-file). `megatok train-characters` makes a folder to give as the first."
        )
    chosen = config.special_tokens_in_text
    options = {} if chosen == "auto" else {"parse_special": chosen == "parse"}
    return CharacterTokenizer.from_pretrained(
        location, revision=config.tokenizer_revision, **options
    )
