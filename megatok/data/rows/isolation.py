"""Having a transformers model keep the samples of a packed row apart, or refuse the row.

transformers starts a new sample where the positions start again, but only in some models, and only
with no cache and no attention mask. `guard` gives a model a hook that sees to all three.
"""

import inspect
import threading
from typing import TYPE_CHECKING, Any

from megatok.errors import ConfigError, MismatchError, import_extra
from megatok.tokenizer.core.layout import IGNORE_INDEX

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")

# The switches that our rows seal, and their values once a row is opened. A model that has no cache,
# and so ignores the first, reads the second.
OPENED = {"use_cache": False, "return_dict": True}
_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_ONE_TRIAL_AT_A_TIME = threading.RLock()  # DataParallel's replicas share their hooks


class _Guard:
    """A forward pre-hook. It tries the model out on its first packed batch, on the right device."""

    def __init__(self) -> None:
        self._passed: set[tuple[object, ...]] = set()

    def __call__(
        self, model: Any, arguments: Any, inputs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Turn off the cache, and drop the mask of ones that a tokenizer's collator adds."""
        positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
        is_sealed = isinstance(inputs.get("use_cache"), torch.Tensor)
        hides_nothing = mask is None or (getattr(mask, "ndim", 0) == 2 and mask.all())
        if not hides_nothing or positions is None or positions.ndim != 2:
            if is_sealed:
                raise MismatchError(
                    "These packed rows got an attention mask or other position_ids, so their "
                    "samples may see each other. Give them to the model as they are, or train on "
                    "megatok.data.to_dataset(...)."
                )
            return arguments, inputs
        if not is_sealed and positions[:, 1:].all():  # a sample to a row, as in generation
            return arguments, inputs
        self.check(model, len(positions), tuple(name for name in _BOUNDARIES if name in inputs))
        if is_sealed:
            _check_labels(inputs.get("labels"), positions)
            inputs = inputs | OPENED
        return arguments, inputs | {"attention_mask": None, "use_cache": False}

    def check(self, model: Any, batch_size: int, boundaries: tuple[str, ...] = ()) -> None:
        """`boundaries` name what a collator gives beside the positions, which some kernels need."""
        case = (model.config._attn_implementation, batch_size > 1, boundaries)
        with _ONE_TRIAL_AT_A_TIME:
            if case not in self._passed and _leaks(model, min(batch_size, 2), boundaries):
                raise MismatchError(
                    f"In batches of {batch_size}, this {type(model).__name__} lets a sample see "
                    "the one before it in its row. Use attn_implementation='sdpa', or flash "
                    "attention with batches of 1. If neither helps, train on "
                    "megatok.data.to_dataset(...), with no packing or padding_free."
                )
            self._passed.add(case)


def guard(model: Any) -> None:
    """Anything but a transformers model is left as it is, and so still fails on a sealed row."""
    if (inner := _inner(model)) is not None:
        for module in (inner, inner.base_model):  # TRL calls the second alone
            if not hasattr(module, "_megatok_guard"):
                module._megatok_guard = _Guard()
                module.register_forward_pre_hook(module._megatok_guard, with_kwargs=True)


def is_guarded(model: Any) -> bool:
    return hasattr(_inner(model), "_megatok_guard")


def check_now(model: Any, batch_size: int) -> None:
    if (inner := _inner(model)) is None:
        raise ConfigError(f"This {type(model).__name__} holds no transformers model. Give one.")
    guard(inner)
    inner._megatok_guard.check(inner, batch_size)


def _inner(model: Any) -> Any:
    """PEFT and DDP hold the model inside, and PEFT passes by the hooks of its outermost module."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((each for each in modules if isinstance(each, PreTrainedModel)), None)


def _check_labels(labels: "torch.Tensor | None", positions: "torch.Tensor") -> None:
    """Ours never train the first id of a sample."""
    if labels is not None and (labels[positions == 0] != IGNORE_INDEX).any():
        raise MismatchError(
            "The labels of these packed rows were replaced, as DataCollatorForLanguageModeling "
            "does, so prompts and padding would be trained. Give Trainer no data_collator."
        )


def _leaks(model: Any, batch_size: int, boundaries: tuple[str, ...]) -> bool:
    """Unlike a comparison of losses, a gradient is exactly zero where nothing leaks."""
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return True
    embedding, embedded = model.get_input_embeddings(), []

    def watch(module: Any, arguments: Any, output: "torch.Tensor") -> "torch.Tensor":
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models scale it in place

    modes = {module: module.training for module in model.modules()}
    model.eval()  # gradient checkpointing is then off
    try:
        with embedding.register_forward_hook(watch), torch.inference_mode(False):
            inputs = _two_samples_a_row(batch_size, boundaries, embedding.weight.device)
            with torch.enable_grad():
                second = model.forward(**inputs, use_cache=False)[0][:, 3:].float()
                # Normalised states have one length, so their squares would have no gradient.
                gradients = torch.autograd.grad(second.sin().sum(), embedded, allow_unused=True)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return any(each[:, :3].any() for each in gradients if each is not None)


def _two_samples_a_row(rows: int, boundaries: tuple[str, ...], device: Any) -> dict[str, Any]:
    places = torch.arange(6 * rows, device=device).view(rows, 6)
    starts = torch.arange(0, 6 * rows + 1, 3, dtype=torch.int32, device=device)
    known = dict(zip(_BOUNDARIES, ((places // 3).int(), starts, starts, 3, 3), strict=True))
    given = {name: known[name] for name in boundaries}
    return {"input_ids": places % 6 + 1, "position_ids": places % 3, **given}
