"""Noticing that PEFT wraps a grown model, so that the adapter's checkpoints get the new rows.

PEFT saves them only if the size has changed, and never those of a second embedding. It tells the
model nothing of the wrapper, so we listen to torch, which reports each module that joins another.
"""

from functools import cache, partial
from typing import Any

from torch import nn

from megatok.errors import ConfigError
from megatok.model.adapters.checkpoints import extend_methods
from megatok.model.origin import growth_of, is_changed, note_change
from megatok.model.tables import Model, is_peft_model, peft_model_in, transformers_model_in


def follow_into_adapters(model: Model) -> None:
    """`model` has rows that its base lacks. Any adapter of it, present or future, saves them."""
    if (inner := transformers_model_in(model)) is None:
        return
    note_change(inner)
    inner.add_adapter = partial(_add_adapter, inner)
    if (peft_model := peft_model_in(model)) is not None:
        extend_methods(peft_model, peft_model.base_model)
    _listen()


@cache
def _listen() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_joining)


def _on_joining(parent: nn.Module, name: str, child: nn.Module) -> None:
    if name == "base_model" and is_peft_model(parent) and is_changed(child):
        extend_methods(parent, child)


def _add_adapter(model: Any, *args: Any, **options: Any) -> Any:
    """transformers' own way to add one, which makes no PeftModel."""
    if (growth := growth_of(model)) and growth.rows == growth.base_rows:
        raise ConfigError(
            "This model's new tokens have taken spare rows, which the checkpoints of transformers' "
            "add_adapter would lack. Use peft.get_peft_model."
        )
    return type(model).add_adapter(model, *args, **options)
