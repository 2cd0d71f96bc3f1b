"""`build_tokenizer`: from options to a padded tokenizer."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatok.builders.added_tokens import ADDING_OPTIONS, add_tokens
from megatok.builders.compat import compat_of
from megatok.builders.config import PADDING_OPTIONS, ROLE_OPTIONS, TokenizerConfig
from megatok.builders.renaming import rename_known_tokens, rename_tokens
from megatok.builders.roles import choose_known_roles, choose_roles
from megatok.builders.table import TYPES, type_named
from megatok.errors import ConfigError
from megatok.io.files import existing_path, read_text
from megatok.tokenizer.base import Tokenizer, Wrapper
from megatok.tokenizer.core.layout import Padding
from megatok.tokenizer.formats.saved_folder import find, read_index, saved_type
from megatok.tokenizer.loading import load_saved

logger = logging.getLogger("megatok")

_DEFAULT_BASE = "HuggingFaceTokenizer"
_FOR_EVERY_TYPE = {
    "tokenizer_type",
    "megatron_compat",
    "legacy_tokenizer",
    "trust_remote_code",
    "engine",
    *PADDING_OPTIONS,
    "rank",
    "rename_tokens",
    *ADDING_OPTIONS,
    *ROLE_OPTIONS.values(),
}
_FOR_A_SAVED_TOKENIZER = {
    "tokenizer_model",
    "special_tokens_in_text",
    "chat_template",
    "metadata_path",
}
# The options of wrappers, with the names that they are saved under.
_SAVED_AS = {
    "chat_template": "chat_template",
    "sft_tokenizer_prompt_format": "prompt_format",
    "tokenizer_prompt_format": "prompt_format",
    "image_tag_type": "image_tag_type",
    "force_system_message": "force_system_message",
    "motion_codebook_size": "codebook_size",
    "motion_levels": "levels",
    "motion_level_sizes": "level_sizes",
    "motion_markers": "markers",
    "motion_participants": "participants",
    "pruned_unmapped": "unmapped",
}
_LIKE_A_PATH = re.compile(r"[^{]*\.(jinja2?|j2|json|txt)|[\w.~-]*/[^{\s]+", re.IGNORECASE)


def build_tokenizer(args: object) -> Tokenizer:
    """The tokenizer that Megatron's Namespace, a dict or a `TokenizerConfig` describes.

    On a Namespace this sets `padded_vocab_size` if it is unset, as Megatron does.
    """
    config = TokenizerConfig.of(args)
    folder = saved_folder(config)
    if folder:
        config = replace(config, tokenizer_model=str(folder), tokenizer_revision=None)
    if folder and not _wraps_saved(config, folder):
        tokenizer = _edit(_restore_whole(config, folder), config)
        subject, used, warnings = "A saved tokenizer", _FOR_A_SAVED_TOKENIZER, []
    else:
        tokenizer = _edit(_build(config, base_folder=folder), config)
        subject, used = str(config.tokenizer_type), _options_used(config, base_folder=folder)
        warnings = tokenizer.warnings()
    if ignored := config.given() - used - _FOR_EVERY_TYPE:
        warnings.append(
            f"{subject} does not use {', '.join(sorted(ignored))}: ignored."
            + _wrapper_that_uses(ignored)
        )
    is_open = config.megatron_compat is None and not folder
    if is_open and (change := compat_change(config, tokenizer)):
        warnings.append(
            f"Giving the ids of Megatron up to 0.16; later versions {change}. "
            "Choose with --megatron-compat legacy or core."
        )
    if not config.rank:
        for warning in warnings:
            logger.warning(warning)
    return apply_padding(tokenizer, args)


def _wrapper_that_uses(options: set[str]) -> str:
    """Advice, if only the type is missing."""
    names = [
        name for name, kind in TYPES.items() if kind.wraps and options <= kind.options_under("")
    ]
    return f" That takes --tokenizer-type {' or '.join(names)}." if names else ""


def _edit(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """Apply the options that every type takes. A role may name a token that the others gave."""
    return choose_roles(add_tokens(rename_tokens(tokenizer, config), config), config)


def apply_padding(tokenizer: Tokenizer, args: object) -> Tokenizer:
    """Give `tokenizer` the padding and engine in `args`. A Namespace gets the padded size."""
    config = TokenizerConfig.of(args)
    padding = Padding(
        multiple=config.make_vocab_size_divisible_by,
        tensor_parallel_size=config.tensor_model_parallel_size,
        preset_size=config.padded_vocab_size,
        enabled=config.pad_vocab_size,
    )
    tokenizer.note(padding=padding, engine=config.engine)
    padded_size = tokenizer.layout.padded_size
    is_namespace = not isinstance(args, Mapping | TokenizerConfig)
    if is_namespace and config.pad_vocab_size and config.padded_vocab_size is None:
        args.padded_vocab_size = padded_size  # type: ignore[attr-defined]
    return tokenizer


def saved_folder(config: TokenizerConfig) -> Path | None:
    """The folder that megatok saved, if `tokenizer_model` names one, here or on the Hub."""
    name = config.tokenizer_type
    if name in TYPES and TYPES[name].wraps:
        name = config.base_tokenizer_type
    if not config.tokenizer_model:
        return None
    on_hub = name in (None, _DEFAULT_BASE)  # the other types take just one file from there
    return find(config.tokenizer_model, revision=config.tokenizer_revision, on_hub=on_hub)


def published_source(config: TokenizerConfig) -> TokenizerConfig | None:
    """The options of the HuggingFaceTokenizer that `config` builds, alone or as a base, if any."""
    if saved_folder(config):
        return None
    if config.tokenizer_type == "PrunedTokenizer" and config.pruned_id_map is None:
        return None  # its folder is read another way
    own = _base_config(config) if type_named(config.tokenizer_type).wraps else config
    return own if own.tokenizer_type == "HuggingFaceTokenizer" else None


def _wraps_saved(config: TokenizerConfig, folder: Path) -> bool:
    """Whether a saved folder is the base of a new wrapper, and not the whole tokenizer."""
    wanted, held = config.tokenizer_type, read_index(folder).tokenizer
    if wanted == held.tokenizer_type == "MotionTokenizer" and config.was_given("motion_spelling"):
        return config.motion_spelling != held.settings.get("spelling")  # a further codebook
    return wanted not in (None, held.tokenizer_type) and type_named(wanted).wraps


def _restore_whole(config: TokenizerConfig, folder: Path) -> Tokenizer:
    """The saved tokenizer under no new wrapper. Only one with no prompt format takes a template."""
    tokenizer = _restore(config, folder, type_option="tokenizer_type")
    template = _read_template(config.chat_template)
    template = template and tokenizer.chosen_template(template)
    if template and "{" not in template:
        raise _unchangeable(folder, f"no chat template named {template!r:.60}")
    config = replace(config, chat_template=template)
    held = read_index(folder).tokenizer
    own = TYPES[held.tokenizer_type].options_under("") if held.tokenizer_type in TYPES else set()
    settings = _with_every_size(held.settings)
    for option in sorted(own & _SAVED_AS.keys()):
        name, wanted = _SAVED_AS[option], getattr(config, option)
        wanted = list(wanted) if isinstance(wanted, tuple) else wanted
        is_asked = config.was_given(option) and wanted is not None
        if is_asked and settings.get(name, wanted) != wanted:
            raise _unchangeable(folder, f"{option} {settings[name]!r:.60}")
    if template not in (None, tokenizer.chat_template) and "chat_template" not in held.settings:
        tokenizer.note(chat_template=template, named_templates=None)
    return tokenizer


def _with_every_size(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A codebook's size can be given in two ways, and is saved in one."""
    if "spelling" not in settings:
        return settings
    sizes = settings.get("level_sizes") or [settings["codebook_size"]] * settings["levels"]
    return {"codebook_size": max(sizes), "levels": len(sizes), "level_sizes": sizes, **settings}


