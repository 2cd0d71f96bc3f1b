"""The helper under every test with ranks must not let a failure or a hang through."""

import time

import pytest

from tests.distributed import run_ranks


def _sum_of_ranks(rank, scale):
    import torch

    total = torch.tensor(rank * scale)
    torch.distributed.all_reduce(total)
    return rank, total.item()


def _last_rank_raises(rank):
    if rank == 1:
        raise KeyError("on purpose")


def _sleep(rank):
    time.sleep(600)


def test_results_come_in_the_order_of_the_ranks():
    assert run_ranks(_sum_of_ranks, 3, 10) == [(0, 30), (1, 30), (2, 30)]


def test_an_error_on_one_rank_fails_the_test():
    with pytest.raises(AssertionError, match="on purpose"):
        run_ranks(_last_rank_raises, 2)


def test_a_hang_fails_the_test():
    with pytest.raises(AssertionError, match="still running"):
        run_ranks(_sleep, 2, timeout=1)
