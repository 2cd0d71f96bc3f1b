"""The tools and other consumers that only a checkout of Megatron-LM has. Needs MEGATRON_LM."""

from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.data import IndexedReader
from tests.megatron_lm.inputs import BYTES, CORPUS, MOTION, OVER_BYTES, TEXTS, as_flags
from tests.megatron_lm.jobs import CHECKOUT, MEGATRON, PLAIN_TORCH, TINY_GPT, run_script, train
from tests.vocabularies import OPTIONS

TOOLS = Path(CHECKOUT, "tools")
CONSUMERS = Path(__file__).with_name("checkout_consumers.py")
needs_head = pytest.mark.skipif(MEGATRON < (0, 20), reason="written against the newest checkout")


def consume(name, *flags):
    return run_script(
        CONSUMERS, *TINY_GPT.split(), *PLAIN_TORCH.split(), "--consumer", name, *flags
    ).log


def test_preprocess_data_writes_our_ids(tmp_path):
    tok = build_tokenizer(MOTION)
    tok.save_pretrained(tmp_path / "saved")
    flags = ["--input", CORPUS, "--output-prefix", tmp_path / "web", "--workers", 2, "--append-eod"]
    run_script(TOOLS / "preprocess_data.py", *flags, "--tokenizer-model", tmp_path / "saved")
    written = IndexedReader(tmp_path / "web_text_document")
    expected = [[*tok.tokenize(text), tok.eod] for text in TEXTS]
    assert [written[number].tolist() for number in range(len(written))] == expected


def test_preprocess_mmdata_writes_our_ids(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "one.png").write_bytes(b"abcd")
    flags = ["--input", CORPUS, "--input-image", tmp_path / "images", "--pad-length", 8]
    flags += ["--output-prefix", tmp_path / "pairs", "--append-eod", *as_flags(BYTES)]
    run_script(CONSUMERS, "--mmdata", TOOLS / "preprocess_mmdata.py", *flags)
    assert IndexedReader(tmp_path / "pairs")[0].tolist() == list(TEXTS[0].encode()[:8])


@needs_head
def test_a_job_finds_the_cache_that_prepare_cache_made(byte_data, tmp_path):
    flags = [*as_flags(BYTES), "--train-data-path", byte_data, "--data-cache-path", tmp_path]
    plan = [*TINY_GPT.split(), *PLAIN_TORCH.split(), "--train-iters", 2]
    run_script(TOOLS / "prepare_cache.py", *plan, *flags)
    assert len(train(*flags, "--dataloader-fast-cache-load").losses) == 2


@needs_head
def test_rl_fills_up_rollouts_with_a_real_id():
    gpt2 = {name: OPTIONS["gpt2"][name] for name in ("tokenizer_type", "tokenizer_model")}
    log = consume("rl", *as_flags(gpt2), "--perform-rl-step")
    assert "result: [[17250, 612, 50256, 50256]]" in log


@needs_head
def test_bert_embedding_makes_and_pads_its_samples():
    log = consume("bert_embedding", *as_flags(OPTIONS["bert-files"]))
    assert "result: [[101, 7632, 2045, 102], [101, 0, 102, 0]]" in log


@needs_head
def test_the_multimodal_example_makes_its_tile_tags():
    options = {"tokenizer_type": "MultimodalTokenizer", **OVER_BYTES}
    log = consume("multimodal", *as_flags(options), "--tokenizer-prompt-format", "llama3p1")
    assert f"result: {list(b'<tile_1>')}" in log
