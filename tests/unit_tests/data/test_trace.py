"""`megatok trace`, against the tokens that megatron-core's own datasets give."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatok import build_tokenizer
from megatok.data import IndexedReader
from megatok.data.rows.sft_dataset import MegatronPackedSFTDataset
from tests.corpora import jsonl, sentences, write
from tests.stored_data import BYTES, EOD, encode, encode_chats, write_records

LENGTH = 16


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    """A blend asks for its rank."""
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A pair whose documents are lists of texts, and the parts of a folder."""
    root = tmp_path_factory.mktemp("data")
    texts = sentences(60, words=5)
    lists = [texts[n : n + n % 3] for n in range(30)]
    single = encode(write(root / "lists.jsonl", jsonl(lists)), root / "lists", keep_fields=["text"])
    records = [{"text": text, "id": number} for number, text in enumerate(texts)]
    corpus = write_records(root / "web.jsonl", records)
    encode(corpus, output_dir=root / "web", part_bytes=1200, keep_fields=["id"])
    return single, [pair.prefix for pair in IndexedReader(root / "web").dataset.pairs]


def build(cache, prefixes, weights=None, *, sizes=(90, 8, 0), seed=7, kind=GPTDataset, **options):
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=LENGTH,
        blend=(prefixes, weights),
        split="70,30,0",
        path_to_cache=cache and str(cache),
        tokenizer=build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **options,
    )
    return BlendedMegatronDatasetBuilder(kind, list(sizes), lambda: True, config).build()


def trace(run, *arguments):
    return list(map(json.loads, run("trace", *arguments, "--json").splitlines()))


def ids_of(sample):
    return [token for document in sample["documents"] for token in document["ids"]]


def given(dataset, index):
    """A sample's tokens, and the label of the last."""
    return [*dataset[index]["tokens"].tolist(), int(dataset[index]["labels"][-1])]


@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize("blend", ["none", "by size", "by weight"])
def test_it_names_the_very_tokens_of_every_sample(blend, split, data, run, tmp_path):
    prefixes = [data[0]] if blend == "none" else [data[0], *data[1]]
    weights = [float(n + 1) for n in range(len(prefixes))] if blend == "by weight" else None
    dataset = build(tmp_path, prefixes, weights)[split]
    name = ("train", "valid")[split]
    samples = trace(run, tmp_path, "--samples", f"0:{len(dataset)}", "--split", name)
    assert list(map(ids_of, samples)) == [given(dataset, n) for n in range(len(dataset))]
    assert len({sample["dataset"] for sample in samples}) >= min(len(prefixes), 2)
    # Each excerpt must be found again in the line of the corpus that it is said to come from.
    for document in (document for sample in samples for document in sample["documents"]):
        source = document["source"]
        record = json.loads(Path(source["file"]).read_text().splitlines()[source["number"] - 1])
        ids = [*"".join(record["text"]).encode(), EOD]
        assert ids[document["start"] :][: len(document["ids"])] == document["ids"]
        assert source["fields"].items() <= record.items()


def test_an_iteration_counts_from_one(data, run, tmp_path):
    train = build(tmp_path, data[1])[0]
    samples = trace(run, tmp_path, "--iteration", 3, "--global-batch-size", 4)
    assert [sample["sample"] for sample in samples] == [8, 9, 10, 11]
    assert list(map(ids_of, samples)) == [given(train, n) for n in range(8, 12)]
    shown = run("trace", tmp_path, "--samples", 8, *BYTES)
    assert shown.startswith(f"sample 8: {samples[0]['dataset']}\n")
    assert f"web.jsonl, line {samples[0]['documents'][0]['source']['number']} {{" in shown
    assert f"had {len(train)}" in run("trace", tmp_path, "--samples", len(train), fails=True)
    assert "go together" in run("trace", tmp_path, "--iteration", 1, fails=True)
    null = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300]
    assert "another tokenizer" in run("trace", tmp_path, "--samples", 0, *null, fails=True)