def _restore(config: TokenizerConfig, folder: Path, *, type_option: str) -> Tokenizer:
    """The saved tokenizer, unless an option asks for other ids than it gives."""
    held, wanted = saved_type(folder), getattr(config, type_option)
    if wanted not in (None, held, _DEFAULT_BASE):
        raise ConfigError(
            f"{folder} holds a saved {held}, but {type_option} is {wanted}. Leave the type unset."
        )
    tokenizer = load_saved(folder, trust_remote_code=config.trust_remote_code)
    compat, in_text = tokenizer.context.megatron_compat, tokenizer.special_tokens_in_text
    if compat and config.megatron_compat not in (None, compat):
        found = f"megatron_compat {compat}"
    elif config.special_tokens_in_text not in ("auto", in_text):
        found = f"special_tokens_in_text {in_text}"
    elif config.tokenizer_hf_no_include_special_tokens and (tokenizer.prefix or tokenizer.suffix):
        found = "the ids around a text that tokenizer_hf_no_include_special_tokens leaves out"
    else:
        return tokenizer
    raise _unchangeable(folder, found)


def _unchangeable(folder: Path, found: str) -> ConfigError:
    return ConfigError(
        f"{folder} was saved with {found}, and a saved tokenizer does not change. "
        "Leave that option unset, or build the tokenizer from its original files."
    )


