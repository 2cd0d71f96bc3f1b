"""Tokenizers and preprocessing for Megatron-style training."""

from typing import TYPE_CHECKING

from megatok.errors import MegatokError
from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.builders.build import build_tokenizer
    from megatok.builders.config import TokenizerConfig
    from megatok.builders.distributed import build_on_all_ranks, check_agreement
    from megatok.builders.flags import add_tokenizer_args
    from megatok.builders.table import register_tokenizer
    from megatok.tokenizer.base import Tokenizer

__all__ = [
    "MegatokError",
    "Tokenizer",
    "TokenizerConfig",
    "add_tokenizer_args",
    "build_on_all_ranks",
    "build_tokenizer",
    "check_agreement",
    "register_tokenizer",
]

__getattr__ = lazy_exports(
    __name__,
    **{
        "builders.build": ["build_tokenizer"],
        "builders.config": ["TokenizerConfig"],
        "builders.flags": ["add_tokenizer_args"],
        "builders.distributed": ["build_on_all_ranks", "check_agreement"],
        "builders.table": ["register_tokenizer"],
        "tokenizer.base": ["Tokenizer"],
    },
)
