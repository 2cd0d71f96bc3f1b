"""Megatron's datasets, built in this process as `launch` or as stock Megatron builds them."""

from argparse import Namespace

import pytest
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list

from megatok import build_tokenizer
from megatok.tools.megatron.checkpoints import Checkpoint
from megatok.tools.megatron.data_hooks import DataHooks

TOK = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
LENGTH = 16


@pytest.fixture(scope="module")
def one_rank():
    """A blend asks for its rank."""
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def blend(*words):
    """What Megatron makes of these words after `--data-path`."""
    return get_blend_from_list(list(map(str, words))) if words else None


def gpt_config(*words, cache=None, kind=GPTDatasetConfig, **options):
    defaults = {
        "random_seed": 7,
        "sequence_length": LENGTH,
        "blend": blend(*words),
        "split": "1,0,0" if words else None,
        "path_to_cache": cache and str(cache),
        "tokenizer": TOK,
        "reset_position_ids": False,
        "reset_attention_mask": False,
        "eod_mask_loss": False,
        "create_attention_mask": False,
    }
    return kind(**defaults | options)


def by_stock(config, sizes=(40, 0, 0), kind=GPTDataset):
    return BlendedMegatronDatasetBuilder(kind, list(sizes), lambda: True, config).build()


class Launched:
    """One start of a job, as far as its data goes. `resumes` is the arguments of a checkpoint."""

    def __init__(
        self, config, sizes=(40, 0, 0), kind=GPTDataset, *, resumes=None, iteration=1, **flags
    ):
        self.args = Namespace(**{"global_batch_size": 4, **flags})
        self.hooks = DataHooks(self.args, config.tokenizer)
        if resumes is not None:
            self.hooks.resume(Checkpoint("saved/iter_1", resumes), iteration)
        kind, config = self.hooks.configure(kind, list(sizes), config)
        builder = BlendedMegatronDatasetBuilder(kind, list(sizes), lambda: True, config)
        self.splits = self.hooks.build(BlendedMegatronDatasetBuilder.build, builder)
        self.train, self.valid, _ = self.splits
        self.hooks.store()

    def with_loaders(self, consumed=0):
        self.hooks.note_loader(self.train, consumed)
        self.hooks.note_loader(self.valid, 0)
        return self


def samples(dataset):
    """All of them, as plain values. `dataset` may also be a list of splits."""
    if dataset is None or isinstance(dataset, list):
        return dataset and list(map(samples, dataset))
    return [
        {key: torch.as_tensor(value).tolist() for key, value in dataset[number].items()}
        for number in range(len(dataset))
    ]
