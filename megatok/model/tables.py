"""Finding a model's tensors that have a row for each id, whole or as one rank's shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megatok.errors import ConfigError

Model = nn.Module | Sequence[nn.Module]
"""A transformers, PEFT or megatron-core model; or any model's `[embedding, head]`."""


@dataclass
class Table:
    """An embedding, a head's weight or a head's bias. Tied layers have one table."""

    name: str
    attribute: str
    holders: list[nn.Module]
    borrowers: list[nn.Module] = field(default_factory=list)
    """Megatron's tied heads, which hold no weight and are handed it with each call."""

    @property
    def values(self) -> nn.Parameter:
        return self.holders[0].get_parameter(self.attribute)

    @property
    def group(self) -> Any:
        """The ranks that share the rows, if this is a vocabulary-parallel layer."""
        return getattr(self.holders[0], "tp_group", None)

    @property
    def size(self) -> int:
        return len(self.values) * (1 if self.group is None else int(self.group.size()))

    @property
    def first_id(self) -> int:
        return 0 if self.group is None else len(self.values) * int(self.group.rank())

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `ids` lie on this rank, and their rows here."""
        rows = ids.to(self.values.device) - self.first_id
        here = (rows >= 0) & (rows < len(self.values))
        return here, rows[here]

    def read(self, ids: Tensor) -> Tensor:
        """The rows of `ids`. Every rank of the group must ask."""
        here, rows = self.locate(ids)
        found = self.values.new_zeros(len(ids), *self.values.shape[1:])
        found[here] = self.values.data[rows]
        return self._sum_over_ranks(found)

    def write(self, ids: Tensor, new: Tensor) -> None:
        here, rows = self.locate(ids)
        self.values.data[rows] = new.to(self.values)[here]

    def mean_of_first(self, count: int) -> Tensor:
        local = self.values.data[: max(count - self.first_id, 0)]
        return self._sum_over_ranks(local.sum(0, dtype=torch.float32)) / count

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.group is not None and self.group.size() > 1:
            torch.distributed.all_reduce(tensor, group=self.group)
        return tensor


def find_tables(model: Model) -> list[Table]:
    if tables := tables_in(model):
        return tables
    raise ConfigError(
        f"Found no embedding or head in {type(model).__name__}. Give a transformers or "
        "megatron-core model, or the list [embedding, head]."
    )


def tables_in(model: Model) -> list[Table]:
    """The embedding's, then the head's. A pipeline stage in the middle has none."""
    embedding, head = _embedding_and_head(model)
    tables: list[Table] = []
    for name, layer, attribute in (
        ("embedding", embedding, "weight"),
        ("head", head, "weight"),
        ("head_bias", head, "bias"),
    ):
        values = getattr(layer, attribute, None)
        if values is None or any(values is table.values for table in tables):
            continue
        # By identity: PEFT wraps layers, and T5 holds its one embedding in three places.
        holders = [each for each in modules_of(model) if each._parameters.get(attribute) is values]
        if not holders:
            raise ConfigError(
                f"The {attribute} of {type(layer).__name__} is computed, not a plain parameter. "
                "Merge or remove what computes it, such as PEFT's trainable_token_indices."
            )
        tables.append(Table(name, attribute, holders))
    if tables and head is not None and getattr(head, "weight", None) is None:
        tables[0].borrowers.append(head)
    return tables


def modules_of(model: Model) -> Iterator[nn.Module]:
    for root in [model] if isinstance(model, nn.Module) else model:
        yield from root.modules()


def transformers_model_in(model: Model) -> Any:
    """The outermost transformers model, below any wrappers. None if there is none."""
    found = (each for each in modules_of(model) if hasattr(type(each), "resize_token_embeddings"))
    return next(found, None)


def peft_model_in(model: Model) -> Any:
    """The PeftModel, below any wrappers. None if there is none."""
    for module in modules_of(model):
        if any(kind.__name__ == "PeftModel" for kind in type(module).__mro__):  # peft is optional
            return module
    return None


def _embedding_and_head(model: Model) -> tuple[nn.Module | None, nn.Module | None]:
    if not isinstance(model, nn.Module):
        layers = list(model) if isinstance(model, Sequence) else []
        if len(layers) not in (1, 2) or not all(isinstance(each, nn.Module) for each in layers):
            raise ConfigError(f"Expected a model or [embedding, head], but found {model!r:.60}.")
        return layers[0], layers[1] if len(layers) == 2 else None
    if (inner := transformers_model_in(model)) is not None:
        return inner.get_input_embeddings(), inner.get_output_embeddings()
    by_name = {path.rpartition(".")[2]: each for path, each in model.named_modules()}
    embedding = model if isinstance(model, nn.Embedding) else by_name.get("word_embeddings")
    return embedding, by_name.get("output_layer")
