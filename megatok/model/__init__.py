"""What a vocabulary means for weights and logits. Needs torch."""

from typing import TYPE_CHECKING

from megatok.errors import import_extra
from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.model.adapter import load_adapter, save_adapter
    from megatok.model.checkpoints import train_only_rows
    from megatok.model.constraints import MotionSpanProcessor
    from megatok.model.growth import grow_embeddings
    from megatok.model.padding import join_shards, mask_padding_logits, pad_rows, take_shard
    from megatok.model.pruning import prune_model

import_extra("torch", extra="torch")

__all__ = [
    "MotionSpanProcessor",
    "grow_embeddings",
    "join_shards",
    "load_adapter",
    "mask_padding_logits",
    "pad_rows",
    "prune_model",
    "save_adapter",
    "take_shard",
    "train_only_rows",
]

__getattr__ = lazy_exports(
    __name__,
    adapter=["load_adapter", "save_adapter"],
    checkpoints=["train_only_rows"],
    constraints=["MotionSpanProcessor"],
    growth=["grow_embeddings"],
    padding=["join_shards", "mask_padding_logits", "pad_rows", "take_shard"],
    pruning=["prune_model"],
)
