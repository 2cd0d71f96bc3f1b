"""What it takes for a transformers model to keep the samples of a packed row apart.

transformers starts a new sample where the positions start again, but only in some models, and only
with no cache and no attention mask. Nothing in a row can ensure that. So a row is sealed: a model
fails on it, unless `guard` has tested that model and given it the hook that opens rows.
"""

import inspect
from collections import UserDict
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from megatok.errors import ConfigError, MismatchError, import_extra
from megatok.tokenizer.core.layout import IGNORE_INDEX

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")

# The switches that a row seals, and their values once it is opened. A model that has no cache, and
# so ignores the first, reads the second.
_OPENED = {"use_cache": False, "return_dict": True}


class Seal(torch.Tensor):
    """A row's switch. With two elements it has no truth value, even as a plain tensor."""

    has_opener = False
    """Whether this process has guarded any model. It only serves for a clearer error."""

    def __bool__(self) -> NoReturn:
        raise MismatchError(
            "This model got packed rows, and may let their samples see each other. Call "
            "rows.check_model(model) first, or train on megatok.data.to_dataset(...)."
        )

    def tolist(self) -> list[Any]:
        """A tokenizer's collator calls this. The elements stay sealed, for `numpy` to refuse."""
        if not Seal.has_opener and torch.utils.data.get_worker_info() is None:
            bool(self)
        return list(self.unbind())

    def numpy(self, *, force: bool = False) -> NoReturn:
        """`datasets` calls this, and TRL would then drop the positions."""
        raise ConfigError(
            "Packed rows cannot go into a datasets.Dataset, where their samples would run "
            "together. Use megatok.data.to_dataset(...), which TRL can pack itself."
        )


def model_inputs(
    ids: "torch.Tensor", labels: "torch.Tensor", positions: "torch.Tensor"
) -> UserDict[str, "torch.Tensor"]:
    """No attention mask: it grows with the square of the length, and replaces sliding windows.

    From a plain dict, `Trainer` would take the keys that a model's `forward` does not name.
    """
    seal = torch.zeros(2, dtype=torch.bool).as_subclass(Seal)
    seals = dict.fromkeys(_OPENED, seal)
    return UserDict({"input_ids": ids, "labels": labels, "position_ids": positions, **seals})


def guard(model: Any, *, batch_size: int) -> None:
    from transformers import PreTrainedModel

    # PEFT and DDP hold the model inside, and PEFT passes by the hooks of its outermost module.
    inner = next(each for each in model.modules() if isinstance(each, PreTrainedModel))
    takes_positions = "position_ids" in inspect.signature(type(inner).forward).parameters
    if not takes_positions or _leaks(inner, batch_size):
        raise _leak(inner, batch_size)
    hook = partial(_open_rows, takes_batches=batch_size > 1 or not _leaks(inner, 2))
    for module in {inner, inner.base_model}:
        module.register_forward_pre_hook(hook, with_kwargs=True)
    Seal.has_opener = True


def _open_rows(
    model: Any, arguments: Any, inputs: dict[str, Any], *, takes_batches: bool
) -> tuple[Any, dict[str, Any]]:
    """Turn off the cache, and drop the mask of ones that a tokenizer's collator adds."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    is_sealed = isinstance(inputs.get("use_cache"), torch.Tensor)
    hides_nothing = mask is None or (getattr(mask, "ndim", 0) == 2 and mask.all())
    if not hides_nothing or positions is None or positions.ndim != 2:
        return arguments, inputs
    if not is_sealed and positions[:, 1:].all():  # a sample to a row, as in generation
        return arguments, inputs
    if len(positions) > 1 and not takes_batches:
        raise _leak(model, len(positions))
    if is_sealed:
        _check_labels(inputs.get("labels"), positions)
        inputs = inputs | _OPENED
    return arguments, inputs | {"attention_mask": None, "use_cache": False}


def _check_labels(labels: "torch.Tensor | None", positions: "torch.Tensor") -> None:
    """Ours never train the first id of a sample."""
    if labels is not None and (labels[positions == 0] != IGNORE_INDEX).any():
        raise MismatchError(
            "The labels of these packed rows were replaced, as DataCollatorForLanguageModeling "
            "does, so prompts and padding would be trained. Give Trainer no data_collator."
        )


def _leak(model: Any, batch_size: int) -> MismatchError:
    return MismatchError(
        f"In batches of {batch_size}, this {type(model).__name__} lets a sample see the one before "
        "it in its row. Use attn_implementation='sdpa', or flash attention with batches of 1. If "
        "neither helps, train on the unpacked samples of megatok.data.to_dataset(...)."
    )


def _leaks(model: Any, batch_size: int) -> bool:
    """Unlike a comparison of losses, a gradient is exactly zero where nothing leaks."""
    embedding, embedded = model.get_input_embeddings(), []

    def watch(module: Any, arguments: Any, output: "torch.Tensor") -> "torch.Tensor":
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models scale it in place

    def batch(row: list[int]) -> "torch.Tensor":
        return torch.tensor([row] * batch_size, device=embedding.weight.device)

    ids, positions = batch([1, 2, 3, 4, 5, 6]), batch([0, 1, 2, 0, 1, 2])
    modes = {module: module.training for module in model.modules()}
    model.eval()  # gradient checkpointing is then off
    try:
        with embedding.register_forward_hook(watch), torch.enable_grad():
            logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
            (gradient,) = torch.autograd.grad(logits[:, 3:].float().square().sum(), embedded[0])
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return bool(gradient[:, :3].any())
