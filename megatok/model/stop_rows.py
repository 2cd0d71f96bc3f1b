"""Refusing to train a model whose new stop token cannot learn.

A new row starts as a blend of old ones, so its logit is never the highest until the row itself has
moved. Behind a frozen head, as under plain LoRA, the model would never stop.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from megatok.errors import ConfigError
from megatok.model.tables import Model, transformers_model_in
from megatok.model.trainable_rows import has_altered_rows
from megatok.tokenizer.base import Tokenizer

_UNLEARNED = "_megatok_unlearned_stop"


def watch_new_stops(model: Model, tok: Tokenizer, started: Collection[int]) -> None:
    """`started` are the ids whose rows have just been given their first values."""
    stops = [each for each in getattr(tok, "stop_ids", [tok.eod]) if each in started]
    inner = transformers_model_in(model)
    if not stops or inner is None or inner.get_output_embeddings() is None:
        return
    if _UNLEARNED not in vars(inner):  # PEFT and TRL pass by the hooks of the outer model
        inner.base_model.register_forward_pre_hook(partial(_check_first_step, inner))
    vars(inner)[_UNLEARNED] = tok.inv_vocab[stops[0]]


def _check_first_step(model: Any, body: torch.nn.Module, _: object) -> None:
    stop = vars(model)[_UNLEARNED]
    if not (stop and body.training and torch.is_grad_enabled() and _learns(model)):
        return
    head = model.get_output_embeddings()
    is_frozen = bool(list(head.parameters())) and not _learns(head)  # FSDP may hide them
    if is_frozen and not has_altered_rows(model):
        raise ConfigError(
            f"The stop token {stop} is new and its row is frozen, so this model would never learn "
            "to stop. Call get_peft_model, in place of TRL's peft_config=, and then "
            "train_only_rows(model, new_ids) with the ids that grow_embeddings returned."
        )
    vars(model)[_UNLEARNED] = None


def _learns(module: torch.nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())
