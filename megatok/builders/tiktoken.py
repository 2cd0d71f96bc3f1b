"""The builder of TikTokenizer."""

from collections import Counter
from collections.abc import Sequence

from megatok.builders.compat import LEGACY, compat_of
from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError
from megatok.io.files import read_text
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tokenizer.formats.rank_files import RankFile, read_rank_file
from megatok.tokenizer.tiktoken import TikTokenizer

_FILE_NAMES = ("tekken.json", "tokenizer.model", "tiktoken.model", "original/tokenizer.model")
_MEGATRON_VOCAB_SIZE = 131072
_MAX_SPECIAL_TOKENS = 1 << 20


def build(config: TokenizerConfig) -> Tokenizer:
    path = config.location("tokenizer_model").fetch(_FILE_NAMES)
    file = read_rank_file(read_text(path), str(path))
    slots = config.tiktoken_num_special_tokens
    if not config.was_given("tiktoken_num_special_tokens") and file.special_count is not None:
        slots = file.special_count
    whole = _MEGATRON_VOCAB_SIZE if file.specials_first else len(file.tokens) + slots
    size = config.vocab_size or file.vocab_size or whole
    if not 0 <= slots <= min(size - 256, _MAX_SPECIAL_TOKENS):
        raise ConfigError(
            f"A vocabulary of {size} cannot hold {slots} special tokens and the 256 bytes. "
            "Raise --vocab-size, or lower --tiktoken-num-special-tokens."
        )
    if len(file.tokens) + slots < size:
        raise ConfigError(
            f"{path} has {len(file.tokens)} tokens, and with {slots} special tokens that is fewer "
            f"than the vocab_size of {size}. Pass --vocab-size {len(file.tokens) + slots} or less."
        )
    tokens = file.tokens[: size - slots]
    first_special = 0 if file.specials_first else len(tokens)
    return TikTokenizer(
        tokens=tokens,
        pattern=_pattern(config, file),
        specials=_specials(config, file, range(first_special, first_special + slots)),
        specials_first=file.specials_first,
        parse_special=config.parses_special(auto=compat_of(config).parses_special),
    )


def _pattern(config: TokenizerConfig, file: RankFile) -> str:
    default = compat_of(config).tiktoken_pattern if file.specials_first else None
    pattern = config.tiktoken_pattern or file.pattern or default
    if pattern is None:
        raise ConfigError(
            f"{config.tokenizer_model} does not say how text is split. Pass --tiktoken-pattern "
            f"with {', '.join(PATTERNS)} or a regex."
        )
    return PATTERNS.get(pattern, pattern)


def _specials(config: TokenizerConfig, file: RankFile, ids: range) -> list[str]:
    given = {names for names in (config.tiktoken_special_tokens, config.special_tokens) if names}
    if len(given) > 1:
        raise ConfigError("tiktoken_special_tokens and special_tokens differ. Give only one list.")
    names: Sequence[str] = (
        given.pop() if given else file.specials or compat_of(config).tiktoken_specials
    )
    if len(names) > len(ids):
        raise ConfigError(
            f"{len(names)} special tokens do not fit into {len(ids)} ids. "
            "Raise --tiktoken-num-special-tokens."
        )
    missing = [name for name in LEGACY.tiktoken_specials if name not in names]
    if missing and file.specials_first:
        raise ConfigError(f"The special tokens lack {' and '.join(missing)}. Add to the list.")
    specials = [*names, *(f"<SPECIAL_{token_id}>" for token_id in ids[len(names) :])]
    for name, count in Counter(specials).items():
        if count > 1 or not name:
            raise ConfigError(f"The special token {name!r} is empty or occurs twice. Remove it.")
    return specials
