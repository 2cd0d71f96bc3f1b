"""Trying a collator out on a row or two, since anyone may write one and its class tells little."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from typing import TYPE_CHECKING, Any

from megatok.errors import ConfigError, MismatchError, import_extra
from megatok.tokenizer.core.layout import IGNORE_INDEX

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")

Collator = Callable[[list[Any]], Any]
_IDS, _LABELS = [5, 6, 7, 8], [IGNORE_INDEX, IGNORE_INDEX, 7, 8]


def check_on_packed_row(collate: Collator, row: MutableMapping[str, Any]) -> None:
    """Its ids, labels and positions must come through as they are, with nothing masked."""
    row, length = copy(row), len(row["position_ids"])
    row["position_ids"] = torch.arange(length) % max(length // 2, 1)  # it may hold but one sample
    if (batch := _tried(collate, [row])) is None:
        return
    names = [name for name in ("input_ids", "labels", "position_ids") if name in row]
    changed = [name for name in names if _flat(batch.get(name)) != _flat(row[name])]
    if not all(_flat(batch.get("attention_mask"))):
        changed.append("attention_mask")
    if changed:
        raise MismatchError(
            f"This collator drops or replaces the {' and '.join(changed)} of packed rows, so their "
            "samples would not get their own loss. Give Trainer no data_collator, and a DataLoader "
            "transformers' default_data_collator, or train on megatok.data.to_dataset(...)."
        )


def check_on_samples(collate: Collator, *, has_mask: bool) -> bool:
    """Whether it lays samples end to end in one row, so that the model must keep them apart."""
    labels = _LABELS if has_mask else _IDS
    tries = (
        _tried(collate, [{"input_ids": kind(_IDS), "labels": kind(labels)} for _ in range(2)])
        for kind in (list, torch.tensor)
    )
    if (batch := next(filter(None, tries), None)) is None:
        return False
    trained = {each for each in _flat(batch.get("labels")) if each != IGNORE_INDEX}
    if has_mask and ("labels" not in batch or not trained <= set(labels)):
        raise replaced_labels("This collator")
    if len(batch["input_ids"]) > 1:
        return False
    if _flat(batch.get("position_ids"))[: 2 * len(_IDS)] != [*range(len(_IDS))] * 2:
        raise MismatchError(
            "This collator joins samples without position_ids that start again at 0, so they "
            "would see each other. Give data_collator=DataCollatorWithFlattening(), as it comes."
        )
    return True


def replaced_labels(collator: str) -> ConfigError:
    return ConfigError(
        f"{collator} replaces the labels of these rows, which say what is trained. Give "
        "data_collator=DataCollatorForSeq2Seq(tokenizer), or for rows of one sequence_length none."
    )


def _tried(collate: Collator, rows: list[Any]) -> Mapping[str, Any] | None:
    """None unless it gives a model's inputs."""
    try:
        batch = collate(rows)
    except Exception:  # it needs other columns, or will raise this again on the real rows
        return None
    return batch if isinstance(batch, Mapping) and "input_ids" in batch else None


def _flat(values: Any) -> list[Any]:
    return [] if values is None else torch.as_tensor(values).flatten().tolist()
