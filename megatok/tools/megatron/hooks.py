"""The functions of Megatron-LM that `megatok launch` replaces or wraps."""

import copy
import logging
import multiprocessing
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatok.builders.build import apply_padding, build_tokenizer
from megatok.builders.collectives import Ranks
from megatok.builders.config import TokenizerConfig
from megatok.builders.distributed import check_agreement
from megatok.errors import ConfigError, MissingDependencyError
from megatok.tokenizer.base import Tokenizer
from megatok.tools.megatron import packed, rows, stopping
from megatok.tools.megatron.checkpoints import (
    CHECKPOINTING,
    COMPAT,
    FINGERPRINT,
    FIRST_NEW_ID,
    Checkpoint,
    watching_loads,
    write_tokenizer,
)
from megatok.tools.megatron.compat import LEGACY_BUILDER, choose_compat
from megatok.tools.megatron.data_hooks import DataHooks
from megatok.tools.megatron.flags import (
    add_launch_flags,
    complete_saved_type,
    has_flag,
    keep_secrets_out,
)
from megatok.tools.megatron.installation import running_arguments
from megatok.tools.megatron.patching import (
    Function,
    exists,
    named_arguments,
    unknown_megatron,
    wrap,
    wrap_everywhere,
    wrapped,
)
from megatok.tools.megatron.resuming import learned_ids, restore_options

logger = logging.getLogger("megatok")

_TRAINING = "megatron.training.training"
# Megatron 0.15 and 0.16 use the first two in one job: for the global tokenizer and the datasets'.
_BUILDERS = (
    LEGACY_BUILDER,
    "megatron.core.tokenizers.text.utils.build_tokenizer",
    "megatron.core.tokenizers.utils.build_tokenizer",
)
# The tokens with which megatron.rl fills up rollouts, if a tokenizer of its own has no pad.
_ROLLOUT_PADS = ("<|finetune_right_pad_id|>", "<SPECIAL_233>", "<SPECIAL_999>")


