"""Just enough of CUDA for Megatron's whole `pretrain()` to run on CPUs. Importing it installs it.

Megatron is told that there is a GPU, and every tensor that it puts there stays on the CPU. The
model, the collectives (on gloo), the optimizers and the checkpoints are Megatron's own code.
"""

import sys
import sysconfig
from collections import defaultdict
from contextlib import nullcontext, suppress
from functools import wraps
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch._dynamo  # first, since it indexes the functions that are replaced below


def nothing(*_, **__):
    return None


def called_by_megatron():
    """torch's own code must go on seeing no GPU."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


class Device(str):
    """Works as a device, and as the number in f"cuda:{device}"."""

    def __format__(self, _):
        return "0"


def on_cpu(function):
    def moved(value):
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if is_cuda else value

    @wraps(function)
    def call(*arguments, pin_memory=False, **options):
        return function(*map(moved, arguments), **{k: moved(v) for k, v in options.items()})

    return call


def stand_in_for_the_device():
    cuda = torch.cuda
    cuda.is_available = lambda: called_by_megatron()
    cuda.device_count = lambda: int(called_by_megatron())
    cuda.current_device = lambda: Device("cpu")
    cuda.set_device = cuda.synchronize = cuda.empty_cache = nothing
    torch.accelerator.memory.empty_host_cache = nothing
    cuda.get_device_properties = lambda *_: SimpleNamespace(name="CPU", major=8, total_memory=2**34)
    cuda.get_device_capability = lambda *_: (8, 0)

    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    cuda.Stream = type("Stream", (), {"__init__": nothing, **vars(stream)})
    cuda.current_stream = cuda.default_stream = cuda.Stream
    cuda.stream = nullcontext
    cuda.is_current_stream_capturing = lambda: False

    cuda.memory_stats = lambda *_: defaultdict(int)
    cuda.device_memory_used = lambda *_: 0

    cuda.default_generators = defaultdict(lambda: torch.default_generator)
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    cuda._lazy_call = lambda call, **_: call() if called_by_megatron() else None


def keep_tensors_on_the_cpu():
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "empty_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))

    tensor_type = torch.Tensor.type

    def cuda_type(self, *arguments):  # Megatron's optimizers sort their parameters by this name
        found = tensor_type(self, *arguments)
        if isinstance(found, str) and called_by_megatron():
            return found.replace("torch.", "torch.cuda.")
        return found

    torch.Tensor.type = cuda_type


def compile_nothing():
    """A checkout borrows the dataset helpers that the installed wheel brings."""
    from megatron.core import datasets
    from megatron.core.datasets import utils

    utils.compile_helpers = nothing
    datasets.__path__.append(f"{sysconfig.get_path('platlib')}/megatron/core/datasets")
    with suppress(ImportError):  # up to 0.16
        from megatron.legacy import fused_kernels

        fused_kernels.load = nothing


def attend_within_packed_samples():
    """On a GPU, Transformer Engine does this. Megatron's own attention refuses packed rows."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    stock = DotProductAttention.forward

    def forward(self, query, key, value, mask, packed_seq_params=None, **options):
        if packed_seq_params is None:
            return stock(self, query, key, value, mask, **options)
        edges = packed_seq_params.cu_seqlens_q.flatten().tolist()
        assert edges == sorted(set(edges)), f"cu_seqlens has empty samples: {edges}"
        assert edges[-1] == len(query), f"cu_seqlens ends at {edges[-1]} of {len(query)}"
        heads_first = [each.transpose(0, 1) for each in (query, key, value)]
        samples = [
            torch.nn.functional.scaled_dot_product_attention(
                *(each[:, start:stop] for each in heads_first), is_causal=True
            )
            for start, stop in pairwise(edges)
        ]
        return torch.cat(samples, dim=1).transpose(0, 1).contiguous()

    DotProductAttention.forward = forward


def resume_with_torchs_adam():
    """The distributed optimizer mishandles the counters of torch's Adam, which GPUs do not use."""
    from megatron.core.optimizer import DistributedOptimizer

    save, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict(self):  # it reads a counter before the first step has made one
        for each in self.get_parameters():
            moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state.setdefault(each, {"step": torch.tensor(0.0), **moments})
        return save(self)

    @torch.no_grad()
    def load_state_dict(self, state):  # it gives all parameters one counter, which each would raise
        load(self, state)
        for each in self.optimizer.state.values():
            each["step"] = torch.tensor(float(state["optimizer"]["param_groups"][0]["step"]))

    DistributedOptimizer.state_dict = state_dict
    DistributedOptimizer.load_state_dict = load_state_dict


stand_in_for_the_device()
keep_tensors_on_the_cpu()
compile_nothing()
attend_within_packed_samples()
resume_with_torchs_adam()
