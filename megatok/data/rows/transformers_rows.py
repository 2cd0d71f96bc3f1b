"""Packed rows for transformers. They are sealed: a model fails on them, unless it is guarded."""

from collections import UserDict
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

from megatok.data.rows.calling_trainer import calling_trainer, locals_of
from megatok.data.rows.collators import check_on_packed_row
from megatok.data.rows.isolation import OPENED, is_guarded
from megatok.errors import ConfigError, MismatchError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")

_TRIED: WeakSet[Any] = WeakSet()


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
        in_worker = torch.utils.data.get_worker_info() is not None  # where the model is not seen
        if not in_worker and not (training and is_guarded(training.model)):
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


def check_loaders_collator(row: MutableMapping[str, Any]) -> None:
    """Once in each pass of a `DataLoader`, since a collator may drop the seals with the rest."""
    fetchers = torch.utils.data._utils.fetch
    by_index = locals_of(fetchers._MapDatasetFetcher.fetch)
    call = by_index or locals_of(fetchers._IterableDatasetFetcher.fetch)
    if not call or (fetcher := call["self"]) in _TRIED or not fetcher.auto_collation:
        return
    _TRIED.add(fetcher)  # first, because its dataset leads back here
    try:
        if by_index:  # a dataset around ours may add what the collator needs, such as pixels
            whole = fetcher.dataset[by_index["possibly_batched_index"][0]]
            row = whole if isinstance(whole, MutableMapping) and "position_ids" in whole else row
        check_on_packed_row(fetcher.collate_fn, row)
    except MismatchError:
        _TRIED.discard(fetcher)
        raise
