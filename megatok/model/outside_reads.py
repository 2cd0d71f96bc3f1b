"""The values and the gradient of a table that is read from outside its layer, as by a fused loss.

No hook of the layer sees such a read. So the layer's dict of parameters supplies the values. And
for as long as a forward pass awaits its backward pass, the frozen table takes a gradient after all,
which is at once passed on to the trained rows and cleared.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

_OPEN_PASSES = "_megatok_open_passes"
_READS_PLAINLY = ContextVar("megatok_reads_plainly", default=False)


class ShownParameters(dict[str, Any]):
    """A layer's `_parameters`, with which `layer.weight` is what `show("weight")` gives.

    Only indexing is changed: optimizers, casts and state dicts iterate, and get the parameters.
    """

    def __init__(self, parameters: Mapping[str, Any], show: Callable[[str], Any]) -> None:
        super().__init__(parameters)
        self._show = show

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name) if _READS_PLAINLY.get() else self._show(name)


@contextmanager
def plain_reads() -> Iterator[None]:
    """A block in which `layer.weight` is the parameter itself, whichever adapter is active."""
    before = _READS_PLAINLY.set(True)
    try:
        yield
    finally:
        _READS_PLAINLY.reset(before)


def catch_gradient(table: Tensor, rows: Tensor, positions: Tensor, axis: int, until: Any) -> None:
    """`until` is the pass's first autograd node: it runs last, or is dropped with the graph."""

    def pass_on(table: Tensor) -> None:
        gradient, table.grad = table.grad, None
        if gradient is not None:  # or the hook of another open pass has taken it
            own = gradient.to_dense().index_select(axis, positions).movedim(axis, 0)
            rows.backward(own.to(rows.dtype))  # type: ignore[no-untyped-call]

    def close() -> None:
        hook.remove()
        passes[:] = [each for each in passes if each.alive]
        if not passes:
            table.requires_grad_(False)

    hook = table.requires_grad_(True).register_post_accumulate_grad_hook(pass_on)  # type: ignore[no-untyped-call]
    close_once = weakref.finalize(until, close)
    passes = vars(table).setdefault(_OPEN_PASSES, [])
    passes.append(close_once)
    until.register_prehook(lambda _gradients: close_once())


def stop_catching(table: Tensor) -> None:
    for close in list(vars(table).get(_OPEN_PASSES, ())):
        close()
    vars(table).pop(_OPEN_PASSES, None)
