"""Just enough of CUDA for Megatron's whole `pretrain()` to run on CPUs. Importing it installs it.

Megatron is told that there is a GPU, and every tensor that it puts there stays on the CPU. The
model, the collectives (on gloo), the optimizers and the checkpoints are Megatron's own code.
"""

import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import wraps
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


stand_in_for_the_device()
keep_tensors_on_the_cpu()
