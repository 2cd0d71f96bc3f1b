"""Changing a model's tables, and making sure that it then reads unchanged text as before."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from megatok.errors import ConfigError, MismatchError, first_line, library_failure
from megatok.model.architecture import shapes_by_config
from megatok.model.config_ids import configs_of, named_ids
from megatok.model.tables import USUAL_TABLES, Model, find_tables, transformers_model_in

logger = logging.getLogger("megatok")

_REMEDY = "It is left as it was. Rename its unused tokens instead, with --rename-tokens."
_PROBES = 8
_LEAST_TOLERANCE = 1e-4  # of the largest logit: sums over a table of another size round otherwise


def resize(model: Model, size: int) -> None:
    """Give every table `size` rows. The values of the added ones are left to the caller."""
    for table in find_tables(model):
        table.resize(size)
    # transformers would miss some tables and replace the head, but it knows the config.
    if (inner := transformers_model_in(model)) is not None:
        inner.resize_token_embeddings(size, mean_resizing=False)


def enlarge(model: Model, size: int, *, known: int) -> None:
    """Bring each table to at least `size` rows. The added ones are fillers."""
    tables = find_tables(model)
    old_sizes = [table.size for table in tables]
    if all(table.size >= size for table in tables if table.name in USUAL_TABLES):
        return
    if any(table.group is not None for table in tables):
        raise ConfigError(
            f"This megatron-core model has {min(old_sizes)} rows, and its shards cannot move. "
            f"Build it with a padded_vocab_size of at least {size}."
        )
    resize(model, max(size, *old_sizes))
    for table, old_size in zip(find_tables(model), old_sizes, strict=True):
        table.rows[old_size:] = table.filler(known)


@contextmanager
def checked_change(model: Model, kept: Mapping[int, int]) -> Iterator[None]:
    """A block that changes a transformers model, and is undone if the logits of `kept` ids move.

    `kept` gives the later id of each one whose rows are to stay. Other models are not checked.
    """
    inner = transformers_model_in(model)
    if inner is None:
        yield
        return
    _check_sizes(inner)
    ids = _probes(inner, kept)
    before = _outputs_if_it_runs(inner, ids)
    with _undone_on_failure(inner):
        yield
        _check_config(inner)
        if before is not None:
            _compare(inner, before, [kept[each] for each in ids])


def _check_sizes(model: Any) -> None:
    embedding, *others = find_tables(model)
    for table in others:
        if table.name not in USUAL_TABLES and table.size != embedding.size:
            raise ConfigError(
                f"This {type(model).__name__} has {embedding.size:,} rows in its embedding but "
                f"{table.size:,} in {table.name}, so it treats ids by their ranges, and those "
                f"cannot change. {_REMEDY}"
            )


def _check_config(model: Any) -> None:
    """Some configs count their rows in another way, so that the saved model would not load."""
    shapes = {}
    with suppress(ConfigError):
        shapes = shapes_by_config(model)
    tables = {table.values for table in find_tables(model)}
    for name, values in model.named_parameters():
        if values in tables and shapes.get(name, values.shape) != values.shape:
            raise ConfigError(
                f"The config of a {type(model).__name__} cannot give its {name} the shape "
                f"{tuple(values.shape)}, so it could not be loaded again. {_REMEDY}"
            )


def _probes(model: Any, kept: Mapping[int, int]) -> list[int]:
    """A few ids from all over the vocabulary. One that the config names may ask for an image."""
    plain = sorted(kept.keys() - named_ids(model)) or sorted(kept)
    return plain[:: max(len(plain) // _PROBES, 1)][-_PROBES:]


def _outputs_if_it_runs(model: Any, ids: list[int]) -> Tensor | None:
    if not ids:  # every token is merged with others
        return None
    try:
        return _outputs(model, ids)
    except Exception as error:  # such as a model that needs an image, or a GPU that it is not on
        logger.warning(
            "This %s does not run on ids alone here, so its logits are not compared before and "
            "after the change: %s",
            type(model).__name__,
            first_line(error),
        )
        return None


def _compare(model: Any, before: Tensor, ids: list[int]) -> None:
    problem = f"This {type(model).__name__} cannot follow the change of its vocabulary"
    with library_failure(MismatchError, problem, _REMEDY):
        after = _outputs(model, ids)
        if (last := min(table.size for table in find_tables(model)) - 1) not in named_ids(model):
            _outputs(model, [*ids, last])  # a table that we missed would be too short for it
    tolerance = max(2 * torch.finfo(model.dtype).eps, _LEAST_TOLERANCE) * before.abs().max()
    if (moved := (after - before).abs().max()) > tolerance:
        raise MismatchError(
            f"{problem}: the logits of unchanged text move by {moved:.3g}, so it uses ids for more "
            f"than to look up rows. {_REMEDY}"
        )


@torch.no_grad()
def _outputs(model: Any, ids: list[int]) -> Tensor:
    """The logits of `ids` for one another, or what else a model without a head gives for them."""
    batch = torch.tensor([ids], device=model.get_input_embeddings().weight.device)
    head = model.get_output_embeddings()
    with evaluating(model):
        if not model.config.is_encoder_decoder:
            outputs = model(input_ids=batch)[0]
        elif model.main_input_name == "input_ids":
            outputs = model(input_ids=batch, decoder_input_ids=batch)[0]
        else:  # its encoder reads sound or images
            return torch.as_tensor(model.get_decoder()(input_ids=batch)[0]).float()
    return torch.as_tensor(outputs if head is None else outputs[..., ids]).float()


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """A block without dropout."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _undone_on_failure(model: Any) -> Iterator[None]:
    tables = [table.rows.to("cpu", copy=True) for table in find_tables(model)]
    settings = [(config, dict(vars(config))) for config in configs_of(model)]
    padded = {each: each.padding_idx for each in model.modules() if hasattr(each, "padding_idx")}
    try:
        yield
    except Exception:
        resize(model, len(tables[0]))
        for table, rows in zip(find_tables(model), tables, strict=True):
            if table.size != len(rows):
                table.resize(len(rows))
            table.rows.copy_(rows)
        for config, values in settings:
            vars(config).clear()
            vars(config).update(values)
        for module, padding_idx in padded.items():
            module.padding_idx = padding_idx
        raise
