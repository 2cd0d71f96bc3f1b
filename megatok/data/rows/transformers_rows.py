"""What it takes for a transformers model to keep the samples of a packed row apart."""

from typing import TYPE_CHECKING, Any

from megatok.errors import MismatchError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")


class Off(torch.Tensor):
    """A `False` that is still one after a collator has stacked it into a batch."""

    def __bool__(self) -> bool:
        return False


def model_inputs(
    ids: "torch.Tensor", labels: "torch.Tensor", positions: "torch.Tensor"
) -> dict[str, "torch.Tensor"]:
    """transformers starts a new sample where the positions start again, if it keeps no cache.

    An attention mask would serve too, but grows with the square of the length, and replaces a
    model's sliding windows.
    """
    no_cache = torch.tensor(False).as_subclass(Off)
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": no_cache}


def check_samples_apart(model: Any, *, batch_size: int) -> None:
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
    if gradient[:, :3].any():
        raise MismatchError(
            f"In batches of {batch_size}, this {type(model).__name__} lets a sample see the one "
            "before it in its row. Use attn_implementation='sdpa', or flash attention with batches "
            "of 1, or upgrade transformers. If none helps, this model cannot train on packed rows."
        )