def _build(config: TokenizerConfig, *, base_folder: Path | None = None) -> Tokenizer:
    """A new tokenizer of the config's type. A wrapper goes over `base_folder`, if there is one."""
    kind, compat = type_named(config.tokenizer_type), compat_of(config).name
    _refuse_foreign_metadata(config)
    config = replace(config, chat_template=_read_template(config.chat_template))
    if kind.wraps:
        tokenizer = kind.build(config, partial(_build_base, config, base_folder))
        assert isinstance(tokenizer, Wrapper)
        compat = tokenizer.base.context.megatron_compat or compat
    else:
        tokenizer = kind.build(config)
    tokenizer.note(tokenizer_type=config.tokenizer_type, megatron_compat=compat)
    template = config.chat_template
    if template is not None and "chat_template" in _options_used(config, base_folder=base_folder):
        # It may name one of the templates that came with the vocabulary.
        owner = tokenizer.base if kind.wraps and isinstance(tokenizer, Wrapper) else tokenizer
        source = template and owner.chosen_template(template)
        tokenizer.note(chat_template=source, named_templates=None)
    return tokenizer


def _build_base(config: TokenizerConfig, folder: Path | None) -> Tokenizer:
    if folder is None:
        base = _build(_base_config(config))
    else:
        # How special tokens in text are treated is then the wrapper's choice alone.
        unchosen = replace(config, special_tokens_in_text="auto")
        base = _restore(unchosen, folder, type_option="base_tokenizer_type")
    # Before the wrapper looks for a free token to pad with, or adds one that it lacks.
    return choose_known_roles(rename_known_tokens(base, config), config)


def _base_config(config: TokenizerConfig) -> TokenizerConfig:
    name = config.base_tokenizer_type or _DEFAULT_BASE
    if type_named(name).wraps:
        raise ConfigError(
            f"base_tokenizer_type {name} is itself a wrapper. Build it, call save_pretrained, and "
            "give that folder as tokenizer_model."
        )
    # What the wrapper reads is its own, but both treat special tokens in text alike.
    own = type_named(config.tokenizer_type).options_under("") - {"special_tokens_in_text"}
    defaults = TokenizerConfig()
    return replace(config, tokenizer_type=name, **{name: getattr(defaults, name) for name in own})


def _options_used(config: TokenizerConfig, *, base_folder: Path | None) -> set[str]:
    kind = type_named(config.tokenizer_type)
    used = kind.options_under(compat_of(config).name)
    if kind.wraps:
        used |= {"base_tokenizer_type", "tokenizer_model", "chat_template"}
        if base_folder is None:
            used |= _options_used(_base_config(config), base_folder=None)
    return used


def _refuse_foreign_metadata(config: TokenizerConfig) -> None:
    if config.metadata_path and config.megatron_compat == "core":
        raise ConfigError(
            f"--tokenizer-metadata {config.metadata_path} would make Megatron pick its own "
            "library or class, which megatok cannot follow. Drop it, and use --tokenizer-type "
            "and --chat-template."
        )


def _read_template(template: str | None) -> str | None:
    """As in Megatron, a file's name or else the template. A missing file must not be a template."""
    if not template:
        return template
    path = existing_path(template)
    if path and path.is_file():
        return read_text(path)
    return read_text(Path(template)) if _LIKE_A_PATH.fullmatch(template) else template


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
