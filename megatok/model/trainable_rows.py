"""Training some rows of the embedding and head, while all others stay bit-identical.

A mask on the gradient is not enough, since weight decay moves rows that have none. So the table is
frozen, and the chosen rows become a parameter of their own. Before each use they are copied into
the table, whose gradient is routed back to them. The layers keep their classes and their state
dicts, so tying, saving and megatron-core's collectives work as before.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatok.errors import ConfigError
from megatok.model.tables import (
    Model,
    Table,
    find_tables,
    modules_of,
    peft_model_in,
    transformers_model_in,
)

logger = logging.getLogger("megatok")

_STATE = "_megatok_trained_rows"
_MODEL_HOOKS = "_megatok_hooks"
_ALTERED = "_megatok_altered_ids"
_POSITIONS = "trained_positions"
# Megatron's optimizer reads these to tell a shard from a copy, and to choose a learning rate.
_MEGATRON_MARKS = (
    "tensor_model_parallel",
    "partition_dim",
    "partition_stride",
    "allreduce",
    "is_embedding_or_output_parameter",
)


def attach_rows(model: Model, ids: list[int]) -> None:
    """Make the rows of the sorted `ids` the only ones that learn, in place of any others."""
    tables = find_tables(model)
    for table in tables:
        _check(table, ids)
    release_rows(model)
    for table in tables:
        _attach(table, ids)
    note_altered(model, ids)
    if (inner := transformers_model_in(model)) is None:
        return
    # Its own method makes a new head, which would silently stop learning.
    inner.resize_token_embeddings = partial(_resize_token_embeddings, inner)
    # PEFT calls the inner model's `forward`, which runs no hooks.
    for caller in {inner, peft_model_in(model)} - {None}:
        vars(caller)[_MODEL_HOOKS] = [
            caller.register_forward_pre_hook(_before_model),
            caller.register_forward_hook(_after_model, always_call=True),
        ]


def release_rows(model: Model) -> None:
    """Undo `attach_rows`. What the rows have learned stays in the tables."""
    update_tables(model)
    for layer, state in _states(model):
        for hook in state.hooks:
            hook.remove()
        for attribute, was_trainable in state.was_trainable.items():
            layer.get_parameter(attribute).requires_grad_(was_trainable)
        for name in (*_row_names(state), _POSITIONS, _STATE):
            delattr(layer, name)
        if state.fused_accumulation:
            layer.gradient_accumulation_fusion = True
    for module in modules_of(model):
        for hook in vars(module).pop(_MODEL_HOOKS, ()):
            hook.remove()
    if (inner := transformers_model_in(model)) is not None:
        vars(inner).pop("resize_token_embeddings", None)


def trained_ids(model: Model) -> list[int] | None:
    """The ids that `train_only_rows` was last given."""
    return next((state.ids for _, state in _states(model)), None)


def altered_ids(model: Model) -> set[int]:
    """The ids whose rows were ever trained or loaded, also if they have been frozen again."""
    table = find_tables(model)[0]
    return {each for each in getattr(table.holders[0], _ALTERED, ()) if each < table.size}


def note_altered(model: Model, ids: list[int]) -> None:
    setattr(find_tables(model)[0].holders[0], _ALTERED, altered_ids(model).union(ids))


def update_tables(model: Model) -> None:
    """Bring the optimizer's last step into the tables."""
    for layer, _ in _states(model):
        _update_own_tables(layer)


def update_rows(model: Model) -> None:
    """Bring what was written into the tables into the rows, which an optimizer may already hold."""
    for layer, state in _states(model):
        for attribute in state.was_trainable:
            written = layer.get_parameter(attribute).data[getattr(layer, _POSITIONS)]
            getattr(layer, f"trained_{attribute}").data.copy_(written)


@contextmanager
def rows_released(model: Model) -> Iterator[None]:
    """A block in which the tables are plain, so that they can be written or replaced."""
    ids = trained_ids(model)
    release_rows(model)
    try:
        yield
    finally:
        if ids is not None:
            attach_rows(model, ids)


@dataclass
class _State:
    """What a layer needs to undo it all. It names no other layer, so it may be copied alone."""

    ids: list[int]
    hooks: list[RemovableHandle]
    was_trainable: dict[str, bool] = field(default_factory=dict)
    """For each of the layer's own tables, by attribute."""
    borrows_weight: bool = False
    fused_accumulation: bool = False
    warned: bool = False


def _check(table: Table, ids: list[int]) -> None:
    if not ids:
        raise ConfigError("There are no ids to train. Give some, or None to train all rows again.")
    if ids[0] < 0 or ids[-1] >= table.size:
        raise ConfigError(
            f"The id {ids[0] if ids[0] < 0 else ids[-1]} has no row among the {table.size} of the "
            f"{table.name}. Call grow_embeddings first."
        )
    # Both act on the whole table's gradient, and would miss that of the rows.
    if getattr(table.values, "shared_embedding", False):
        raise ConfigError(
            "This embedding is tied to a head on another pipeline stage, and their rows would "
            "drift apart. Untie them, or use megatok launch --train-only-new-rows."
        )
    if getattr(getattr(table.holders[0], "config", None), "defer_embedding_wgrad_compute", False):
        raise ConfigError(
            "--defer-embedding-wgrad-compute would leave the rows untrained. Drop it."
        )


