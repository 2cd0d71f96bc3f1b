"""Rows and logits of a padded vocabulary. Row `i` is id `i` under every plan."""

from collections.abc import Sequence

import torch

from megatok.errors import ConfigError
from megatok.tokenizer.core.layout import Layout


def pad_rows(weight: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A copy of a full embedding, head or bias with `layout.padded_size` rows.

    Spare rows that `weight` already has are kept as far as they fit. New ones are the mean of the
    real rows: a zero row's logit is 0, which in many trained models would outrank every token.
    """
    return _copy_rows(weight, layout, range(layout.padded_size))


def take_shard(weight: torch.Tensor, layout: Layout, tp_rank: int) -> torch.Tensor:
    """A copy of one rank's rows of `pad_rows(weight, layout)`. `weight` need not be padded."""
    return _copy_rows(weight, layout, layout.shard(tp_rank))


def join_shards(
    shards: Sequence[torch.Tensor], layout: Layout, *, rows: int | None = None
) -> torch.Tensor:
    """The shards of all ranks, in order, as one tensor without the padding.

    To export into a model that has spare rows of its own, give its number of `rows`.
    """
    found, ranks, each = [len(s) for s in shards], layout.tensor_parallel_size, len(layout.shard(0))
    if found != [each] * ranks:
        raise ConfigError(
            f"Found shards of {found} rows, but this layout has {ranks} of {each}. Give every "
            "rank's shard, and the layout that they were trained with."
        )
    rows = layout.vocab_size if rows is None else rows
    if rows < layout.vocab_size:
        raise ConfigError(
            f"{rows} rows would cut off real tokens. Ask for at least {layout.vocab_size}."
        )
    return _copy_rows(torch.cat([shard.detach() for shard in shards]), layout, range(rows))


def mask_padding_logits(
    logits: torch.Tensor, layout: Layout, tp_rank: int | None = None
) -> torch.Tensor:
    """`logits` with no probability and no gradient on padding ids, for a loss or for sampling.

    The last dimension is the shard of `tp_rank` or, without a rank, the whole padded vocabulary.
    `logits` is left unchanged, and is returned as it is if it holds no padding.
    """
    ids = range(layout.padded_size) if tp_rank is None else layout.shard(tp_rank)
    if logits.shape[-1:] != (len(ids),):
        raise ConfigError(
            f"Expected {len(ids)} logits in the last dimension, but found the shape "
            f"{tuple(logits.shape)}. Give tp_rank for a rank's shard, and none for gathered logits."
        )
    if ids.stop <= layout.vocab_size:
        return logits
    is_padding = torch.arange(ids.start, ids.stop, device=logits.device) >= layout.vocab_size
    # Not -inf: a shard may be all padding, and subtracting its own maximum would then give NaN.
    return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min)


def _copy_rows(weight: torch.Tensor, layout: Layout, rows: range) -> torch.Tensor:
    if weight.ndim == 0 or len(weight) < layout.vocab_size:
        raise ConfigError(
            f"A tensor of shape {tuple(weight.shape)} has no row for each of the tokenizer's "
            f"{layout.vocab_size} ids. Give the full tensor with ids first; if tokens were added, "
            "call megatok.model.grow_embeddings before."
        )
    weight = weight.detach()
    kept = weight[rows.start : rows.stop]
    if len(kept) == len(rows):
        return kept.clone(memory_format=torch.contiguous_format)
    mean = weight[: layout.vocab_size].mean(0, dtype=torch.promote_types(weight.dtype, torch.float))
    return torch.cat([kept, mean.to(weight.dtype).expand(len(rows) - len(kept), *mean.shape)])
