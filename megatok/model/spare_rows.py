"""Telling the rows that a model was never trained to use from those that it may have learned.

Many models have more rows than their tokenizer has ids. But a model that was fine-tuned with added
tokens looks just the same, so a row counts as spare only if something shows that it is.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from megatok.errors import MegatokError
from megatok.io.locations import locate
from megatok.model.origin import loaded_from
from megatok.model.tables import Model, find_tables, transformers_model_in
from megatok.tokenizer.formats.transformers_folder import load_transformers

_ALIKE = 1e-3  # a distance, in lengths of the rows
_DEVIATIONS = 4


class NewIds(NamedTuple):
    ids: range
    doubtful: frozenset[int] = frozenset()
    """Those that have a row already, which may have been trained."""


def find_new_ids(model: Model, *, first_added: int | None, vocab_size: int) -> NewIds:
    """The ids that the model is not known to have learned. All tensor-parallel ranks must ask.

    `first_added` is the size of the vocabulary before tokens were added, if that is known.
    """
    rows, inner = min(table.size for table in find_tables(model)), transformers_model_in(model)
    stop = min(rows, vocab_size)
    first = stop if first_added is None else min(first_added, stop)
    doubtful = _doubtful(model, range(first, stop))
    if inner is None or (first_added is not None and not doubtful):
        return NewIds(range(first, vocab_size), doubtful)
    if rows == vocab_size:  # it was resized for this very tokenizer, as stock PEFT does
        return NewIds(range(vocab_size, vocab_size))
    if (learned := _size_of_own_tokenizer(inner, at_least=first_added or 0)) is not None:
        return NewIds(range(min(learned, stop), vocab_size))
    return NewIds(range(first, vocab_size), doubtful)


def _doubtful(model: Model, ids: range) -> frozenset[int]:
    """Those of `ids` whose rows are neither padding nor as they were drawn."""
    if not ids:
        return frozenset()
    table, inner = find_tables(model)[0], transformers_model_in(model)
    rows = table.read(torch.arange(ids.start, min(ids.stop + 1, table.size))).float().cpu()
    if inner is not None and _is_initial_noise(inner, rows[: len(ids)]):
        return frozenset()
    return frozenset(each for each, pads in zip(ids, _is_padding(rows), strict=False) if not pads)


def _is_padding(rows: Tensor) -> list[bool]:
    """Which rows are zeros, or repeat a neighbour."""
    lengths = rows.norm(dim=1)
    repeats = (rows[1:] - rows[:-1]).norm(dim=1) <= _ALIKE * lengths[1:]
    is_padding: Tensor = lengths == 0
    is_padding[1:] |= repeats
    is_padding[:-1] |= repeats
    return is_padding.tolist()


def _is_initial_noise(model: Any, rows: Tensor) -> bool:
    """Whether the model was built from a config, and `rows` have the spread that it asks for."""
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    deviation = abs(float(rows.square().mean()) / spread**2 - 1) / math.sqrt(2 / rows.numel())
    return not loaded_from(model) and deviation < _DEVIATIONS


def _size_of_own_tokenizer(model: Any, *, at_least: int) -> int | None:
    """That of the tokenizer in the model's folder, if the later rows are still the folder's."""
    name, revision = loaded_from(model), getattr(model.config, "_commit_hash", None)
    with suppress(MegatokError):  # the folder may be gone, or the Hub out of reach
        if name and (file := locate(name, revision=revision).find(["tokenizer.json"])):
            own = load_transformers(name, revision=revision, trust_remote_code=False)
            size = max(int(max(own.get_vocab().values())) + 1, at_least)
            if _is_as_saved(find_tables(model)[0].rows, size, file.parent):
                return size
    return None


def _is_as_saved(embedding: Tensor, first: int, folder: Path) -> bool:
    """Whether the rows from `first` on are the folder's. An adapter may have been merged since."""
    own = embedding[first:].cpu()
    if not len(own):
        return True
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for saved in map(file.get_slice, file.keys()):
                has_shape = saved.get_shape() == list(embedding.shape)
                if has_shape and torch.equal(saved[first:].to(own.dtype), own):
                    return True
    return False