def test_megatrons_other_ways_of_cutting_samples(data, run, tmp_path):
    train = build(tmp_path / "a", [data[0]], add_extra_token_to_sequence=False)[0]
    samples = trace(run, tmp_path / "a", "--samples", f"0:{len(train)}")
    assert [ids_of(each)[:LENGTH] for each in samples] == [
        train[n]["tokens"].tolist() for n in range(len(train))
    ]
    valid = build(tmp_path / "b", [data[0]], drop_last_partial_validation_sequence=False)[1]
    samples = trace(run, tmp_path / "b", "--samples", f"0:{len(valid)}", "--split", "valid")
    assert min(len(ids_of(each)) for each in samples) <= LENGTH
    padded = [(ids_of(each) + [0] * LENGTH)[: LENGTH + 1] for each in samples]
    assert padded == [given(valid, n) for n in range(len(valid))]


@pytest.mark.parametrize("weights", [None, [1.0, 2.0]])
def test_packed_rows_are_traced_with_their_masks(weights, run, tmp_path):
    exchanges = [(chr(97 + n) * (1 + n % 5), chr(65 + n) * (1 + n % 3)) for n in range(24)]
    prefixes = [
        encode_chats(tmp_path / "in.jsonl", exchanges, tmp_path / "sft", shard=(index, 2))
        for index in range(2 if weights else 1)
    ]
    train = build(tmp_path / "cache", prefixes, weights, kind=MegatronPackedSFTDataset)[0]
    samples = trace(run, tmp_path / "cache", "--samples", f"0:{len(train)}", *BYTES)
    for number, sample in enumerate(samples):
        ids, row = ids_of(sample), train[number]
        assert row["tokens"].tolist() == ids + [row["tokens"][-1]] * (LENGTH - len(ids))
        masks = [document["mask"] for document in sample["documents"]]
        assert row["loss_mask"].tolist()[: len(ids)] == [n for m in masks for n in [*m[1:], 0]]
        for document in sample["documents"]:
            assert document["text"] == "".join(exchanges[document["source"]["number"] - 1])
    assert "    a[[A]]\n" in run("trace", tmp_path / "cache", "--samples", "0:40", *BYTES)


def test_in_a_shared_cache_the_job_must_be_chosen(data, run, tmp_path):
    build(tmp_path, data[1], seed=1)
    second = build(tmp_path, data[1], seed=2)[0]
    refusal = run("trace", tmp_path, "--samples", 0, fails=True)
    [file] = [line.split()[0] for line in refusal.splitlines() if "seed 2" in line]
    assert ids_of(trace(run, file, "--samples", 0)[0]) == given(second, 0)


def test_the_cache_beside_the_data_is_found_with_a_warning(run, tmp_path):
    prefix = encode(write(tmp_path / "in.jsonl", jsonl(sentences(9))), tmp_path / "web")
    train = build(None, [prefix])[0]
    assert ids_of(trace(run, prefix, "--samples", 5)[0]) == given(train, 5)
    assert "order of a blend was not saved" in run.warnings


@pytest.mark.parametrize("now", [sentences(9, seed=1), ["one"]])
def test_data_that_has_changed_since_is_refused(now, run, tmp_path):
    prefix = encode(write(tmp_path / "in.jsonl", jsonl(sentences(9))), tmp_path / "web")
    build(tmp_path / "cache", [prefix])
    encode(write(tmp_path / "in.jsonl", jsonl(now)), tmp_path / "web")
    assert "has changed" in run("trace", tmp_path / "cache", "--samples", "0:1", fails=True)


def test_a_cache_that_is_not_one_is_refused(data, run, tmp_path):
    assert "holds no index" in run("trace", tmp_path, "--samples", 0, fails=True)
    assert "Cannot read" in run("trace", tmp_path / "absent", "--samples", 0, fails=True)
    build(tmp_path, [data[0]])
    [shuffle] = tmp_path.glob("*train-shuffle_index.npy")
    np.save(shuffle, np.array([print], object))
    assert shuffle.name in run("trace", tmp_path, "--samples", 0, fails=True)


def test_it_needs_no_torch(data, tmp_path):
    build(tmp_path, data[1])
    code = "import sys; sys.modules['torch'] = None; import megatok.tools.cli as c; exit(c.main())"
    command = [sys.executable, "-c", code, "trace", tmp_path, "--samples", "0", *BYTES]
    assert "web.jsonl, line" in subprocess.check_output(command, text=True, timeout=120)
