"""Finding the transformers `Trainer` that is reading our rows.

Its settings decide whether a sample gets its own loss, and it hands them to no dataset. The call
stack is the one place where rows can see them without a change to the library.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

from megatok.tokenizer.chat.serving import with_stops_first


class Training(NamedTuple):
    """A trainer, and those of its public arguments that bear on our rows."""

    trainer: Any
    model: Any
    args: Any
    data_collator: Any
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any


_ARGUMENTS = {"__init__": Training._fields[1:], "evaluate": ("eval_dataset",)}


def calling_trainer() -> Training | None:
    """TRL reads the data before it has stored its arguments, so those of a call come first."""
    module = sys.modules.get("transformers.trainer")
    trainer, given = None, dict[str, Any]()
    frame: FrameType | None = sys._getframe()
    while module and frame:
        code = frame.f_code
        if "Trainer" in code.co_qualname and isinstance(frame.f_locals.get("self"), module.Trainer):
            trainer = trainer or frame.f_locals["self"]
            names = _ARGUMENTS.get(code.co_name, ()) if frame.f_locals["self"] is trainer else ()
            given = {name: each for name, each in frame.f_locals.items() if name in names} | given
        frame = frame.f_back
    if trainer is None:
        return None
    known = vars(trainer) | {name: each for name, each in given.items() if each is not None}
    return Training(trainer, *map(known.get, Training._fields[1:]))


def teach_stops(model: Any, stop_ids: list[int]) -> None:
    """Have the model itself name the ends that it is trained on, however it is saved."""
    if stop_ids and (settings := getattr(model, "generation_config", None)):
        settings.eos_token_id = with_stops_first(stop_ids, settings.eos_token_id)
