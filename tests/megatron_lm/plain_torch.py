"""Lets Megatron run without a compiler, Transformer Engine or Apex. Importing it installs it."""

import sysconfig
from contextlib import suppress
from itertools import pairwise

import torch


def compile_nothing():
    """A checkout borrows the dataset helpers that the installed wheel brings."""
    from megatron.core import datasets
    from megatron.core.datasets import utils

    utils.compile_helpers = lambda: None
    datasets.__path__.append(f"{sysconfig.get_path('platlib')}/megatron/core/datasets")
    with suppress(ImportError):  # up to 0.16
        from megatron.legacy import fused_kernels

        fused_kernels.load = lambda _: None


def attend_within_packed_samples():
    """Transformer Engine would do this. Megatron's own attention refuses packed rows."""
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
    """The distributed optimizer mishandles the counters of torch's Adam, which Apex replaces."""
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


compile_nothing()
attend_within_packed_samples()
resume_with_torchs_adam()
