"""Megatron's own datasets and inference controller, reading our tokenizers."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from megatok import build_tokenizer
from megatok.data import preprocess
from tests.distributed import run_ranks
from tests.vocabularies import OPTIONS, tokenizer

CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"
TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]
GPT = {"reset_position_ids": True, "reset_attention_mask": False, "eod_mask_loss": True}
MASKED = {
    "masking_probability": 0.15,
    "short_sequence_probability": 0.1,
    "masking_max_ngram": 3,
    "masking_do_full_word": True,
    "masking_do_permutation": False,
    "masking_use_longer_ngrams": False,
}


def _tokenized(folder, name, texts, tok, **options):
    source = folder / f"{name}.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(preprocess([source], folder / name, tok, workers=1, **options).prefixes[0])


def _samples(rank, module, dataset, config, options):
    from megatron.core.datasets import blended_megatron_dataset_builder as builders
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    MockGPTLowLevelDataset.size = 100  # its 100,000 documents take seconds to index
    module = importlib.import_module(f"megatron.core.datasets.{module}")
    config = getattr(module, config)(random_seed=1, split="1,0,0", **options)
    builder = builders.BlendedMegatronDatasetBuilder
    train = builder(getattr(module, dataset), [20, 0, 0], lambda: True, config).build()[0]
    return [{name: np.asarray(each).tolist() for name, each in train[i].items()} for i in range(20)]


def _gpt_samples(dataset, ranks=1, **options):
    options = {"sequence_length": 32, "create_attention_mask": False, **GPT, **options}
    return run_ranks(_samples, ranks, "gpt_dataset", dataset, "GPTDatasetConfig", options)


def test_a_blend_gives_every_rank_the_same_samples_of_our_documents(tmp_path):
    tok, halves = tokenizer("gpt2"), (TEXTS[:8], TEXTS[8:])
    prefixes = [_tokenized(tmp_path, f"part{n}", halves[n], tok, append_eod=True) for n in (0, 1)]
    first, second = _gpt_samples("GPTDataset", 2, tokenizer=tok, blend=(prefixes, [1, 3]))
    assert first == second
    assert sum(sample["dataset_id"] for sample in first) == 15
    for sample in first:
        decoded = tok.detokenize(sample["tokens"]).strip("\ufffd")  # it may cut a character
        for piece in decoded.split("<|endoftext|>"):
            assert any(piece in text for text in halves[sample["dataset_id"]]), piece
        assert sample["loss_mask"] == [float(each != 50256) for each in sample["tokens"]]


def test_another_tokenizer_does_not_reuse_megatrons_index_cache(tmp_path):
    prefix = _tokenized(tmp_path, "data", TEXTS, tokenizer("mistral"), append_eod=True)
    counts, cache = [], tmp_path / "cache"
    for name in ("mistral", "mistral", "mistral-llama2"):
        options = {"blend": ([prefix], None), "path_to_cache": str(cache)}
        _gpt_samples("GPTDataset", tokenizer=tokenizer(name), **options)
        counts.append(len(list(cache.glob("*description.txt"))))
    assert counts == [1, 1, 2]


def test_mock_data_stays_inside_the_vocabulary():
    (samples,) = _gpt_samples("MockGPTDataset", tokenizer=tokenizer("null"), sequence_length=2048)
    assert max(max(sample["tokens"]) for sample in samples) == tokenizer("null").eod == 1000


@pytest.fixture(scope="module")
def masked_options(tmp_path_factory):
    tok = build_tokenizer({**OPTIONS["bert-files"], "vocab_extra_ids": 100})
    sentences = [text.split(". ") for text in TEXTS]
    prefix = _tokenized(tmp_path_factory.mktemp("masked"), "data", sentences, tok)
    return {"tokenizer": tok, "blend": ([prefix], None), "sequence_length": 64, **MASKED}


def test_bert_samples_are_framed_and_masked_with_our_ids(masked_options):
    options = {"classification_head": True, "masking_use_geometric_distribution": False}
    names = ("bert_dataset", "BERTMaskedWordPieceDataset", "BERTMaskedWordPieceDatasetConfig")
    (samples,) = run_ranks(_samples, 1, *names, masked_options | options)
    for sample in samples:
        assert sample["text"][0] == 101
        assert sample["text"][sum(sample["padding_mask"]) - 1] == 102
    assert any(103 in sample["text"] for sample in samples)


def test_t5_samples_use_our_sentinels(masked_options):
    options = {"sequence_length_decoder": 32, "masking_use_geometric_distribution": True}
    names = ("t5_dataset", "T5MaskedWordPieceDataset", "T5MaskedWordPieceDatasetConfig")
    (samples,) = run_ranks(_samples, 1, *names, masked_options | options)
    bos, eos, first_sentinel = 30522, 30523, 30524
    for sample in samples:
        assert sample["text_dec"][:2] == [bos, first_sentinel]
        assert first_sentinel in sample["text_enc"]
        assert sample["labels"][sum(sample["loss_mask"]) - 1] == eos


def _through_the_controller(rank, tok, prompt):
    from megatron.core.inference.text_generation_controllers import text_generation_controller

    # Its constructor needs a model on a GPU; the methods that read the tokenizer do not.
    controller = object.__new__(text_generation_controller.TextGenerationController)
    controller.tokenizer = tok
    ids = controller.tokenize_prompt(prompt, add_BOS=tok.bos is not None)
    generated = torch.tensor([*ids, tok.layout.padded_size - 1, tok.eod])
    return controller.detokenize_generations(generated, torch.tensor([len(generated)]), True)


@pytest.mark.parametrize("name", ["gpt2", "mistral-specials", "bytes"])
def test_the_inference_controller_decodes_even_a_sampled_padding_id(name):
    prompt = "The harbour was quiet"
    ((text, (segments,)),) = run_ranks(_through_the_controller, 1, tokenizer(name), prompt)
    assert text == "".join(segments) == prompt
