"""The builder of SymbolicTokenizer."""

from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.symbolic import SymbolicTokenizer


def build(config: TokenizerConfig) -> Tokenizer:
    return SymbolicTokenizer(
        num_vocab=config.symbolic_num_vocab,
        num_numbers=config.symbolic_num_numbers,
        first_number=config.symbolic_first_number,
    )
