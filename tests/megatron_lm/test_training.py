"""Starting whole jobs: under `megatok launch`, with flags only, and on stock Megatron."""

import re
from pathlib import Path

import pytest
import torch

from megatok import build_tokenizer
from tests.distributed import torchrun
from tests.megatron_lm.inputs import BYTES, MOTION, NULL, TEXTS, as_flags, tokenize_text
from tests.megatron_lm.jobs import (
    MEGATRON,
    PLAIN_TORCH,
    SCRIPT,
    TINY_GPT,
    Job,
    need_devices,
    run_script,
    train,
)

TOOL = Path(__file__).with_name("tool.py")
needs_metadata = pytest.mark.skipif(MEGATRON < (0, 20), reason="it cannot load a class by flag")


def metadata_flags(tok, folder):
    tok.save_pretrained(folder)
    flags = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", folder]
    return [*flags, "--tokenizer-metadata", folder / "tokenizer_metadata.json"]


def test_jobs_run_on_gpus_where_there_are_any():
    backend = re.search(r"distributed_backend \.+ (\w+)", train(*NULL, steps=1).log)[1]
    assert backend == ("nccl" if torch.cuda.is_available() else "gloo")


@pytest.mark.parametrize("tp", [1, 2])
def test_the_losses_are_stock_megatrons(tp):
    stock, ours = train(*NULL, tp=tp, launch=False), train(*NULL, tp=tp)
    assert "megatok: <NullTokenizer" in ours.log
    assert "megatok: " not in stock.log
    assert len(stock.losses) == 2
    assert ours.losses == stock.losses
    assert ours.batches == stock.batches


def test_torchrun_starts_the_same_job(byte_data):
    need_devices(2)
    flags = [*as_flags(BYTES), "--data-path", byte_data]
    command = [
        "launch",
        SCRIPT,
        *TINY_GPT.split(),
        *PLAIN_TORCH.split(),
        "--train-iters",
        2,
        *flags,
    ]
    command += ["--split", "1,0,0"]
    done = torchrun(2, "-m", "tests.megatron_lm.rank", *command)
    assert done.returncode == 0, done.stderr
    assert Job(done.stdout, []).losses == train(*flags, dp=2).losses != {}


@pytest.mark.parametrize("launch", [True, pytest.param(False, marks=needs_metadata)])
def test_a_type_of_ours_serves_a_sharded_job(launch, tmp_path):
    tok = build_tokenizer(MOTION)
    flags = as_flags(MOTION) if launch else metadata_flags(tok, tmp_path / "saved")
    flags += ["--data-path", tokenize_text(tmp_path / "web", tok), "--save", tmp_path]
    job = train(*flags, tp=2, launch=launch)

    assert len(job.batches) == 8
    for batch in job.batches:
        decoded = tok.detokenize(batch["tokens"][0]).strip("\ufffd")  # it may cut a character
        for piece in decoded.split(tok.detokenize([tok.eod])):
            assert any(piece in text for text in TEXTS), piece
    in_checkpoint = build_tokenizer({"tokenizer_model": tmp_path / "iter_0000002" / "tokenizer"})
    assert in_checkpoint.fingerprint == tok.fingerprint


@pytest.mark.parametrize("launch", [True, pytest.param(False, marks=needs_metadata)])
def test_data_from_another_tokenizer_stops_the_job(launch, tmp_path):
    prefix = tokenize_text(tmp_path / "web", build_tokenizer(MOTION))
    flags = [*metadata_flags(build_tokenizer(BYTES), tmp_path / "saved"), "--data-path", prefix]
    job = train(*flags, tp=2, launch=launch, fails=True)
    assert f"{prefix} was made by another tokenizer" in job.log
    assert not job.losses


@pytest.mark.skipif(MEGATRON < (0, 17), reason="the tool imports a later module")
def test_a_tool_with_its_own_parser_and_workers_gets_our_types():
    job = run_script(TOOL, *as_flags(MOTION), "--text", "a<motion_7>")
    assert f"ids: {build_tokenizer(MOTION).tokenize('a<motion_7>')}" in job.log
