"""Whole jobs under `megatok launch`, beside the same jobs on stock Megatron."""

import pytest

from tests.megatron_lm.jobs import train

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300, "--mock-data"]


@pytest.mark.parametrize("tp", [1, 2])
def test_the_losses_are_stock_megatrons(tp):
    stock, ours = train(*NULL, tp=tp, launch=False), train(*NULL, tp=tp)
    assert "megatok: " in ours.log
    assert len(stock.losses) == 2
    assert ours.losses == stock.losses
    assert ours.batches == stock.batches
