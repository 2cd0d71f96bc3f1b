"""Giving a trained model rows for the tokens that its tokenizer has gained."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from megatok.errors import ConfigError
from megatok.model.tables import Model, Table, find_tables, peft_model_in, transformers_model_in
from megatok.model.trainable_rows import rows_released
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import Padding
from megatok.tokenizer.extended import ExtendedTokenizer

_BLENDED_ROWS = 4
_ADDED_IDS = "megatok_added_ids"  # saved in config.json
_GROWTH = "_megatok_growth"


@dataclass(frozen=True)
class Growth:
    """How a transformers model in memory differs from the base that an adapter will name."""

    base_rows: int
    rows: int
    tokenizer: Any
    """The one that it grew for. None if that is not known."""


def grow_embeddings(
    model: Model, tokenizer: Any, *, known: int | None = None, seed: int = 0, pad: bool = True
) -> range:
    """Grow the embedding and head to the tokenizer's padded size. Returns the ids that are new.

    Each gets a random blend of a few known rows, also where it falls on a spare row. So new tokens
    differ from one another, and none starts with a higher logit than every old one.

    Args:
        tokenizer: One of megatok's or of transformers'.
        known: The number of ids that the model has learned. By default it is what an earlier call
            left in the model's config, or else the size of the tokenizer's base.
        pad: If false, grow to the vocabulary's exact size, as a PeftModel always does.
    """
    tables = find_tables(model)
    rows = min(table.size for table in tables)
    vocab_size, padded_size, base_size = _sizes(tokenizer)
    size = padded_size if pad and peft_model_in(model) is None else vocab_size
    earlier, before = added_ids(model), growth_of(model)
    if known is None:
        known = min(earlier.stop if earlier else base_size, rows)
    elif not 0 < known <= rows:
        raise ConfigError(f"known is {known}, but the model has {rows} rows. Give 1 to {rows}.")
    new = range(known, max(known, vocab_size))
    if new or rows < size:
        with rows_released(model):
            enlarge(model, size, known=known)
            for table in find_tables(model):
                blend_rows(table, new, seed)
    if new:
        note_added_ids(model, range(min(earlier.start, known) if earlier else known, new.stop))
    note_growth(model, base_rows=before.base_rows if before else rows, tokenizer=tokenizer)
    return new


def enlarge(model: Model, size: int, *, known: int) -> None:
    """Bring each table to at least `size` rows. The new ones are the mean of the known ones.

    Zeros would not do: where all logits are far below zero, as in GPT-2, those rows would win.
    """
    tables = find_tables(model)
    old_sizes = [table.size for table in tables]
    if min(old_sizes) >= size:
        return
    if any(table.group is not None for table in tables):
        raise ConfigError(
            f"This megatron-core model has {min(old_sizes)} rows, and its shards cannot move. "
            f"Build it with a padded_vocab_size of at least {size}."
        )
    size = max(size, *old_sizes)
    if (inner := transformers_model_in(model)) is not None:  # it knows its config and buffers
        inner.resize_token_embeddings(size, mean_resizing=False)
    else:
        for table in tables:
            _resize(table, size)
    for table, old_size in zip(find_tables(model), old_sizes, strict=True):
        table.values.data[old_size:] = table.mean_of_first(known)


def unpadded_size(model: Model) -> int:
    """The number of rows, less those that `grow_embeddings` has added as padding."""
    growth, added = growth_of(model), added_ids(model)
    if growth is None:
        return find_tables(model)[0].size
    return max(growth.base_rows, added.stop if added else 0)


def drop_padding(model: Model) -> None:
    """Cut a transformers model's tables to their `unpadded_size`."""
    growth, size = growth_of(model), unpadded_size(model)
    if growth and size < growth.rows:
        with rows_released(model):
            transformers_model_in(model).resize_token_embeddings(size, mean_resizing=False)
        note_growth(model, base_rows=growth.base_rows, tokenizer=growth.tokenizer)


def growth_of(model: Model) -> Growth | None:
    """None unless it was we who last sized this transformers model."""
    growth: Growth | None = getattr(transformers_model_in(model), _GROWTH, None)
    return growth if growth and growth.rows == find_tables(model)[0].size else None


def note_growth(model: Model, *, base_rows: int, tokenizer: Any) -> None:
    if (inner := transformers_model_in(model)) is not None:
        setattr(inner, _GROWTH, Growth(base_rows, find_tables(model)[0].size, tokenizer))


def added_ids(model: Model) -> range | None:
    """The ids to which `grow_embeddings` has given rows."""
    noted = getattr(_notebook(model), _ADDED_IDS, None)
    return None if noted is None else range(*noted)


def note_added_ids(model: Model, ids: range) -> None:
    setattr(_notebook(model), _ADDED_IDS, [ids.start, ids.stop])


def _notebook(model: Model) -> object:
    inner = transformers_model_in(model)
    return find_tables(model)[0].holders[0] if inner is None else inner.config


def _sizes(tokenizer: Any) -> tuple[int, int, int]:
    """The vocabulary's size, that size padded, and the size before tokens were added."""
    if not isinstance(tokenizer, Tokenizer):
        if not hasattr(tokenizer, "get_vocab"):
            raise ConfigError(f"Expected a tokenizer, but found {tokenizer!r:.60}.")
        size = max(tokenizer.get_vocab().values()) + 1
        return size, Padding().padded_size(size), size
    base = tokenizer.base if isinstance(tokenizer, ExtendedTokenizer) else tokenizer
    # A plain ExtendedTokenizer below is part of a base type, such as Megatron's <CLS> and <SEP>.
    while isinstance(base, ExtendedTokenizer) and type(base) is not ExtendedTokenizer:
        base = base.base
    return tokenizer.vocab_size, tokenizer.layout.padded_size, base.vocab_size


def _resize(table: Table, size: int) -> None:
    old = table.values
    grown = nn.Parameter(old.new_empty(size, *old.shape[1:]), requires_grad=old.requires_grad)
    grown.data[: len(old)] = old.data
    for layer in table.holders:
        setattr(layer, table.attribute, grown)
        for name in {"num_embeddings", "out_features"} & vars(layer).keys():
            setattr(layer, name, size)


def blend_rows(table: Table, new: range, seed: int) -> None:
    """Give each of the `new` ids a random blend of a few rows before them."""
    # Drawn token by token, so a row depends on neither the number of tokens nor that of ranks.
    draws = np.random.default_rng(seed).random((len(new), 2, _BLENDED_ROWS))
    sources = torch.from_numpy(draws[:, 0] * new.start).long()
    weights = torch.from_numpy(draws[:, 1] + 0.5).float()
    weights = (weights / weights.sum(1, keepdim=True)).to(table.values.device)
    shape = (len(new), *[1] * (table.values.dim() - 1))
    parts = (weights[:, k].view(shape) * table.read(sources[:, k]) for k in range(_BLENDED_ROWS))
    table.write(torch.arange(new.start, new.stop), sum(parts, start=weights.new_zeros(())))
