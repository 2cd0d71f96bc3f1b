"""Which tensors of a transformers model are indexed by id.

Shapes cannot tell, as a layer may be as wide as the vocabulary is long. So the model's class is
built twice without weights, for two sizes of vocabulary, and the shapes are compared.
"""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megatok.errors import ConfigError, library_failure

_FOUND = "_megatok_indexed_by_id"


def indexed_by_id(model: Any, *, beside: Sequence[Tensor | None]) -> dict[str, int]:
    """The axis of the ids in each such tensor, by name. Those `beside` may be left out."""
    if _FOUND not in vars(model):
        sizes = _vocab_sizes(model.config).values()
        is_suspect = any(
            length in sizes and all(tensor is not usual for usual in beside)
            for tensor in chain(model.parameters(), model.buffers())
            for length in tensor.shape
        )
        vars(model)[_FOUND] = _axes_that_follow_the_size(model) if is_suspect else {}
    found: dict[str, int] = vars(model)[_FOUND]
    return found


def _axes_that_follow_the_size(model: Any) -> dict[str, int]:
    shapes, longer_shapes = shapes_by_config(model), shapes_by_config(model, more_ids=1)
    return {
        name: axis
        for name, shape in shapes.items()
        for axis, length in enumerate(shape)
        if longer_shapes[name][axis] != length
    }


def shapes_by_config(model: Any, *, more_ids: int = 0) -> dict[str, torch.Size]:
    """Those of the state dict of a model that is built from this one's config."""
    config = copy.deepcopy(model.config)
    for name, size in _vocab_sizes(config).items():
        setattr(config.get_text_config(), name, size + more_ids)
    config._attn_implementation = "eager"  # the others may ask for a GPU
    problem = f"Cannot tell which tensors of this {type(model).__name__} are indexed by id"
    remedy = "Its class must be able to build a model from its config alone."
    with library_failure(ConfigError, problem, remedy), torch.device("meta"):
        empty = type(model)(config)
    return {name: tensor.shape for name, tensor in empty.state_dict().items()}


def _vocab_sizes(config: Any) -> dict[str, int]:
    """`vocab_size`, and such settings as Gemma's `vocab_size_per_layer_input`."""
    settings = vars(config.get_text_config()).items()
    return {name: size for name, size in settings if name.startswith("vocab_size") and size}
