"""Which of Megatron's two tokenizer systems a launched job follows."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatok.builders.build import build_tokenizer, compat_change, saved_folder
from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError, FileError
from megatok.tools.megatron.checkpoints import find_checkpoint
from megatok.tools.megatron.data import data_paths, open_tokenized
from megatok.tools.megatron.installation import megatron_version
from megatok.tools.megatron.patching import exists

LEGACY_BUILDER = "megatron.training.tokenizer"


def choose_compat(config: TokenizerConfig, args: Namespace) -> tuple[Any, str]:
    """The value for `megatron_compat`, and where it comes from. It is never a risky guess."""
    if config.megatron_compat:
        return config.megatron_compat, "from the flag"
    if saved_folder(config):
        return None, "from the saved folder"
    checkpoint = find_checkpoint(args)
    if checkpoint and (compat := checkpoint.compat()):
        return compat, f"from the checkpoint {checkpoint.location}"
    if checkpoint and checkpoint.is_stock:  # it never saw a manifest, so none can speak for it
        _ask_if_it_matters(config, checkpoint.location)
    silent = checkpoint and checkpoint.location
    for path in data_paths(args):  # every rank comes here, so it stops at the first manifest
        if dataset := open_tokenized(path):
            silent = silent or path
            with suppress(FileError):  # a damaged manifest is reported when the data is checked
                if dataset.manifest and (compat := dataset.manifest.tokenizer.megatron_compat):
                    return compat, f"from the manifest of {path}"
    if silent:
        _ask_if_it_matters(config, silent)
    return _installed_compat(config), "as the installed Megatron"


def _ask_if_it_matters(config: TokenizerConfig, earlier: str) -> None:
    legacy = replace(config, megatron_compat="legacy", rank=1)  # only rank 0 logs
    try:
        change = compat_change(legacy, build_tokenizer(legacy))
    except ConfigError:  # then nothing was ever made by the legacy system with these options
        return
    if change:
        raise ConfigError(
            f"{earlier} does not say which of Megatron's tokenizer systems made it, and for "
            f"{config.tokenizer_type} the ids differ: versions after 0.16 {change}. Pass "
            "--megatron-compat legacy if Megatron up to 0.16 made it, else --megatron-compat core."
        )


def _installed_compat(config: TokenizerConfig) -> str:
    # The new system kept NullTokenizer's extra id for one more release.
    old_null = config.tokenizer_type == "NullTokenizer" and megatron_version() < (0, 18)
    return "legacy" if old_null or exists(LEGACY_BUILDER) else "core"
