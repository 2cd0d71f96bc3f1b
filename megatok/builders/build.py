"""`build_tokenizer`: from options to a padded tokenizer."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megatok.builders.compat import compat_of
from megatok.builders.config import TokenizerConfig
from megatok.builders.table import TYPES, type_named
from megatok.errors import ConfigError, FileError
from megatok.files import read_text
from megatok.tokenizer import saved
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import Padding

logger = logging.getLogger("megatok")

_DEFAULT_BASE = "HuggingFaceTokenizer"
_FOR_EVERY_TYPE = {
    "tokenizer_type",
    "megatron_compat",
    "legacy_tokenizer",
    "trust_remote_code",
    "make_vocab_size_divisible_by",
    "tensor_model_parallel_size",
    "padded_vocab_size",
    "pad_vocab_size",
    "rank",
}


def build_tokenizer(args: object) -> Tokenizer:
    """The tokenizer that Megatron's Namespace, a dict or a `TokenizerConfig` describes.

    On a Namespace this sets `padded_vocab_size` if it is unset, as Megatron does.
    """
    config = TokenizerConfig.of(args)
    if folder := saved_folder(config):
        config = replace(config, tokenizer_model=str(folder), tokenizer_revision=None)
    tokenizer, used = _build(config)
    if not config.rank:
        _warn(config, tokenizer, ignored=config.given() - used - _FOR_EVERY_TYPE)
    return apply_padding(tokenizer, args)


def apply_padding(tokenizer: Tokenizer, args: object) -> Tokenizer:
    """Pad `tokenizer` as `args` say, and note the size in them if they are a Namespace."""
    config = TokenizerConfig.of(args)
    tokenizer.context.padding = Padding(
        multiple=config.make_vocab_size_divisible_by,
        tensor_parallel_size=config.tensor_model_parallel_size,
        preset_size=config.padded_vocab_size,
        enabled=config.pad_vocab_size,
    )
    padded_size = tokenizer.layout.padded_size
    is_namespace = not isinstance(args, Mapping | TokenizerConfig)
    if is_namespace and config.pad_vocab_size and config.padded_vocab_size is None:
        args.padded_vocab_size = padded_size  # type: ignore[attr-defined]
    return tokenizer


def build_base(config: TokenizerConfig) -> Tokenizer:
    """The tokenizer under a wrapper type: a saved folder, or one of `base_tokenizer_type`."""
    if _restored(config) is None:
        return _build(_base_config(config))[0]
    # The policy on special tokens is then the wrapper's alone.
    name = config.base_tokenizer_type
    config = replace(config, tokenizer_type=name, special_tokens_in_text="auto")
    _check_saved_type(config, "base_tokenizer_type")
    return _build(config)[0]


def saved_folder(config: TokenizerConfig) -> Path | None:
    """The folder that megatok saved, if `tokenizer_model` names one, here or on the Hub."""
    name = config.tokenizer_type
    if name in TYPES and TYPES[name].wraps:
        name = config.base_tokenizer_type
    if not config.tokenizer_model:
        return None
    on_hub = name in (None, _DEFAULT_BASE)  # the other types take just one file from there
    return saved.find(config.tokenizer_model, revision=config.tokenizer_revision, on_hub=on_hub)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in the errors of a backend, which sees only its content."""
    try:
        yield
    except FileError as error:
        raise FileError(
            f"Cannot load {path}: {error} Check the path and the tokenizer type, or copy it again."
        ) from error


def _build(config: TokenizerConfig) -> tuple[Tokenizer, set[str]]:
    """The tokenizer, and the options that went into it."""
    if _restores_whole(config):
        tokenizer = saved.load(str(_restored(config)), trust_remote_code=config.trust_remote_code)
        return tokenizer, _check_against_saved(config, tokenizer)
    kind, compat = type_named(config.tokenizer_type), compat_of(config)
    _refuse_foreign_metadata(config)
    used = kind.options_under(compat.name)
    if kind.wraps:
        used |= {"base_tokenizer_type", "tokenizer_model", "chat_template"}
        if _restored(config) is None:
            used |= type_named(_base_config(config).tokenizer_type).options_under(compat.name)
    config = replace(config, chat_template=_read_template(config.chat_template))
    tokenizer = kind.build(config)
    base = getattr(tokenizer, "base", None) if kind.wraps else None
    tokenizer.context.tokenizer_type = config.tokenizer_type
    tokenizer.context.megatron_compat = (base and base.context.megatron_compat) or compat.name
    if config.chat_template is not None and "chat_template" in used:
        tokenizer.context.chat_template = config.chat_template
    return tokenizer, used


