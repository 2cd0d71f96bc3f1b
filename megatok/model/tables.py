"""Finding a model's tensors that have a row for each id, whole or as one rank's shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megatok.errors import ConfigError
from megatok.model.architecture import indexed_by_id
from megatok.model.outside_reads import plain_reads

Model = nn.Module | Sequence[nn.Module]
"""A transformers, PEFT or megatron-core model; or any model's `[embedding, head]`."""

USUAL_TABLES = ("embedding", "head", "head_bias")


@dataclass
class Table:
    """A tensor that ids index, such as the embedding or the head's bias. Tied layers have one."""

    name: str
    """One of `USUAL_TABLES`, or else the tensor's name in the model."""
    attribute: str
    holders: list[nn.Module]
    axis: int = 0
    borrowers: list[nn.Module] = field(default_factory=list)
    """Megatron's tied heads, which hold no weight and are handed it with each call."""

    @property
    def values(self) -> Tensor:
        """The parameter or buffer itself."""
        values: Tensor = _registered(self.holders[0], self.attribute)
        return values

    @property
    def rows(self) -> Tensor:
        """A view of this rank's values, with the ids first."""
        return self.values.data.movedim(self.axis, 0)

    @property
    def can_learn(self) -> bool:
        return isinstance(self.values, nn.Parameter) and self.values.is_floating_point()

    @property
    def group(self) -> Any:
        """The ranks that share the rows, if this is a vocabulary-parallel layer."""
        return getattr(self.holders[0], "tp_group", None)

    @property
    def size(self) -> int:
        return len(self.rows) * (1 if self.group is None else int(self.group.size()))

    @property
    def first_id(self) -> int:
        return 0 if self.group is None else len(self.rows) * int(self.group.rank())

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `ids` lie on this rank, and their rows here."""
        rows = ids.to(self.values.device) - self.first_id
        here = (rows >= 0) & (rows < len(self.rows))
        return here, rows[here]

    def read(self, ids: Tensor) -> Tensor:
        """The rows of `ids`. Every rank of the group must ask."""
        here, rows = self.locate(ids)
        found = self.rows.new_zeros(len(ids), *self.rows.shape[1:])
        found[here] = self.rows[rows]
        return self.sum_over_ranks(found)

    def write(self, ids: Tensor, new: Tensor) -> None:
        here, rows = self.locate(ids)
        self.rows[rows] = new.to(self.values)[here]

    def filler(self, known: int) -> Tensor:
        """A row for ids that mean nothing: the mean of the first `known` ones.

        Zeros would not do: where all logits are far below zero, as in GPT-2, those rows would win.
        """
        if not self.values.is_floating_point():  # such as the numbers of a token's experts
            return self.read(torch.tensor([0]))[0]
        local = self.rows[: max(known - self.first_id, 0)]
        return self.sum_over_ranks(local.sum(0, dtype=torch.float32)) / known

    def resize(self, size: int) -> None:
        """Keep the first `size` rows. Further ones are zeros."""
        old = self.values
        rows = old.new_zeros(size, *self.rows.shape[1:])
        rows[: self.size] = self.rows[:size]
        new = rows.movedim(0, self.axis).contiguous()
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=old.requires_grad)
        for layer in self.holders:
            setattr(layer, self.attribute, new)
            for name in {"num_embeddings", "out_features"} & vars(layer).keys():
                setattr(layer, name, size)

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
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
    """The embedding's, the head's, then any others. A pipeline stage in the middle has none."""
    embedding, head = _embedding_and_head(model)
    places = [
        ("embedding", embedding, "weight", 0),
        ("head", head, "weight", 0),
        ("head_bias", head, "bias", 0),
    ]
    if (inner := transformers_model_in(model)) is not None:
        usual = [_behind(layer, attribute) for _, layer, attribute, _ in places]
        for name, axis in indexed_by_id(inner, beside=usual).items():
            path, _, attribute = name.rpartition(".")
            places.append((name, inner.get_submodule(path), attribute, axis))

    tables: list[Table] = []
    for name, layer, attribute, axis in places:
        values = _behind(layer, attribute)
        if values is None or any(values is table.values for table in tables):
            continue
        # By identity: PEFT wraps layers, and T5 holds its one embedding in three places.
        holders = [each for each in modules_of(model) if _registered(each, attribute) is values]
        if not holders:
            raise ConfigError(
                f"The {attribute} of {type(layer).__name__} is computed, not a plain parameter. "
                "Merge or remove what computes it, such as PEFT's trainable_token_indices. To go "
                "on training an adapter of megatok's, load it with load_adapter(trainable=True)."
            )
        tables.append(Table(name, attribute, holders, axis))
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
    return next(filter(is_peft_model, modules_of(model)), None)


def is_peft_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)  # peft is optional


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


def _behind(layer: Any, attribute: str) -> Any:
    """The tensor that `layer.attribute` stands for, through any of PEFT's wrappers."""
    with plain_reads():
        return getattr(layer, attribute, None)


def _registered(layer: nn.Module, attribute: str) -> Any:
    """A layer's own parameter or buffer, also while `train_only_rows` shows another tensor."""
    return layer._parameters.get(attribute, layer._buffers.get(attribute))
