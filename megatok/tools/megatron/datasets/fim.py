"""What Megatron's dataset for filling in the middle needs, to be right and repeatable."""

from functools import cache
from typing import Any

import numpy as np

from megatok.errors import ConfigError
from megatok.tools.megatron.datasets.low_level import DataPath
from megatok.tools.megatron.patching import Function, wrap

_DEFAULT_EOD = "<|endoftext|>"


def with_real_eod(tokens: dict[str, str], tokenizer: Any) -> dict[str, str]:
    """FIM finds the ends of documents by the token that a flag spells."""
    if tokenizer.eod is None or tokenizer.token_id(tokens["eod"]) == tokenizer.eod:
        return tokens
    spelling = tokenizer.inv_vocab[tokenizer.eod]
    if tokens["eod"] != _DEFAULT_EOD:
        raise ConfigError(
            f"--fim-eod-token is {tokens['eod']!r}, but this tokenizer's documents end with "
            f"{spelling!r}, so FIM would run them together. Drop the flag."
        )
    return {**tokens, "eod": spelling}


@cache
def seed_each_sample(kind: type) -> None:
    """Megatron has one generator for a dataset, which starts again in each process and job."""
    wrap(kind, "_query_document_sample_shuffle_indices", _seeded)


def _seeded(query: Function, dataset: Any, sample: int) -> Any:
    if isinstance(dataset.dataset_path, DataPath):
        seed = [dataset.config.random_seed, dataset.index_split.value, int(sample)]
        dataset.np_rng = np.random.RandomState(np.random.PCG64(seed))
    return query(dataset, sample)
