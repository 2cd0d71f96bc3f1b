"""Megatron's own SFTDataset with our tokenizer, and our packed dataset beside it."""

import json
from argparse import Namespace

import pytest
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.utils import flatten_batch_for_packed_sequences
from megatron.training.datasets.sft_dataset import SFTDataset, SFTDatasetConfig

from megatok import build_tokenizer
from megatok.data import ConversationSamples, preprocess
from megatok.tools.megatron.data_hooks import DataHooks
from tests.vocabularies import SMOLLM2

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Red."},
    {"role": "user", "content": "Another?"},
    {"role": "assistant", "content": "Blue."},
]
LENGTH = 64


@pytest.fixture(scope="module")
def tok():
    return build_tokenizer(
        {
            "tokenizer_type": "SFTTokenizer",
            "tokenizer_model": SMOLLM2,
            "sft_tokenizer_prompt_format": "default",
        }
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("sft") / "chats.jsonl"
    path.write_text((json.dumps({"messages": CONVERSATION}) + "\n") * 4)
    return path


def _batch(paths, tok, cache):
    config = SFTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend=(list(map(str, paths)), [1.0] * len(paths) if len(paths) > 1 else None),
        split="1,0,0",
        path_to_cache=str(cache),
        tokenizer=tok,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        context_parallel_size=1,
    )
    kind, config = DataHooks(Namespace(sft=True), tok).configure(SFTDataset, [4, 0, 0], config)
    train, _, _ = BlendedMegatronDatasetBuilder(kind, [4, 0, 0], lambda: True, config).build()
    return next(iter(torch.utils.data.DataLoader(train, batch_size=2)))


@pytest.fixture(scope="module")
def theirs(tok, source):
    return _batch([source], tok, source.parent)


@pytest.fixture(scope="module")
def prefix(tok, source):
    summary = preprocess([source], source.parent / "out", tok, samples=ConversationSamples())
    return summary.prefixes[0]


def test_megatrons_dataset_trains_the_answers_and_their_ends(tok, theirs):
    trained = theirs["labels"][0][theirs["loss_mask"][0] == 1]
    assert tok.detokenize(trained) == "Red.<|im_end|>\nBlue.<|im_end|>\n"


def test_our_batches_equal_megatrons_in_keys_types_and_values(tok, theirs, prefix, tmp_path):
    ours = _batch([prefix], tok, tmp_path)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert ours[key].dtype == expected.dtype, key
        assert torch.equal(ours[key], expected), key
    assert flatten_batch_for_packed_sequences(ours)["cu_seqlens"].flatten().tolist() == [
        0,
        LENGTH,
        2 * LENGTH,
    ]


def test_our_datasets_blend(tok, theirs, prefix, tmp_path):
    ours = _batch([prefix, prefix], tok, tmp_path)
    assert ours["dataset_id"].tolist() == [0, 1]
    assert torch.equal(ours["labels"], theirs["labels"])
