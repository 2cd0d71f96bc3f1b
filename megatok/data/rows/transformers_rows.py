"""Packed rows for transformers. They are sealed: a model fails on them, unless it is guarded."""

from collections import UserDict
from typing import TYPE_CHECKING, Any, NoReturn

from megatok.data.rows.calling_trainer import calling_trainer, teach_stops
from megatok.data.rows.isolation import OPENED, guard, is_guarded
from megatok.errors import ConfigError, MismatchError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")


class Seal(torch.Tensor):
    """A row's switch. With two elements it has no truth value, even as a plain tensor."""

    def __bool__(self) -> NoReturn:
        raise MismatchError(
            "This model got packed rows, and may let their samples see each other. Call "
            "rows.check_model(model) first, or train on megatok.data.to_dataset(...)."
        )

    def tolist(self) -> list[Any]:
        """A tokenizer's collator calls this. Its plain tensor could not say why a model fails."""
        training = calling_trainer()
        if not training or not is_guarded(training.model):
            raise ConfigError(
                "Packed rows must stay tensors here. Collate them with transformers' "
                "default_data_collator, or train on megatok.data.to_dataset(...)."
            )
        return super().tolist()

    def numpy(self, *, force: bool = False) -> NoReturn:
        """`datasets` calls this, and TRL would then drop the positions."""
        raise ConfigError(
            "Packed rows cannot go into a datasets.Dataset, where their samples would run "
            "together. Use megatok.data.to_dataset(...), which TRL can pack itself."
        )


def model_inputs(
    ids: "torch.Tensor", labels: "torch.Tensor", positions: "torch.Tensor"
) -> UserDict[str, "torch.Tensor"]:
    """No attention mask: it grows with the square of the length, and replaces sliding windows.

    From a plain dict, `Trainer` would take the keys that a model's `forward` does not name.
    """
    seal = torch.zeros(2, dtype=torch.bool).as_subclass(Seal)
    seals = dict.fromkeys(OPENED, seal)
    return UserDict({"input_ids": ids, "labels": labels, "position_ids": positions, **seals})


def prepare_trainers_model(stop_ids: list[int]) -> None:
    """If a `Trainer` is reading the rows. A loader's worker has only a copy of the model."""
    if torch.utils.data.get_worker_info() is None and (training := calling_trainer()):
        guard(training.model)
        teach_stops(training.model, stop_ids)