class Hooks:
    """One job's hooks, in the order in which it reaches them."""

    def __init__(self) -> None:
        self._parsed = Namespace()
        self._flags = Namespace()
        """The arguments as they were typed, before Megatron or a checkpoint changed any."""
        self._config: TokenizerConfig | None = None
        self._tokenizer: Tokenizer | None = None
        self._data: DataHooks | None = None
        self._last_saved: str | None = None

    def install(self) -> None:
        from megatron.core.datasets import blended_megatron_dataset_builder as datasets
        from megatron.core.models.common.language_module.language_module import LanguageModule

        builders = list(filter(exists, _BUILDERS))
        if not builders:
            raise unknown_megatron("build_tokenizer")
        # On the class, since Megatron's tools each make a parser of their own.
        wrap(ArgumentParser, "parse_known_args", self._parse_flags)
        wrap_everywhere(CHECKPOINTING, "load_args_from_checkpoint", self._use_checkpoint_args)
        for module in builders:
            wrap_everywhere(module, "build_tokenizer", self._build_tokenizer)
        wrap_everywhere("megatron.training.initialize", "_initialize_distributed", self._join_ranks)
        wrap_everywhere(_TRAINING, "setup_model_and_optimizer", self._set_up)
        wrap(LanguageModule, "setup_embeddings_and_output_layer", self._set_up_head)
        wrap_everywhere(CHECKPOINTING, "load_checkpoint", self._load_checkpoint)
        wrap(datasets.BlendedMegatronDatasetBuilder, "__init__", self._configure_datasets)
        wrap(datasets.BlendedMegatronDatasetBuilder, "build", self._build_datasets)
        wrap_everywhere(_TRAINING, "build_pretraining_data_loader", self._build_loader)
        wrap_everywhere(CHECKPOINTING, "save_checkpoint", self._save_checkpoint)
        with suppress(MissingDependencyError):  # older versions save no tokenizer
            wrap_everywhere(CHECKPOINTING, "save_tokenizer_assets", self._save_tokenizer_assets)

    @property
    def _args(self) -> Namespace:
        return running_arguments() or self._parsed

    # Flags and the tokenizer.

    def _parse_flags(self, parse: Function, parser: ArgumentParser, *a: Any, **kw: Any) -> Any:
        if not has_flag(parser, "--tokenizer-type"):
            return parse(parser, *a, **kw)
        if not has_flag(parser, "--tensor-model-parallel-size"):
            # A tool's workers build their own tokenizers, and only forked ones inherit the hooks.
            multiprocessing.set_start_method("fork", force=True)
        add_launch_flags(parser)  # last, so that the script's flags win
        args, unknown = parse(parser, *a, **kw)
        keep_secrets_out(args)
        complete_saved_type(args)
        packed.prepare_arguments(args)
        self._parsed, self._flags = args, copy.copy(args)
        return args, unknown

    def _use_checkpoint_args(self, load: Function, args: Namespace, *a: Any, **kw: Any) -> Any:
        found: list[Checkpoint] = []
        with watching_loads(found.append):
            result = load(args, *a, **kw)
        if not found:
            return result
        if args.use_tokenizer_model_from_checkpoint_args:
            restore_options(found[0], args, self._flags)
        if getattr(self._flags, "padded_vocab_size", None) is None:
            size = found[0].padded_size
            has_own = args.tokenizer_type and not args.use_tokenizer_model_from_checkpoint_args
            is_outgrown = size and has_own and self._built(args).vocab_size > size
            args.padded_vocab_size = None if is_outgrown else size
        return result

    def _build_tokenizer(self, _stock: Function, given: Any, **_: Any) -> Tokenizer:
        # From 0.21 `given` is a section of the arguments, without our flags or the parallel size.
        options = Namespace(**(vars(self._args) | vars(given)))
        # Megatron pads a section itself, and expects whole arguments to come back padded.
        is_whole = hasattr(given, "tensor_model_parallel_size")
        return apply_padding(self._built(options), given if is_whole else options)

    def _built(self, args: Namespace) -> Tokenizer:
        """The job's one tokenizer. It is built again only if its options have changed."""
        config = replace(TokenizerConfig.of(args), padded_vocab_size=None)
        if self._tokenizer is not None and config == self._config:
            return self._tokenizer
        compat, reason = choose_compat(config, args)
        tokenizer = build_tokenizer(replace(config, megatron_compat=compat))
        stopping.install_for(tokenizer)
        self._tokenizer, self._config, self._data = tokenizer, config, None
        self._tell(
            "%r, megatron_compat %s (%s), fingerprint %s",
            tokenizer,
            tokenizer.context.megatron_compat,
            reason,
            tokenizer.fingerprint,
        )
        if getattr(args, "tokenizer_keep_history_thinking", False):
            self._tell("--tokenizer-keep-history-thinking is ignored: the chat template decides.")
        if getattr(args, "perform_rl_step", False) and tokenizer.pad < 0:
            pads = (*map(tokenizer.token_id, _ROLLOUT_PADS), tokenizer.eod, 0)
            tokenizer.pad = next(each for each in pads if each is not None)
            self._tell("It has no pad token, so id %d fills up the rollouts.", tokenizer.pad)
        return tokenizer

    # The checks at start-up. Megatron builds its tokenizer too early for them: there is no group.

    def _join_ranks(self, initialize: Function, *a: Any, **kw: Any) -> Any:
        result = initialize(*a, **kw)
        self._check()  # every time: after an in-process restart, a spare rank comes for its first
        return result

    def _check(self) -> DataHooks:
        """Collective."""
        self._data = data = DataHooks(self._args, self._tokenizer)
        if self._tokenizer is not None:
            if len(Ranks().members) > 1:
                check_agreement(self._tokenizer)
            data.check()
        return data

    def _data_hooks(self) -> DataHooks:
        return self._data or self._check()  # some scripts make their own process group, or none

    # The model.

    def _set_up(self, set_up: Function, *a: Any, **kw: Any) -> Any:
        rows.check_flags(self._args)
        if not getattr(self._args, "train_only_new_rows", False):
            return set_up(*a, **kw)
        chunks, optimizer, *_ = result = set_up(*a, **kw)
        first_new = getattr(self._args, FIRST_NEW_ID, None)
        if first_new is None:
            raise ConfigError(
                "--train-only-new-rows finds no new rows. Start from a checkpoint with fewer ids "
                "than this job's tokenizer (--pretrained-checkpoint), or drop the flag."
            )
        if optimizer is not None:
            rows.freeze_rows(chunks, optimizer, first_new)
        self._tell("The rows of the ids below %d are frozen.", first_new)
        return result

    def _set_up_head(self, set_up: Function, model: Any) -> None:
        set_up(model)
        is_wanted = getattr(self._args, "mask_padding_logits", False)
        if is_wanted and self._tokenizer and model.post_process:
            rows.mask_padding(model.output_layer, self._tokenizer.vocab_size)

    def _load_checkpoint(self, load: Function, *a: Any, **kw: Any) -> Any:
        tokenizer, args = self._tokenizer, self._args
        if tokenizer is None:
            return load(*a, **kw)
        new, loaded = range(0), None

        def examine(checkpoint: Checkpoint) -> None:
            nonlocal new, loaded
            loaded = checkpoint
            known = Ranks().from_first(lambda: learned_ids(checkpoint, tokenizer, args))
            new = range(known or tokenizer.vocab_size, tokenizer.vocab_size)
            if new:
                rows.check_growth(checkpoint, tokenizer.layout.padded_size, args)
                setattr(args, FIRST_NEW_ID, new.start)
            elif hasattr(checkpoint.args, FIRST_NEW_ID):
                setattr(args, FIRST_NEW_ID, getattr(checkpoint.args, FIRST_NEW_ID))

        with watching_loads(examine):
            iteration, *_ = result = load(*a, **kw)
        if loaded and iteration:
            self._data_hooks().resume(loaded, iteration)
        if new:
            call = named_arguments(load, *a, **kw)
            rows.add_rows(call["ddp_model"], call["optimizer"], tokenizer, new, args)
            self._tell("The ids %d to %d are new, and have been given rows.", new[0], new[-1])
        return result

    # Datasets and checkpoints.

    def _configure_datasets(
        self,
        initialize: Function,
        builder: Any,
        cls: type,
        sizes: Any,
        is_built_on_rank: Function,
        config: Any,
    ) -> None:
        cls, config = self._data_hooks().configure(cls, sizes, config)
        initialize(builder, cls, sizes, is_built_on_rank, config)

    def _build_datasets(self, build: Function, builder: Any) -> Any:
        return self._data_hooks().build(build, builder)

    def _build_loader(self, build: Function, *a: Any, **kw: Any) -> Any:
        call = named_arguments(build, *a, **kw)
        if self._data:
            self._data.note_loader(call["dataset"], call["consumed_samples"])
        return build(*a, **kw)

    def _save_checkpoint(self, save: Function, *a: Any, **kw: Any) -> Any:
        from megatron.training.checkpointing import get_checkpoint_name

        if self._tokenizer is None:
            return save(*a, **kw)
        setattr(self._args, FINGERPRINT, self._tokenizer.fingerprint)
        setattr(self._args, COMPAT, self._tokenizer.context.megatron_compat)
        if self._data:
            self._data.store()
        call = named_arguments(save, *a, **kw)
        is_local = (
            call.get("non_persistent_ckpt") and self._args.non_persistent_ckpt_type == "local"
        )
        if is_local or not Ranks().is_first:  # a local checkpoint has no folder
            return save(*a, **kw)

        # Megatron asks for this name between writing the weights and declaring them complete.
        def name_tracker(stock: Function, root: str) -> Any:
            release = call.get("release", False)
            self._write_tokenizer(
                get_checkpoint_name(root, call["iteration"], release, return_base_dir=True)
            )
            return stock(root)

        with wrapped(CHECKPOINTING, "get_checkpoint_tracker_filename", name_tracker):
            return save(*a, **kw)

    def _save_tokenizer_assets(self, save: Function, *a: Any, **kw: Any) -> None:
        checkpoint = named_arguments(save, *a, **kw)["checkpoint_path"]
        if checkpoint != self._last_saved and Ranks().is_first:
            self._write_tokenizer(checkpoint)

    def _write_tokenizer(self, checkpoint: str) -> None:
        if self._tokenizer is not None:
            write_tokenizer(self._tokenizer, checkpoint)
            self._last_saved = checkpoint

    def _tell(self, message: str, *values: object) -> None:
        if not getattr(self._args, "rank", 0):
            logger.info(message, *values)