def _base_config(config: TokenizerConfig) -> TokenizerConfig:
    name = config.base_tokenizer_type or _DEFAULT_BASE
    if type_named(name).wraps:
        raise ConfigError(
            f"base_tokenizer_type {name} is itself a wrapper. Build it, call save_pretrained, and "
            "give that folder as tokenizer_model."
        )
    # What the wrapper reads is its own, but for the policy on special tokens, which both follow.
    own = type_named(config.tokenizer_type).options_under("") - {"special_tokens_in_text"}
    defaults = TokenizerConfig()
    return replace(config, tokenizer_type=name, **{name: getattr(defaults, name) for name in own})


def _restored(config: TokenizerConfig) -> Path | None:
    """The local folder to restore. `build_tokenizer` has fetched one that is on the Hub."""
    return saved.find(config.tokenizer_model, on_hub=False) if config.tokenizer_model else None


def _restores_whole(config: TokenizerConfig) -> bool:
    folder, wanted = _restored(config), config.tokenizer_type
    if folder is None:
        return False
    if wanted not in (None, saved.saved_type(folder)) and type_named(wanted).wraps:
        return False
    _check_saved_type(config, "tokenizer_type")
    return True


def _check_saved_type(config: TokenizerConfig, option: str) -> None:
    found, wanted = saved.saved_type(str(_restored(config))), config.tokenizer_type
    if wanted not in (None, found, _DEFAULT_BASE):
        raise ConfigError(
            f"{config.tokenizer_model} holds a saved {found}, but {option} is {wanted}. "
            "Leave the type unset."
        )


def _check_against_saved(config: TokenizerConfig, tokenizer: Tokenizer) -> set[str]:
    """Refuse options that ask for other ids than the folder's. Returns those that were checked."""
    compat, policy = tokenizer.context.megatron_compat, tokenizer.special_tokens_in_text
    if compat and config.megatron_compat not in (None, compat):
        found = f"megatron_compat {compat}"
    elif config.special_tokens_in_text not in ("auto", policy):
        found = f"special_tokens_in_text {policy}"
    else:
        return {"tokenizer_model", "special_tokens_in_text", "metadata_path"}
    raise ConfigError(
        f"{config.tokenizer_model} was saved with {found}, and a saved tokenizer does not change. "
        "Leave that option unset, or build the tokenizer from its original files."
    )


def _refuse_foreign_metadata(config: TokenizerConfig) -> None:
    if config.metadata_path and config.megatron_compat == "core":
        raise ConfigError(
            f"--tokenizer-metadata {config.metadata_path} would make Megatron pick its own "
            "library or class, which megatok cannot follow. Drop it, and use --tokenizer-type "
            "and --chat-template."
        )


def _read_template(template: str | None) -> str | None:
    """A template has braces, so anything else is meant as the name of a file."""
    return template if template is None or "{" in template else read_text(Path(template))


def _warn(config: TokenizerConfig, tokenizer: Tokenizer, *, ignored: set[str]) -> None:
    restored = _restores_whole(config)
    if ignored:
        subject = "A saved tokenizer" if restored else config.tokenizer_type
        logger.warning("%s does not use %s: ignored.", subject, ", ".join(sorted(ignored)))
    if config.megatron_compat is None and _restored(config) is None:
        change = compat_change(config, tokenizer)
        if change:
            logger.warning(
                "Giving the ids of Megatron up to 0.16; later versions %s. "
                "Choose with --megatron-compat legacy or core.",
                change,
            )


def compat_change(config: TokenizerConfig, tokenizer: Tokenizer) -> str | None:
    """What `core` would change about this `legacy` tokenizer's ids."""
    kind = type_named(config.tokenizer_type)
    if kind.wraps:
        return type_named(_base_config(config).tokenizer_type).compat_changes
    if config.tokenizer_type == "HuggingFaceTokenizer":
        if config.special_tokens:
            return "append the given special tokens"
        if tokenizer.eod is None and tokenizer.sep is not None:
            return "end documents with the separator token"
    return kind.compat_changes
