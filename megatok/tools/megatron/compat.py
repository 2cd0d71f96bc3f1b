"""Which of Megatron's two tokenizer systems a launched job follows."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatok.builders.build import build_tokenizer, compat_change, saved_folder
from megatok.builders.config import TokenizerConfig
from megatok.data.store.manifest import read_manifest
from megatok.errors import ConfigError, FileError
from megatok.tools.megatron.data import data_prefixes, is_tokenized

# What Megatron puts into a folder of checkpoints, or into one checkpoint.
_CHECKPOINT_FILES = ("latest_*", "iter_*", "release", "*metadata*")


def choose_compat(config: TokenizerConfig, args: Namespace, *, installed: str) -> tuple[Any, str]:
    """The value for `megatron_compat`, and where it comes from. It is never a risky guess."""
    if config.megatron_compat:
        return config.megatron_compat, "from the flag"
    if saved_folder(config):
        return None, "from the saved folder"
    prefixes = list(filter(is_tokenized, data_prefixes(args)))
    for prefix in prefixes:  # every rank comes here, so leave the other manifests to one of them
        with suppress(FileError):  # which also reports the damaged ones
            manifest = read_manifest(prefix)
            if manifest and manifest.tokenizer.megatron_compat:
                return manifest.tokenizer.megatron_compat, f"from the manifest of {prefix}"
    earlier = _checkpoint(args) or next(iter(prefixes), None)
    if earlier and (change := _change(config)):
        raise ConfigError(
            f"{earlier} does not say which of Megatron's tokenizer systems made it, and for "
            f"{config.tokenizer_type} the ids differ: versions after 0.16 {change}. Pass "
            "--megatron-compat legacy if Megatron up to 0.16 made it, else --megatron-compat core."
        )
    return installed, "as the installed Megatron"


def _checkpoint(args: Namespace) -> str | None:
    """The checkpoint that the job loads. A first run's `--load` names a folder without one."""
    for name in ("load", "pretrained_checkpoint"):
        if location := getattr(args, name, None):
            found = (path for each in _CHECKPOINT_FILES for path in Path(location).glob(each))
            if "://" in location or any(found):
                return str(location)
    return None


def _change(config: TokenizerConfig) -> str | None:
    legacy = replace(config, megatron_compat="legacy", rank=1)  # only rank 0 logs
    try:
        return compat_change(legacy, build_tokenizer(legacy))
    except ConfigError:  # then nothing was ever made by the legacy system with these options
        return None
