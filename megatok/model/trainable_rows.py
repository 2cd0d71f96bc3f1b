"""Training some rows of the embedding and head, while all others stay bit-identical.

A mask on the gradient is not enough, since weight decay moves rows that have none. So the table is
frozen, and the chosen rows become a parameter of their own, in fp32: 16 bits would round away most
steps. Before each use they are copied into the table, whose gradient is routed back to them. The
layers keep their classes and their state dicts, so tying, saving and collectives work as before.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatok.errors import ConfigError
from megatok.model.outside_reads import ShownParameters, catch_gradient, stop_catching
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


class Rows(NamedTuple):
    ids: Tensor
    values: Tensor


OtherRows = Callable[[str], Rows | None]
"""Given a table's name, the rows to use just now in place of the trained ones, if any."""


def attach_rows(
    model: Model, ids: list[int], *, other_rows: OtherRows | None = None, frozen: bool = False
) -> None:
    """Make the rows of the sorted `ids` the only ones that learn, in place of any others."""
    tables = [table for table in find_tables(model) if table.can_learn]
    for table in tables:
        _check(table, ids)
    values = [read_rows(table, torch.tensor(ids)) for table in tables]
    release_rows(model)
    for table, own in zip(tables, values, strict=True):
        _attach(table, Rows(torch.tensor(ids), own), frozen=frozen)
    layers = _states(model)
    for layer, state in layers:
        state.other_rows, state.is_meant_frozen = other_rows, frozen
        if layer in tables[0].holders and tables[0].group is None:
            state.followers = [each for each, _ in layers]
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
        layer._parameters = dict(layer._parameters.items())
        for hook in state.hooks:
            hook.remove()
        for attribute, own in state.tables.items():
            stop_catching(layer._parameters[attribute])
            layer._parameters[attribute].requires_grad_(own.was_trainable)
            vars(layer).pop(attribute, None)
        for name in (*_row_names(state), _POSITIONS, _STATE, "_apply"):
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
    return next((state.ids for _, state in _states(model) if not state.is_meant_frozen), None)


def has_trained_rows(table: Table) -> bool:
    """Also if they were loaded, and are frozen."""
    return _STATE in vars(table.holders[0])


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


def read_rows(table: Table, ids: Tensor) -> Tensor:
    """As `Table.read`, but in fp32, and with the trained rows as the optimizer has them."""
    here, positions = table.locate(ids)
    found = _in_full_precision(table.rows[positions])
    if trained := _trained_among(table, positions):
        is_trained, rows, places = trained
        found[is_trained] = rows[places].to(found)
    whole = found.new_zeros(len(ids), *found.shape[1:])
    whole[here] = found
    return table.sum_over_ranks(whole)


def write_rows(table: Table, ids: Tensor, values: Tensor) -> None:
    """As `Table.write`, and also into the trained rows, which an optimizer may already hold."""
    table.write(ids, values)
    here, positions = table.locate(ids)
    if trained := _trained_among(table, positions):
        is_trained, rows, places = trained
        rows[places] = values.to(rows)[here][is_trained]


