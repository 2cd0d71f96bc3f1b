"""Cutting or merging the rows of a Hugging Face model to match a pruned vocabulary."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from megatok.errors import ConfigError
from megatok.model.adapters.checkpoints import train_only_rows
from megatok.model.config_ids import remapped_settings
from megatok.model.origin import added_ids, note_added_ids, note_rewrite
from megatok.model.resizing import checked_change, resize
from megatok.model.tables import find_tables, peft_model_in
from megatok.tokenizer.pruned.id_map import UNMAPPED, IdMap, as_table
from megatok.tokenizer.pruned.tokenizer import PrunedTokenizer


def prune_model(
    model: Any, old_to_new: PrunedTokenizer | IdMap, *, merge: Literal["mean", "first"] = "mean"
) -> None:
    """Change a transformers model in place, so that it reads and predicts the new ids.

    That covers every tensor that ids index, and the ids in the model's config and generation
    config. Tied weights stay tied. A map that is refused leaves the model as it was.

    Args:
        old_to_new: The map, or the tokenizer that holds it. Rows that it lacks are dropped.
        merge: The row of an id that stands for several: their mean, or the first one's. Given a
            tokenizer, a special token always keeps its own row.
    """
    if merge not in ("mean", "first"):
        raise ConfigError(f"merge is {merge!r}. Give 'mean' or 'first'.")
    if not hasattr(model, "resize_token_embeddings"):
        raise ConfigError(f"Expected a transformers model, but found a {type(model).__name__}.")
    if peft_model_in(model) is not None:
        raise ConfigError(
            "This model has a PEFT adapter, which would no longer fit the base that it names. "
            "Prune what its merge_and_unload() returns."
        )
    table, groups = _groups(old_to_new, rows=len(model.get_input_embeddings().weight))
    settings = remapped_settings(model, table)
    padding = _remapped_padding(model, table)
    if merge == "first":
        groups = [group[:1] for group in groups]
    kept = {group[0]: new for new, group in enumerate(groups) if len(group) == 1}
    train_only_rows(model, None)  # its ids are about to mean other tokens
    with checked_change(model, kept):
        _replace_rows(model, groups)
        for config, name, value in settings:
            setattr(config, name, value)
        for name, padding_idx in padding.items():
            model.get_submodule(name).padding_idx = padding_idx
    note_rewrite(model)
    if grown := added_ids(model):
        first = min(set(table[grown.start : grown.stop]) - {UNMAPPED}, default=len(groups))
        note_added_ids(model, range(first, len(groups)))


def _groups(old_to_new: PrunedTokenizer | IdMap, *, rows: int) -> tuple[list[int], list[list[int]]]:
    """The new id of each row, and for each new id the rows that it is made from."""
    if not isinstance(old_to_new, PrunedTokenizer):
        table = as_table(old_to_new, old_size=rows)
        return table, _members(table, size=max(table) + 1)
    tokenizer = old_to_new
    table = [*tokenizer.old_to_new, *[UNMAPPED] * rows][:rows]
    groups = _members(table, size=tokenizer.vocab_size)
    for new, old in enumerate(tokenizer.representatives):
        if old >= rows:
            raise ConfigError(
                f"The token {tokenizer.inv_vocab[new]!r} has the base id {old}, but the model has "
                f"only {rows} rows. Check that it is the base's model, or grow its embedding first."
            )
        if new in tokenizer.special_ids:
            groups[new] = [old]
    return table, groups


def _members(table: Sequence[int], *, size: int) -> list[list[int]]:
    groups: list[list[int]] = [[] for _ in range(size)]
    for old, new in enumerate(table):
        if new != UNMAPPED:
            groups[new].append(old)
    return groups


def _remapped_padding(model: Any, table: Sequence[int]) -> dict[str, int | None]:
    """The new `padding_idx` of each module that has one, by the module's name."""
    remapped = {}
    for name, module in model.named_modules():
        old = getattr(module, "padding_idx", None)
        if old is None or not 0 <= old < len(table):
            continue
        is_positional = "position" in name.rpartition(".")[2]
        if is_positional and table[old] != old:
            raise ConfigError(
                f"{type(model).__name__} counts positions from its padding id {old}, so another "
                f"id would shift them all. Map {old} to {old}."
            )
        remapped[name] = None if table[old] == UNMAPPED else table[old]
    return remapped


def _replace_rows(model: Any, groups: Sequence[Sequence[int]]) -> None:
    rows = {table.name: _means(table.rows, groups) for table in find_tables(model)}
    resize(model, len(groups))
    for table in find_tables(model):
        table.rows.copy_(rows[table.name])


def _means(rows: torch.Tensor, groups: Sequence[Sequence[int]]) -> torch.Tensor:
    means = rows[[group[0] for group in groups]]
    if not rows.is_floating_point():  # there is no mean of two experts' numbers
        return means
    exact = torch.promote_types(rows.dtype, torch.float32)
    for new, group in enumerate(groups):
        if len(group) > 1:
            means[new] = rows[list(group)].mean(dim=0, dtype=exact)
    return means
