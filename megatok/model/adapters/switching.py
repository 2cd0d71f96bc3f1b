"""Trained rows as a part of one PEFT adapter.

The tables hold the rows of one adapter, their owner. For the base model, and for each other
adapter, the rows that differ are kept aside, and are shown while that one is active.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatok.model.tables import Model, Table, find_tables, peft_model_in
from megatok.model.trainable_rows import Rows, read_rows, write_rows

_ADAPTER_ROWS = "_megatok_adapter_rows"
BASE = None  # in place of an adapter's name


@dataclass
class AdapterRows:
    peft_model: Any
    owner: str | None
    aside: dict[str | None, dict[str, Rows]] = field(default_factory=dict)
    """By adapter, and then by table."""

    def other_rows(self, table_name: str) -> Rows | None:
        """What replaces a table's rows just now. None while their owner is active."""
        return self.aside.get(self._active(), {}).get(table_name)

    def of_base(self, table: Table, ids: Tensor) -> Tensor:
        """The rows that the model has without any adapter. `ids` are sorted."""
        values = read_rows(table, ids).cpu()
        if kept := self.aside.get(BASE, {}).get(table.name):
            values[torch.isin(ids, kept.ids)] = kept.values[torch.isin(kept.ids, ids)]
        return values

    def set_aside(self, ids: list[int]) -> None:
        """The rows of `ids` are about to change. All but the owner keep them as they are."""
        changing = torch.tensor(sorted({*ids, *self._changed_ids()}), dtype=torch.int64)
        for adapter in {BASE, *self.peft_model.peft_config} - {self.owner}:
            own = self.aside.setdefault(adapter, {})
            for table in self._tables():
                values = read_rows(table, changing).cpu()
                if earlier := own.get(table.name):
                    values[torch.searchsorted(changing, earlier.ids)] = earlier.values
                own[table.name] = Rows(changing, values)

    def hand_to(self, adapter: str | None) -> None:
        """Put this adapter's rows into the tables."""
        if adapter == self.owner:
            return
        self.owner = adapter
        self.set_aside([])
        kept = self.aside.pop(adapter, {})
        for table in self._tables():
            if table.name in kept:
                write_rows(table, *kept[table.name])

    def _changed_ids(self) -> list[int]:
        of_base = list(self.aside.get(BASE, {}).values())
        return of_base[0].ids.tolist() if of_base else []

    def _tables(self) -> list[Table]:
        return [table for table in find_tables(self.peft_model) if table.can_learn]

    def _active(self) -> str | None:
        # Its layers know best, since they can be switched without the PeftModel.
        for layer in self.peft_model.modules():
            if is_adapted_layer(layer):
                active = [] if layer.disable_adapters else layer.active_adapters
                return self.owner if self.owner in active else next(iter(active), BASE)
        is_off = getattr(self.peft_model, "_adapters_disabled", False)  # prompt learning
        return BASE if is_off else self.peft_model.active_adapter


def is_adapted_layer(layer: Any) -> bool:
    return hasattr(type(layer), "adapter_layer_names") and hasattr(layer, "base_layer")


def adapter_rows(peft_model: Any) -> AdapterRows:
    found: AdapterRows = vars(peft_model).setdefault(
        _ADAPTER_ROWS, AdapterRows(peft_model, peft_model.active_adapter)
    )
    return found


def forget_adapter_rows(model: Model) -> None:
    """The tables' rows become the base model's own."""
    if (peft_model := peft_model_in(model)) is not None:
        vars(peft_model).pop(_ADAPTER_ROWS, None)


@contextmanager
def rows_of(peft_model: Any, adapter: str) -> Iterator[None]:
    """A block in which the tables hold this adapter's rows, to save or load them."""
    rows = adapter_rows(peft_model)
    owner = rows.owner
    rows.hand_to(adapter)
    try:
        yield
    finally:
        rows.hand_to(owner)
