"""The table of tokenizer types."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatok.builders.config import OPTION_TYPES, TokenizerConfig
from megatok.errors import ConfigError

if TYPE_CHECKING:
    from megatok.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class TokenizerType:
    builder: "str | Callable[..., Tokenizer]"
    """A function, or its name within `megatok.builders` so that it is imported on demand."""
    options: str
    """The options that it reads. `legacy:` or `core:` before one limits it to that compat."""
    compat_changes: str | None = None
    """What `core` would do otherwise than `legacy`, if that changes ids."""
    wraps: bool = False
    """Whether it is built over a base. Its builder also gets a function that builds that."""

    def build(self, config: TokenizerConfig, *build_base: "Callable[[], Tokenizer]") -> "Tokenizer":
        builder = self.builder
        if isinstance(builder, str):
            builder = pkgutil.resolve_name(f"megatok.builders.{builder}")
        assert callable(builder)
        return builder(config, *build_base)

    def options_under(self, compat: str) -> set[str]:
        return {name.removeprefix(f"{compat}:") for name in self.options.split()}


_MODEL = "tokenizer_model tokenizer_revision special_tokens_in_text chat_template"
_FILES = "vocab_file tokenizer_revision special_tokens_in_text chat_template"
_TEMPLATE = "tokenizer_hf_no_include_special_tokens"
_BERT = f"{_FILES} {_TEMPLATE} legacy:vocab_extra_ids"
_BERT_CHANGES = "add no [BOS] and [EOS], and put [CLS] and [SEP] around each text"
_PARSES = "parse special tokens that a text spells out"
_CHAT = "special_tokens special_tokens_in_text chat_template"

TYPES = {
    "SentencePieceTokenizer": TokenizerType(
        "sentencepiece:build_with_specials",
        f"{_MODEL} legacy:vocab_extra_ids",
        "append no <CLS>, <SEP>, <EOD> and <MASK>, and end documents with the model's EOS",
    ),
    "GPTSentencePieceTokenizer": TokenizerType("sentencepiece:build_plain", _MODEL),
    "Llama2Tokenizer": TokenizerType("sentencepiece:build_llama2", _MODEL, "put no BOS first"),
    "TikTokenizer": TokenizerType(
        "tiktoken:build",
        f"{_MODEL} vocab_size special_tokens tiktoken_pattern tiktoken_num_special_tokens "
        "tiktoken_special_tokens",
        _PARSES,
    ),
    "HuggingFaceTokenizer": TokenizerType(
        "huggingface:build",
        f"{_MODEL} {_TEMPLATE} tokenizer_hf_no_use_fast tokenizer_hf_rules core:special_tokens",
    ),
    "GPT2BPETokenizer": TokenizerType(
        "vocab_files:build_gpt2", f"{_FILES} merge_file core:special_tokens", _PARSES
    ),
    "BertWordPieceLowerCase": TokenizerType(
        "vocab_files:build_bert_lower_case", f"{_BERT} core:special_tokens", _BERT_CHANGES
    ),
    "BertWordPieceCase": TokenizerType("vocab_files:build_bert_cased", _BERT, _BERT_CHANGES),
    "NullTokenizer": TokenizerType(
        "fileless:build_null",
        "vocab_size null_tokenizer_eod_id null_tokenizer_pad_id",
        "count eod within vocab_size, not after it",
    ),
    "NullMultimodalTokenizer": TokenizerType("fileless:build_null_multimodal", "vocab_size"),
    "ByteLevelTokenizer": TokenizerType(
        "fileless:build_byte_level", "special_tokens_in_text chat_template"
    ),
    "MultimodalTokenizer": TokenizerType(
        "chat:build_multimodal",
        f"{_CHAT} tokenizer_prompt_format image_tag_type force_system_message",
        wraps=True,
    ),
    "SFTTokenizer": TokenizerType(
        "chat:build_sft", f"{_CHAT} sft_tokenizer_prompt_format", wraps=True
    ),
    "MotionTokenizer": TokenizerType(
        "motion:build",
        "motion_codebook_size motion_levels motion_level_sizes motion_participants "
        "motion_spelling motion_markers",
        wraps=True,
    ),
    "PrunedTokenizer": TokenizerType("pruned:build", "pruned_id_map pruned_unmapped", wraps=True),
    "CharacterTokenizer": TokenizerType("vocab_files:build_character", f"{_MODEL} vocab_file"),
    "SymbolicTokenizer": TokenizerType(
        "fileless:build_symbolic", "symbolic_num_vocab symbolic_num_numbers symbolic_first_number"
    ),
}


def type_named(name: str | None) -> TokenizerType:
    if name not in TYPES:
        found = "No tokenizer_type is set" if name is None else f"Unknown tokenizer_type {name!r}"
        raise ConfigError(
            f"{found}. For a Hub name or a model's folder, give --tokenizer-type "
            "HuggingFaceTokenizer. A folder that megatok saved needs no type. The types are "
            f"{', '.join(TYPES)}."
        )
    return TYPES[name]


def register_tokenizer(
    name: str, build: "Callable[[TokenizerConfig], Tokenizer]", *, options: Iterable[str] = ()
) -> None:
    """Make `build_tokenizer` call `build` for `tokenizer_type=name`.

    `options` are the fields of `TokenizerConfig` that it reads; others get a warning when set.
    """
    if name in TYPES:
        raise ConfigError(f"The tokenizer type {name!r} exists already. Choose another name.")
    options = list(options)
    if unknown := sorted(set(options) - OPTION_TYPES.keys()):
        raise ConfigError(f"{', '.join(unknown)}: no such field of megatok.TokenizerConfig.")
    TYPES[name] = TokenizerType(build, " ".join(options))
