"""Starts up as after an in-process restart: rank 0 for the second time, and the spare rank 1 for
the first. The tokenizer of rank 0 lives on from its first start, where it had other peers.
"""

from unittest.mock import patch

import torch
from megatron.training import initialize

if __name__ == "__main__":
    rank = torch.distributed.get_rank()
    if rank == 0:
        with patch("torch.distributed.is_initialized", return_value=False):
            initialize.initialize_megatron(None, {})
    initialize.initialize_megatron(None, {})
    total = torch.tensor(rank)
    torch.distributed.all_reduce(total)
    initialize.JOB["sum_of_ranks"] = int(total)
