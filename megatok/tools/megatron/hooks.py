"""The few functions of Megatron-LM that `megatok launch` replaces or wraps."""

import copy
import importlib
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from importlib.util import find_spec
from typing import Any

from megatok.builders.build import apply_padding, build_tokenizer
from megatok.builders.collectives import Ranks
from megatok.builders.config import TokenizerConfig
from megatok.builders.distributed import check_agreement
from megatok.builders.flags import add_tokenizer_args
from megatok.errors import MissingDependencyError, first_line
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import saved_folder
from megatok.tools.megatron.compat import choose_compat
from megatok.tools.megatron.data import check_data

logger = logging.getLogger("megatok")

_LEGACY_BUILDER = "megatron.training.tokenizer"
# Megatron 0.15 and 0.16 use the first two in one job: for the global tokenizer and the datasets'.
_BUILDERS = (
    _LEGACY_BUILDER,
    "megatron.core.tokenizers.text.utils.build_tokenizer",
    "megatron.core.tokenizers.utils.build_tokenizer",
)


class Hooks:
    """One job's hooks. Each takes the function that it stands in for, then that one's arguments."""

    def __init__(self) -> None:
        self._args = Namespace()
        self._config: TokenizerConfig | None = None
        self._tokenizer: Tokenizer | None = None
        self._checked = False
        self._data_has_masks = False

    def install(self) -> None:
        try:
            importlib.import_module("megatron.training")
        except ImportError as error:
            raise MissingDependencyError(
                f"Cannot import megatron.training: {first_line(error)} Launch a script that lies "
                "in a Megatron-LM checkout, or install megatron-core 0.19 or later, and triton."
            ) from error
        _wrap("megatron.training.arguments", "parse_args", self._parse_args)
        _wrap("megatron.training.initialize", "_initialize_distributed", self._join_ranks)
        builders = list(filter(_exists, _BUILDERS))
        if not builders:
            raise _unknown_megatron("build_tokenizer")
        for module in builders:
            _wrap(module, "build_tokenizer", self._build_tokenizer)
        with suppress(MissingDependencyError):  # older versions save no tokenizer
            _wrap("megatron.training.checkpointing", "save_tokenizer_assets", _save_whole_folder)

        from megatron.core.datasets import blended_megatron_dataset_builder as datasets

        builder = datasets.BlendedMegatronDatasetBuilder
        builder.build = _around(builder.build, self._build_datasets)

    def _parse_args(
        self, parse: Callable[..., Namespace], extra_args_provider: Any = None, *a: Any, **kw: Any
    ) -> Namespace:
        def add_flags(parser: ArgumentParser) -> ArgumentParser:
            if extra_args_provider is not None:
                parser = extra_args_provider(parser)  # first, so that the script's flags win
            parser.add_argument(
                "--allow-tokenizer-mismatch",
                action="store_true",
                help="train on data whose manifest names a tokenizer that does not fit",
            )
            return add_tokenizer_args(parser)

        self._args = args = parse(add_flags, *a, **kw)
        # The script would fill an unset type with its default, which a saved folder refuses.
        model = getattr(args, "tokenizer_model", None)
        is_open = model and getattr(args, "tokenizer_type", None) is None
        if is_open and (folder := saved_folder.find(str(model), revision=args.tokenizer_revision)):
            args.tokenizer_model, args.tokenizer_type = str(folder), saved_folder.saved_type(folder)
        return args

    def _build_tokenizer(self, _stock: Any, given: Any, **_: Any) -> Tokenizer:
        # From 0.21 `given` is a section of the arguments, without our flags or the parallel size.
        options = Namespace(**(vars(self._args) | vars(given)))
        config = replace(TokenizerConfig.of(options), padded_vocab_size=None)
        if self._tokenizer is None or config != self._config:
            compat, reason = choose_compat(config, options, installed=_installed_compat(config))
            self._tokenizer = build_tokenizer(replace(config, megatron_compat=compat))
            self._config, self._checked = config, False
            if not config.rank:
                logger.info(
                    "%r, megatron_compat %s (%s), fingerprint %s",
                    self._tokenizer,
                    self._tokenizer.context.megatron_compat,
                    reason,
                    self._tokenizer.fingerprint,
                )
        # Megatron pads a section itself, and expects whole arguments to come back padded.
        is_whole = hasattr(given, "tensor_model_parallel_size")
        return apply_padding(self._tokenizer, given if is_whole else options)

    def _join_ranks(self, initialize: Callable[..., Any], *a: Any, **kw: Any) -> Any:
        result = initialize(*a, **kw)
        self._check()
        return result

    def _build_datasets(self, build: Callable[[Any], Any], builder: Any) -> Any:
        self._check()  # for scripts that make their own process group, or none
        if self._data_has_masks:
            from megatok.data.samples.sft_dataset import MegatronPackedSFTDataset

            builder.cls = MegatronPackedSFTDataset
        return build(builder)

    def _check(self) -> None:
        """Collective. Megatron builds its tokenizer too early for this: there is no group yet."""
        tokenizer = self._tokenizer
        if tokenizer is None or self._checked:
            return
        ranks = Ranks()
        if len(ranks.members) > 1:
            check_agreement(tokenizer)
        self._data_has_masks = ranks.from_first(lambda: check_data(self._args, tokenizer))
        self._checked = True


def _save_whole_folder(
    save: Callable[..., None], tokenizer: Any, config: Any, *a: Any, **kw: Any
) -> None:
    """Megatron calls `save_pretrained` for this type alone; of others it copies some files."""
    config = copy.copy(config)
    config.tokenizer_type = "HuggingFaceTokenizer"
    save(tokenizer, config, *a, **kw)


def _installed_compat(config: TokenizerConfig) -> str:
    from megatron.core.package_info import MAJOR, MINOR

    # The new system kept NullTokenizer's extra id for one more release.
    old_null = config.tokenizer_type == "NullTokenizer" and (MAJOR, MINOR) < (0, 18)
    return "legacy" if old_null or _exists(_LEGACY_BUILDER) else "core"


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # one of its parents
        return False


def _wrap(module: str, name: str, hook: Callable[..., Any]) -> None:
    """Put `hook` around a function, also in the modules that have imported it by name."""
    stock = getattr(importlib.import_module(module), name, None)
    if stock is None:
        raise _unknown_megatron(f"{module}.{name}")
    wrapped = _around(stock, hook)
    for module_name, loaded in list(sys.modules.items()):
        if (
            module_name.startswith("megatron.")
            and getattr(loaded, "__dict__", {}).get(name) is stock
        ):
            setattr(loaded, name, wrapped)


def _around(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(stock)(lambda *a, **kw: hook(stock, *a, **kw))


def _unknown_megatron(missing: str) -> MissingDependencyError:
    return MissingDependencyError(
        f"This Megatron has no {missing}, so megatok cannot take its tokenizer's place. Upgrade "
        "megatok, or pass a saved folder with --tokenizer-metadata and run the script directly."
    )
