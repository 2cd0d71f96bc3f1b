"""Data and checkpoints that several tests start from."""

import pytest

from megatok import build_tokenizer
from tests.megatron_lm.inputs import BYTES, as_flags, tokenize_text
from tests.megatron_lm.jobs import CHECKOUT, train

if not CHECKOUT:  # no wheel holds these parts of Megatron-LM
    collect_ignore = ["test_checkout.py"]


@pytest.fixture(scope="session")
def byte_data(tmp_path_factory):
    return tokenize_text(tmp_path_factory.mktemp("bytes") / "web", build_tokenizer(BYTES))


@pytest.fixture(scope="session")
def byte_checkpoint(byte_data, tmp_path_factory):
    """Two steps on text. The embedding and the head are tied."""
    folder = tmp_path_factory.mktemp("checkpoint")
    train(*as_flags(BYTES), "--data-path", byte_data, "--save", folder)
    return folder
