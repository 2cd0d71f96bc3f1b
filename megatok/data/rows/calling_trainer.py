"""Finding the transformers `Trainer` that is reading our rows.

Its settings decide whether a sample gets its own loss, and it hands them to no dataset. The call
stack is the one place where rows can see them without a change to the library.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple


class Training(NamedTuple):
    """A trainer, and those of its public arguments that bear on our rows."""

    trainer: Any
    model: Any
    args: Any
    data_collator: Any
    processing_class: Any
    train_dataset: Any
    eval_dataset: Any

    @property
    def datasets(self) -> list[Any]:
        """With those inside a `Subset`, a `ConcatDataset` or a wrapper like them."""
        held_out = self.eval_dataset
        others = held_out.values() if isinstance(held_out, dict) else [held_out]
        return [inner for each in (self.train_dataset, *others) for inner in _within(each)]

    def trains_on(self, dataset: Any) -> bool:
        return any(each is dataset for each in _within(self.train_dataset))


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


def _within(outer: Any, around: tuple[int, ...] = ()) -> Iterator[Any]:
    from torch.utils.data import Dataset

    def is_dataset(each: Any) -> bool:
        return isinstance(each, Dataset) or hasattr(type(each), "features")

    if not is_dataset(outer) or id(outer) in around:
        return
    yield outer
    for held in vars(outer).values() if isinstance(outer, Dataset) else ():
        for each in takewhile(is_dataset, held if isinstance(held, list | tuple) else [held]):
            yield from _within(each, (*around, id(outer)))


def locals_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    """Those of the innermost call of `function` that led here, if one did."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame.f_locals if frame else None
