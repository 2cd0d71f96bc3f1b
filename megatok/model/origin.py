"""How a model in memory differs from the one that its name stands for.

A grown model keeps its base: an adapter names that, and holds the new rows. After a merge or a
pruning the model is another base, which has no name until it is saved and loaded again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatok.model.tables import Model, find_tables, transformers_model_in

_ADDED_IDS, _REWRITES = "megatok_added_ids", "megatok_rewrites"  # saved in config.json
_GROWTH, _FORMER_NAME = "_megatok_growth", "_megatok_former_name"


@dataclass(frozen=True)
class Growth:
    base_rows: int
    rows: int
    tokenizer: Any
    """The one that it grew for. None if that is not known."""


class _NoName(str):
    """Empty, as the name of a model built from a config. The error of a load by it says why."""

    __slots__ = ()

    def __str__(self) -> str:
        return (
            "megatok has changed this model, so no folder holds it or its tokenizer. Give the "
            "trainer processing_class= and any ref_model=, or save both and load them again"
        )


def note_change(model: Model) -> None:
    """TRL loads its reference model, and its default tokenizer, by the name in the config."""
    if (inner := transformers_model_in(model)) is not None:
        inner.config._name_or_path = _NoName()


def is_changed(model: Model) -> bool:
    inner = transformers_model_in(model)
    return inner is not None and isinstance(inner.config._name_or_path, _NoName)


@contextmanager
def named_as_its_base(model: Model) -> Iterator[None]:
    """A block in which PEFT writes an adapter's model card, which takes the name in the config."""
    if not is_changed(model):
        yield
        return
    inner = transformers_model_in(model)
    inner.config._name_or_path = inner.name_or_path
    try:
        yield
    finally:
        note_change(inner)


def growth_of(model: Model) -> Growth | None:
    """None unless it was we who last sized this transformers model."""
    growth: Growth | None = getattr(transformers_model_in(model), _GROWTH, None)
    return growth if growth and growth.rows == find_tables(model)[0].size else None


def note_growth(model: Model, *, base_rows: int, tokenizer: Any) -> None:
    if (inner := transformers_model_in(model)) is not None:
        setattr(inner, _GROWTH, Growth(base_rows, find_tables(model)[0].size, tokenizer))


def unpadded_size(model: Model) -> int:
    """The number of rows, less those that `grow_embeddings` has added as padding."""
    growth, added = growth_of(model), added_ids(model)
    if growth is None:
        return find_tables(model)[0].size
    return max(growth.base_rows, added.stop if added else 0)


def added_ids(model: Model) -> range | None:
    """The ids to which `grow_embeddings` has given rows."""
    noted = getattr(_notebook(model), _ADDED_IDS, None)
    return None if noted is None else range(*noted)


def note_added_ids(model: Model, ids: range) -> None:
    setattr(_notebook(model), _ADDED_IDS, [ids.start, ids.stop])


def _notebook(model: Model) -> object:
    inner = transformers_model_in(model)
    return find_tables(model)[0].holders[0] if inner is None else inner.config


def note_rewrite(model: Model) -> None:
    if (inner := transformers_model_in(model)) is not None:
        setattr(inner.config, _REWRITES, rewrites(inner) + 1)
        vars(inner)[_FORMER_NAME] = loaded_from(inner)
        inner.name_or_path = ""  # PEFT would write it into the next adapter
        note_change(inner)


def rewrites(model: Model) -> int:
    """How often the model was merged with an adapter, or pruned."""
    inner = transformers_model_in(model)
    return 0 if inner is None else int(getattr(inner.config, _REWRITES, 0))


def loaded_from(model: Model) -> str:
    """The folder or Hub name, whatever has changed since. Empty if it was built from a config."""
    inner = transformers_model_in(model)
    return str(inner.name_or_path or vars(inner).get(_FORMER_NAME, ""))
