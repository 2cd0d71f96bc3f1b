"""Builders of the three SentencePiece types."""

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError
from megatok.io.files import naming, read_bytes
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer, sentinels
from megatok.tokenizer.sentencepiece import SentencePieceTokenizer

_FILE_NAMES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model")


def build_plain(config: TokenizerConfig) -> Tokenizer:
    return _load(config, parse_special=config.parses_special(auto=False))


def build_llama2(config: TokenizerConfig) -> Tokenizer:
    add_bos = compat_of(config).llama2_prepends_bos
    return _load(config, add_bos=add_bos, parse_special=config.parses_special(auto=False))


def build_with_specials(config: TokenizerConfig) -> Tokenizer:
    if not compat_of(config).sentencepiece_appends_specials:
        return build_plain(config)
    # Megatron parses the tokens that it appends, with BOS, EOS and pad, but not the model's others.
    base = _load(config, parse_special=config.parses_special(auto=False))
    roles = {role: f"<{role.upper()}>" for role in ("cls", "sep", "eod", "mask")}
    for role in ("pad", "bos", "eos"):
        own = base.roles.named().get(role)
        roles[role] = f"<{role.upper()}>" if own is None else base.inv_vocab[own]
    extra = sentinels(config.vocab_extra_ids)
    return ExtendedTokenizer(
        base,
        tokens=[*roles.values(), *extra],
        roles=roles,
        additional=extra,
        parse_special=config.parses_special(auto=True),
        reopen=True,
    )


def _load(config: TokenizerConfig, *, parse_special: bool, add_bos: bool = False) -> Tokenizer:
    if config.megatron_compat == "core":  # legacy Megatron never reads these options
        _refuse_core_modes(config)
    path = config.location("tokenizer_model").fetch(_FILE_NAMES)
    model = read_bytes(path)
    with naming(path):
        return SentencePieceTokenizer(model=model, add_bos=add_bos, parse_special=parse_special)


def _refuse_core_modes(config: TokenizerConfig) -> None:
    if config.tokenizer_sentencepiece_legacy or config.special_tokens:
        raise ConfigError(
            "--tokenizer-sentencepiece-legacy, which --tokenizer-special-tokens needs here, is "
            "refused: in Megatron it leaves no eod token and does not give the legacy ids. "
            "For those, use --megatron-compat legacy. To add tokens, use --add-special-tokens."
        )
    if not config.tokenizer_sentencepiece_ignore_extra_whitespaces:
        raise ConfigError(
            "--no-tokenizer-sentencepiece-ignore-extra-whitespaces is refused: Megatron marks "
            "spaces with U+262F for it, and so loses that character from texts. Use a model "
            "trained with remove_extra_whitespaces=false."
        )
