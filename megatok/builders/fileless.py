"""Builders of the types that need no files."""

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from megatok.tokenizer.null import NullMultimodalTokenizer, NullTokenizer
from megatok.tokenizer.symbolic import SymbolicTokenizer


def build_null(config: TokenizerConfig) -> Tokenizer:
    size = config.required("vocab_size")
    if compat_of(config).null_appends_eod:
        size += 1
    eod, pad = config.null_tokenizer_eod_id, config.null_tokenizer_pad_id
    return NullTokenizer(
        vocab_size=size, eod=size - 1 if eod is None else eod, pad=None if pad < 0 else pad
    )


def build_null_multimodal(config: TokenizerConfig) -> Tokenizer:
    size = config.required("vocab_size")
    return NullMultimodalTokenizer(vocab_size=size + 1, eod=size)


def build_byte_level(config: TokenizerConfig) -> Tokenizer:
    return ByteLevelTokenizer(parse_special=config.parses_special(auto=False))


def build_symbolic(config: TokenizerConfig) -> Tokenizer:
    return SymbolicTokenizer(
        num_vocab=config.symbolic_num_vocab,
        num_numbers=config.symbolic_num_numbers,
        first_number=config.symbolic_first_number,
    )
