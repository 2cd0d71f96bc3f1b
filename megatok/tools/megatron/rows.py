"""The embedding and the head of a Megatron job: new rows, frozen rows, and padding rows."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatok.errors import ConfigError
from megatok.model.padding import mask_padding_logits
from megatok.model.starts import plan_starts, write_starts
from megatok.model.tables import Table, tables_in
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import Layout
from megatok.tools.megatron.checkpoints import Checkpoint
from megatok.tools.megatron.patching import Function, wrap

# With these, a rank does not hold its tensor-parallel share of the rows as one plain tensor.
_SHARD_ROWS = ("use_megatron_fsdp", "use_torch_fsdp2")
# These keep or change the weights where we cannot put the older rows back.
_HIDE_WEIGHTS = (
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "optimizer_cuda_graph",
    "embedding_min_norm",
)


def check_growth(checkpoint: Checkpoint, padded_size: int, args: Namespace) -> None:
    """Refuse a load into a larger vocabulary that Megatron would get wrong or fail on."""
    _refuse_flags(args, _SHARD_ROWS, "Adding tokens to a checkpoint")
    is_resized = checkpoint.padded_size not in (None, padded_size)
    if is_resized and not checkpoint.is_resizable:
        raise ConfigError(
            f"The embedding has to grow from {checkpoint.padded_size:,} to {padded_size:,} rows, "
            f"but {checkpoint.location} has the format 'torch', which cannot be resized. Convert "
            "it first, with its own tokenizer and --ckpt-convert-format torch_dist."
        )
    is_flat = is_resized and args.use_distributed_optimizer
    if _resumes_optimizer(checkpoint, args) and (is_flat or args.use_precision_aware_optimizer):
        raise ConfigError(
            f"This job adds tokens, and the state of its optimizer in {checkpoint.location} cannot "
            "follow. Give the checkpoint as --pretrained-checkpoint, or add --no-load-optim."
        )


def add_rows(
    chunks: Sequence[nn.Module], optimizer: Any, tokenizer: Tokenizer, new: range, args: Namespace
) -> None:
    """Give each id in `new` its own row. Collective."""
    starts = plan_starts(tokenizer, new, texts=dict(getattr(args, "start_token", None) or ()))
    tables = _tables(chunks)
    for table in tables:
        if table.size < new.stop:
            raise ConfigError(
                f"The {table.name} has {table.size:,} rows here, too few for {new.stop:,} ids. "
                "Raise --padded-vocab-size, and shard it by tensor parallelism alone."
            )
    write_starts(tables, dict(zip(new, starts, strict=True)), known=new.start)
    for table in tables:
        # Megatron leaves zeros, whose logit of 0 would outrank every token in many models.
        padding = torch.arange(new.stop, table.size)
        filler = table.filler(new.start)
        table.write(padding, filler.expand(len(padding), *filler.shape))
        if optimizer is not None:
            _copy_to_optimizer(table, optimizer, first_id=new.start)


def _copy_to_optimizer(table: Table, optimizer: Any, *, first_id: int) -> None:
    """Its own copy of the weights would undo the new rows at the first step.

    Megatron's `reload_model_params` would round all of that copy to the model's precision.
    """
    values = table.values.data.view(-1)
    first = table.values[: max(first_id - table.first_id, 0)].numel()
    for each in _simple_optimizers(optimizer):
        if stepped := _stepped_values(each, table.values):
            start, own = stepped
            first_own = max(first - start, 0)
            offloaded = getattr(each.optimizer, "param_to_fp32_param", {})  # to the CPU
            further = [copy for key, copy in offloaded.items() if key.data_ptr() == own.data_ptr()]
            for copy in (own, *further):
                copy.data[first_own:] = values[start + first_own : start + len(own)]


def check_flags(args: Namespace) -> None:
    if getattr(args, "train_only_new_rows", False):
        _refuse_flags(args, _SHARD_ROWS + _HIDE_WEIGHTS, "--train-only-new-rows")
    if getattr(args, "mask_padding_logits", False):
        _refuse_flags(args, ["use_legacy_models"], "--mask-padding-logits")


def freeze_rows(chunks: Sequence[nn.Module], optimizer: Any, count: int) -> None:
    """Keep the first `count` rows bit-identical.

    Their gradient is cleared, so that it takes no part in clipping. Weight decay and momentum move
    them all the same, so each step also puts them back. Unlike `train_only_rows`, this adds no
    parameter: the checkpoints stay Megatron's own, and so does its tying across pipeline stages.
    """
    frozen = {  # how many of each parameter's values, counted from its start
        table.values: table.values[: max(count - table.first_id, 0)].numel()
        for table in _tables(chunks)
        if table.values.requires_grad
    }

    def step_without_gradients(step: Function) -> Any:
        for parameter, size in frozen.items():
            parameter.main_grad.view(-1)[:size] = 0  # type: ignore[attr-defined]
        return step()

    wrap(optimizer, "step", step_without_gradients)
    for each in _simple_optimizers(optimizer):
        older = []
        for parameter, size in frozen.items():
            if stepped := _stepped_values(each, parameter):
                start, own = stepped
                older.append(own[: max(size - start, 0)])
        _undo_steps(each.optimizer, older)


def mask_padding(head: Any, vocab_size: int) -> None:
    """Apply `mask_padding_logits` to what a model's `output_layer` gives."""
    ranks = head.tp_group
    layout = Layout(
        vocab_size=vocab_size, padded_size=head.output_size, tensor_parallel_size=ranks.size()
    )

    def mask(_head: Any, _inputs: Any, outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        logits, bias = outputs
        is_gathered = logits.shape[-1] == layout.padded_size
        return mask_padding_logits(logits, layout, None if is_gathered else ranks.rank()), bias

    head.register_forward_hook(mask)


def _refuse_flags(args: Namespace, options: Sequence[str], subject: str) -> None:
    for option in options:
        if getattr(args, option, None):
            raise ConfigError(
                f"{subject} does not work with --{option.replace('_', '-')}. Drop it."
            )


def _resumes_optimizer(checkpoint: Checkpoint, args: Namespace) -> bool:
    root, _, name = checkpoint.location.rpartition("/")
    is_pretrained = root.rstrip("/") == str(args.pretrained_checkpoint).rstrip("/")
    return not (args.finetune or args.no_load_optim or is_pretrained or name == "release")


def _tables(chunks: Sequence[nn.Module]) -> list[Table]:
    return [table for chunk in chunks for table in tables_in(chunk)]


def _simple_optimizers(optimizer: Any) -> Iterator[Any]:
    """Megatron's optimizers that each hold one of torch's."""
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _simple_optimizers(each)
    elif not optimizer.is_stub_optimizer:
        yield optimizer


def _stepped_values(optimizer: Any, parameter: Tensor) -> tuple[int, Tensor] | None:
    """What `optimizer` updates in place of `parameter`, flat, and where in it that starts.

    That is its fp32 copy of a 16-bit parameter. The distributed optimizer has only a slice.
    """
    if not hasattr(optimizer, "model_param_gbuf_map"):
        whole = getattr(parameter, "main_param", parameter)
        is_own = any(whole is each for each in optimizer.get_parameters())
        return (0, whole.data.view(-1)) if is_own else None
    if parameter not in optimizer.model_param_gbuf_map:
        return None
    share = optimizer._get_model_param_range_map(parameter)["param"]
    own = getattr(parameter, "main_param", None)
    return share.start, (parameter.view(-1)[share.start : share.end] if own is None else own).data


def _undo_steps(optimizer: torch.optim.Optimizer, tensors: Sequence[Tensor]) -> None:
    """Hooks on torch's optimizer run before Megatron passes its result on to the model."""
    kept: list[Tensor] = []

    def keep(*_: Any) -> None:
        kept[:] = [each.clone() for each in tensors]

    def put_back(*_: Any) -> None:
        for each, before in zip(tensors, kept, strict=True):
            each.copy_(before)
        kept.clear()

    optimizer.register_step_pre_hook(keep)
    optimizer.register_step_post_hook(put_back)
