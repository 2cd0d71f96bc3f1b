"""The gradient of a frozen table that is read from outside its layer, as a fused loss does.

No hook of the layer sees such a read. So for as long as a forward pass awaits its backward pass,
the table takes a gradient after all, which is at once passed on to the trained rows and cleared.
"""

import weakref
from typing import Any

from torch import Tensor

_OPEN_PASSES = "_megatok_open_passes"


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
