"""Refusing to train a transformers model whose new stop token cannot learn.

A new row starts as a blend of old ones, so its logit is never the highest until the row itself has
moved. Behind a frozen head, as under plain LoRA, the model would never stop. Its config notes how
the row started, so that this is still known once the model has been saved and loaded again.
"""

from functools import partial
from typing import Any

from megatok.errors import ConfigError

_NOTE = "megatok_new_stop"  # saved in config.json
_WATCHED = "_megatok_watches_stop"
_NOTED_COLUMNS = 8
_ROUNDING = 2**-7  # of bf16


def note_new_stop(model: Any, token: str, token_id: int) -> None:
    """The token's row has just been given its first values."""
    if (head := model.get_output_embeddings()) is not None:
        start = head.weight[token_id, :_NOTED_COLUMNS].tolist()
        setattr(model.config, _NOTE, {"token": token, "start": start})
        watch_new_stop(model)


def watch_new_stop(model: Any) -> None:
    """Check the first step of training, if the model's config notes a new stop token."""
    if not hasattr(getattr(model, "config", None), _NOTE):
        return
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if _WATCHED not in vars(model) and model.get_output_embeddings() is not None:
        vars(model)[_WATCHED] = True
        # PEFT and TRL pass by the hooks of the outer model.
        model.base_model.register_forward_pre_hook(partial(_check_first_step, model))


def _check_first_step(model: Any, body: Any, _: object) -> None:
    import torch

    note = getattr(model.config, _NOTE, None)
    if not (note and body.training and torch.is_grad_enabled() and _learns(model)):
        return
    head = model.get_output_embeddings()
    is_frozen = bool(list(head.parameters())) and not _learns(head)  # FSDP may hide them
    if is_frozen and _may_hold(head.weight, note["start"]):
        raise ConfigError(
            f"The stop token {note['token']} is new and its row is frozen, so this model would "
            "never learn to stop. Call get_peft_model, in place of TRL's peft_config=, and then "
            "train_only_rows(model, ids) with the new ids, among them tok.stop_ids."
        )
    delattr(model.config, _NOTE)


def _learns(module: Any) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _may_hold(rows: Any, start: list[float]) -> bool:
    """In any row, since pruning moves them. A table that is spread over ranks cannot be seen."""
    if rows.dim() != 2 or hasattr(rows, "full_tensor"):
        return True
    columns = rows[:, : len(start)].float()
    is_close = columns.isclose(columns.new_tensor(start), rtol=_ROUNDING, atol=1e-6)
    return bool(is_close.all(dim=1).any())
