"""Where Megatron's two tokenizer systems give different ids for the same flags."""

from dataclasses import dataclass

from megatok.builders.config import TokenizerConfig


@dataclass(frozen=True, kw_only=True)
class Compat:
    name: str
    null_appends_eod: bool
    sentencepiece_appends_specials: bool
    llama2_prepends_bos: bool
    tiktoken_pattern: str | None
    tiktoken_specials: tuple[str, ...]
    parses_special: bool
    """For TikTokenizer, GPT2BPETokenizer and the BERT types."""
    borrows_roles: bool
    appends_special_tokens: bool
    original_bert: bool


LEGACY = Compat(
    name="legacy",
    null_appends_eod=True,
    sentencepiece_appends_specials=True,
    llama2_prepends_bos=True,
    tiktoken_pattern=None,
    tiktoken_specials=("<unk>", "<s>", "</s>"),
    parses_special=False,
    borrows_roles=False,
    appends_special_tokens=False,
    original_bert=True,
)
CORE = Compat(
    name="core",
    null_appends_eod=False,
    sentencepiece_appends_specials=False,
    llama2_prepends_bos=False,
    tiktoken_pattern="v2",
    tiktoken_specials=("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"),
    parses_special=True,
    borrows_roles=True,
    appends_special_tokens=True,
    original_bert=False,
)


def compat_of(config: TokenizerConfig) -> Compat:
    return CORE if config.megatron_compat == "core" else LEGACY
