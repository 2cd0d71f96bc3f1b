"""Whether a transformers model is still the one that its name stands for.

An adapter names its base, and holds only what differs from it. After a merge or a pruning, the
model in memory is another base, which has no name until it is saved and loaded again.
"""

from megatok.model.tables import Model, transformers_model_in

_REWRITES = "megatok_rewrites"  # saved in config.json
_FORMER_NAME = "_megatok_former_name"


def note_rewrite(model: Model) -> None:
    if (inner := transformers_model_in(model)) is not None:
        setattr(inner.config, _REWRITES, rewrites(inner) + 1)
        vars(inner)[_FORMER_NAME] = loaded_from(inner)
        inner.name_or_path = ""  # PEFT would write it into the next adapter


def rewrites(model: Model) -> int:
    """How often the model was merged with an adapter, or pruned."""
    inner = transformers_model_in(model)
    return 0 if inner is None else int(getattr(inner.config, _REWRITES, 0))


def loaded_from(model: Model) -> str:
    """The folder or Hub name, whatever has changed since. Empty if it was built from a config."""
    inner = transformers_model_in(model)
    return str(inner.name_or_path or vars(inner).get(_FORMER_NAME, ""))