def _trained_among(table: Table, positions: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """Which `positions` are trained, all trained rows, and the places of the former in those."""
    layer = table.holders[0]
    rows = layer._parameters.get(f"trained_{table.attribute}")
    if rows is None:
        return None
    trained = getattr(layer, _POSITIONS)
    is_trained = torch.isin(positions, trained)
    return is_trained, rows.data, torch.searchsorted(trained, positions[is_trained])


def _in_full_precision(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


@contextmanager
def rows_released(model: Model) -> Iterator[None]:
    """A block in which the tables are plain, so that they can be written or replaced."""
    state = next((state for _, state in _states(model)), None)
    release_rows(model)
    try:
        yield
    finally:
        if state is not None:
            attach_rows(model, state.ids, other_rows=state.other_rows, frozen=state.is_meant_frozen)


class _OwnTable(NamedTuple):
    name: str
    axis: int
    was_trainable: bool


@dataclass
class _State:
    """What a layer needs to show the rows, and to undo it all."""

    ids: list[int]
    hooks: list[RemovableHandle]
    tables: dict[str, _OwnTable] = field(default_factory=dict)
    """By attribute."""
    other_rows: OtherRows | None = None
    followers: list[Any] = field(default_factory=list)
    """For the embedding, with which each pass begins: all layers that have trained rows."""
    borrows_weight: bool = False
    fused_accumulation: bool = False
    is_meant_frozen: bool = False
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


def _attach(table: Table, start: Rows, *, frozen: bool) -> None:
    here, positions = table.locate(start.ids)
    rows = nn.Parameter(start.values[here], not frozen)  # empty on a rank that has none of them
    vars(rows).update({k: v for k, v in vars(table.values).items() if k in _MEGATRON_MARKS})
    for layer in (*table.holders, *table.borrowers):
        state = vars(layer).get(_STATE) or _prepare(layer, start.ids.tolist(), positions)
        layer.register_parameter(f"trained_{table.attribute}", rows)
        if layer in table.borrowers:
            state.borrows_weight = True
        else:
            own = _OwnTable(table.name, table.axis, table.values.requires_grad)
            state.tables[table.attribute] = own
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
    vars(layer)["_apply"] = partial(_apply_but_for_precision, layer)
    layer._parameters = ShownParameters(layer._parameters, partial(_as_of_now, layer))
    layer.register_buffer(_POSITIONS, positions, persistent=False)
    if getattr(layer, "gradient_accumulation_fusion", False):  # it would bypass autograd
        state.fused_accumulation, layer.gradient_accumulation_fusion = True, False
    return state


def _states(model: Model) -> list[tuple[Any, _State]]:
    layers = dict.fromkeys(modules_of(model))
    return [(layer, vars(layer)[_STATE]) for layer in layers if _STATE in vars(layer)]


def _row_names(state: _State) -> list[str]:
    names = [f"trained_{attribute}" for attribute in state.tables]
    return [*names, "trained_weight"] if state.borrows_weight else names


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    with rows_released(model):
        return model.resize_token_embeddings(*args, **kwargs)


def _apply_but_for_precision(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """What `Module.to` and its like call. The rows move with the layer, but stay in fp32."""
    rows = {name: getattr(layer, name).data for name in _row_names(vars(layer)[_STATE])}
    type(layer)._apply(layer, *args, **kwargs)
    for name, exact in rows.items():
        if (cast := getattr(layer, name)).element_size() < exact.element_size():
            cast.grad, cast.data = None, exact.to(cast.device)
    return layer


# The hooks. They find everything through their layer, and so survive a deep copy. Those that
# keep books stay out of compiled graphs.


class _WithRows(torch.autograd.Function):
    """The table, with `rows` written into it. Only they get a gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, positions: Tensor, axis: int) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.axis, ctx.dtype = axis, rows.dtype
        _write(table, rows, positions, axis)
        return table.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        own = gradient.index_select(ctx.axis, ctx.saved_tensors[0]).to_dense()
        return None, own.movedim(ctx.axis, 0).to(ctx.dtype), None, None


def _write(table: Tensor, rows: Tensor, positions: Tensor, axis: int) -> None:
    # Through `data`: a tied head rewrites the values that the embedding has saved for backward.
    table.data.movedim(axis, 0).index_copy_(0, positions, rows.data.to(table.dtype))


def _with_rows(layer: Any, attribute: str, table: Tensor, axis: int = 0) -> Any:
    rows = getattr(layer, f"trained_{attribute}")
    return _WithRows.apply(table.detach(), rows, getattr(layer, _POSITIONS), axis)  # type: ignore[no-untyped-call]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(layer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    state: _State = vars(layer)[_STATE]
    _show_rows(layer)
    _check_rows_learn([layer], args)
    if state.followers:
        _begin_pass(layer, state)
    if state.borrows_weight and len(args) > 1:
        args = (args[0], _with_rows(layer, "weight", args[1]), *args[2:])
    elif state.borrows_weight and "weight" in kwargs:
        kwargs = {**kwargs, "weight": _with_rows(layer, "weight", kwargs["weight"])}
    return args, kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _as_of_now(layer: Any, attribute: str) -> Any:
    """A parameter. A table has the optimizer's last step, and the active adapter's rows."""
    state: _State = vars(layer)[_STATE]
    table, own = layer._parameters.get(attribute), state.tables.get(attribute)
    if own is None:
        return table
    if state.other_rows and (other := state.other_rows(own.name)):
        # A copy: the table itself may be waiting for the backward pass of the trained rows.
        values = other.values.to(table).movedim(0, own.axis)
        return table.detach().index_copy(own.axis, other.ids.to(table.device), values)
    _write(table, getattr(layer, f"trained_{attribute}"), getattr(layer, _POSITIONS), own.axis)
    return table


def _show_rows(layer: Any) -> None:
    state: _State = vars(layer)[_STATE]
    for attribute, own in state.tables.items():
        shown = _as_of_now(layer, attribute)
        if shown is layer._parameters.get(attribute):
            shown = _with_rows(layer, attribute, shown, own.axis)
        # An instance attribute hides the parameter, until `_after_forward` takes it away.
        vars(layer)[attribute] = shown


def _begin_pass(embedding: Any, state: _State) -> None:
    """Make each table fit to be read from outside its layer."""
    first_node = vars(embedding)["weight"].grad_fn
    for layer in state.followers:
        _update_own_tables(layer)
        for attribute, own in vars(layer)[_STATE].tables.items():
            rows, positions = getattr(layer, f"trained_{attribute}"), getattr(layer, _POSITIONS)
            if first_node is not None and rows.requires_grad:
                table = layer._parameters.get(attribute)
                catch_gradient(table, rows, positions, own.axis, first_node)


def _after_forward(layer: Any, *_: Any) -> None:
    for attribute in vars(layer)[_STATE].tables:
        vars(layer).pop(attribute, None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_model(model: Any, *_: Any) -> None:
    """A fused loss, such as TRL's, reads the head's weight and never calls the head."""
    layers = _head_layers(model)
    for layer in layers:
        _show_rows(layer)
    _check_rows_learn(layers)


def _after_model(model: Any, *_: Any) -> None:
    for layer in _head_layers(model):
        _after_forward(layer)


def _head_layers(model: Any) -> list[Any]:
    head = model.get_output_embeddings()
    return [] if head is None else [layer for layer, _ in _states(head)]


def _check_rows_learn(layers: list[Any], inputs: Sequence[Any] = ()) -> None:
    """`layers` show their rows: one layer, or a head and PEFT's copies of it, of which one runs."""
    shown = [vars(layer)[name] for layer in layers for name in vars(layer)[_STATE].tables]
    if not (shown and torch.is_grad_enabled()) or any(each.requires_grad for each in shown):
        return
    layer, state = layers[0], vars(layers[0])[_STATE]
    # from_pretrained leaves a model in evaluation mode, and some loops train it so.
    is_training = layer.training or any(getattr(each, "requires_grad", False) for each in inputs)
    if state.is_meant_frozen or not is_training:
        return
    if not all(getattr(layer, name).requires_grad for name in _row_names(state)):
        raise ConfigError(
            "This model is being trained, but the rows of train_only_rows have been frozen since, "
            "as get_peft_model and a TRL trainer's peft_config= do. Call get_peft_model first, "
            "then train_only_rows, and make the optimizer or trainer last. If the rows are to stay "
            "as they are, call train_only_rows(model, None) before you freeze them."
        )
    if layer.training and not state.warned:
        state.warned = True
        logger.warning(
            "The active adapter has a frozen copy of the rows of train_only_rows. To train them "
            "with it, call train_only_rows again."
        )


def _update_own_tables(layer: Any, *_: Any) -> None:
    for attribute, own in vars(layer)[_STATE].tables.items():
        rows = getattr(layer, f"trained_{attribute}")
        _write(layer._parameters.get(attribute), rows, getattr(layer, _POSITIONS), own.axis)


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
            rows = loaded.movedim(vars(layer)[_STATE].tables[attribute].axis, 0)
            state_dict[prefix + name] = rows[getattr(layer, _POSITIONS).to(loaded.device)]