def _attach(table: Table, ids: list[int]) -> None:
    _, positions = table.locate(torch.tensor(ids))
    rows = nn.Parameter(table.values.data[positions])  # empty on a rank that has none of them
    vars(rows).update({k: v for k, v in vars(table.values).items() if k in _MEGATRON_MARKS})
    for layer in (*table.holders, *table.borrowers):
        state = vars(layer).get(_STATE) or _prepare(layer, ids, positions)
        layer.register_parameter(f"trained_{table.attribute}", rows)
        if layer in table.borrowers:
            state.borrows_weight = True
        else:
            state.was_trainable[table.attribute] = table.values.requires_grad
    table.values.requires_grad_(False)
    table.values.grad = None


def _prepare(layer: Any, ids: list[int], positions: Tensor) -> _State:
    hooks = [
        layer.register_forward_pre_hook(_before_forward, with_kwargs=True),
        layer.register_forward_hook(_after_forward, always_call=True),
        layer.register_state_dict_pre_hook(_update_own_tables),
        layer.register_state_dict_post_hook(_hide_rows),
        layer.register_load_state_dict_pre_hook(_load_rows),
    ]
    state = vars(layer)[_STATE] = _State(ids, hooks)
    layer.register_buffer(_POSITIONS, positions, persistent=False)
    if getattr(layer, "gradient_accumulation_fusion", False):  # it would bypass autograd
        state.fused_accumulation, layer.gradient_accumulation_fusion = True, False
    return state


def _states(model: Model) -> list[tuple[Any, _State]]:
    layers = dict.fromkeys(modules_of(model))
    return [(layer, vars(layer)[_STATE]) for layer in layers if _STATE in vars(layer)]


def _row_names(state: _State) -> list[str]:
    names = [f"trained_{attribute}" for attribute in state.was_trainable]
    return [*names, "trained_weight"] if state.borrows_weight else names


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    with rows_released(model):
        return model.resize_token_embeddings(*args, **kwargs)


# The hooks. They find everything through their layer, and so survive a deep copy.


class _WithRows(torch.autograd.Function):
    """The table, with `rows` written into it. Only they get a gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        _write(table, rows, positions)
        return table.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient.index_select(0, ctx.saved_tensors[0]).to_dense(), None


def _write(table: Tensor, rows: Tensor, positions: Tensor) -> None:
    # Through `data`: a tied head rewrites the values that the embedding has saved for backward.
    table.data.index_copy_(0, positions, rows.data)


def _with_rows(layer: Any, attribute: str, table: Tensor) -> Any:
    rows = getattr(layer, f"trained_{attribute}")
    return _WithRows.apply(table.detach(), rows, getattr(layer, _POSITIONS))  # type: ignore[no-untyped-call]


def _before_forward(layer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    state: _State = vars(layer)[_STATE]
    _warn_if_frozen(layer, state)
    _show_rows(layer)
    if state.borrows_weight and len(args) > 1:
        args = (args[0], _with_rows(layer, "weight", args[1]), *args[2:])
    elif state.borrows_weight and "weight" in kwargs:
        kwargs = {**kwargs, "weight": _with_rows(layer, "weight", kwargs["weight"])}
    return args, kwargs


def _show_rows(layer: Any) -> None:
    for attribute in vars(layer)[_STATE].was_trainable:
        # An instance attribute hides the parameter, until `_after_forward` takes it away.
        vars(layer)[attribute] = _with_rows(layer, attribute, getattr(layer, attribute))


def _after_forward(layer: Any, *_: Any) -> None:
    for attribute in vars(layer)[_STATE].was_trainable:
        vars(layer).pop(attribute, None)


def _before_model(model: Any, *_: Any) -> None:
    """A fused loss, such as TRL's, reads the head's weight and never calls the head."""
    for layer in _head_layers(model):
        _show_rows(layer)


def _after_model(model: Any, *_: Any) -> None:
    for layer in _head_layers(model):
        _after_forward(layer)


def _head_layers(model: Any) -> list[Any]:
    head = model.get_output_embeddings()
    return [] if head is None else [layer for layer, _ in _states(head)]


def _warn_if_frozen(layer: Any, state: _State) -> None:
    frozen = not getattr(layer, _row_names(state)[0]).requires_grad
    if frozen and layer.training and torch.is_grad_enabled() and not state.warned:
        state.warned = True
        logger.warning(
            "The rows of train_only_rows have been frozen since, as get_peft_model does, and do "
            "not learn. Call train_only_rows again."
        )


def _update_own_tables(layer: Any, *_: Any) -> None:
    for attribute in vars(layer)[_STATE].was_trainable:
        rows = getattr(layer, f"trained_{attribute}")
        _write(layer._parameters[attribute], rows, getattr(layer, _POSITIONS))


def _hide_rows(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _row_names(vars(layer)[_STATE]):
        del state_dict[prefix + name]


def _load_rows(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _row_names(vars(layer)[_STATE]):
        attribute = name.removeprefix("trained_")
        own, loaded = layer._parameters.get(attribute), state_dict.get(prefix + attribute)
        if own is None or loaded is None or loaded.shape != own.shape:  # torch reports the last
            state_dict[prefix + name] = getattr(layer, name)
        else:
            state_dict[prefix + name] = loaded[getattr(layer, _POSITIONS).to(loaded.device)]
