"""The launcher and the metadata route, through the newest Megatron's own start-up."""

import json
from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.data import ConversationSamples, preprocess
from tests.distributed import torchrun

PROBE = Path(__file__).with_name("pretrain_probe.py")
CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"
TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]
LAUNCH = ["-m", "megatok", "launch"]
JOB = """
    --num-layers 1 --hidden-size 16 --num-attention-heads 2 --transformer-impl local
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --train-iters 8 --lr 1e-3
    --distributed-backend gloo --no-gradient-accumulation-fusion --split 1,0,0
    --no-create-attention-mask-in-dataloader
"""
BYTES = {"tokenizer_type": "ByteLevelTokenizer"}
MOTION = {"tokenizer_type": "MotionTokenizer", "base_tokenizer_type": "ByteLevelTokenizer"}
MOTION |= {"motion_codebook_size": 300}
NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 1024, "--mock-data"]


@pytest.fixture
def start(tmp_path):
    """Runs the probe, and gives each rank's report or, with `fails`, the job's errors."""

    def run(launcher, *flags, ranks=1, fails=False):
        report = tmp_path / "report"
        flags = [*JOB.split(), "--tensor-model-parallel-size", ranks, "--report", report, *flags]
        done = torchrun(ranks, *launcher, PROBE, *flags)
        assert (done.returncode != 0) == fails, done.stderr
        if fails:
            return done.stderr
        return [json.loads((report / f"{rank}.json").read_text()) for rank in range(ranks)]

    return run


def as_flags(options):
    return [each for name, v in options.items() for each in (f"--{name.replace('_', '-')}", v)]


def metadata_flags(folder):
    flags = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", folder]
    return [*flags, "--tokenizer-metadata", folder / "tokenizer_metadata.json"]


def tokenized(folder, tok):
    return preprocess([CORPUS], folder / "data", tok, append_eod=True, workers=1).prefixes[0]


@pytest.mark.parametrize("route", ["launcher", "metadata"])
def test_a_type_of_ours_serves_a_sharded_job(route, start, tmp_path):
    tok = build_tokenizer(MOTION)
    tok.save_pretrained(tmp_path / "saved")
    data = ["--data-path", tokenized(tmp_path, tok)]
    if route == "launcher":
        reports = start(LAUNCH, *as_flags(MOTION), *data, ranks=2)
    else:
        reports = start([], *metadata_flags(tmp_path / "saved"), *data, ranks=2)

    for report in reports:
        assert report["fingerprint"] == tok.fingerprint
        assert report["datasets_share_it"]
        assert report["model_vocab_size"] == 768
        assert report["last_id_decodes_to"] == ""
    for sample in reports[0]["samples"]:
        decoded = tok.detokenize(sample["tokens"]).strip("\ufffd")  # it may cut a character
        for piece in decoded.split(tok.detokenize([tok.eod])):
            assert any(piece in text for text in TEXTS), piece
    in_checkpoint = build_tokenizer({"tokenizer_model": tmp_path / "report" / "tokenizer"})
    assert in_checkpoint.fingerprint == tok.fingerprint


@pytest.mark.parametrize("route", ["launcher", "metadata"])
def test_data_from_another_tokenizer_stops_the_job(route, start, tmp_path):
    build_tokenizer(BYTES).save_pretrained(tmp_path / "saved")
    prefix = tokenized(tmp_path, build_tokenizer(MOTION))
    launcher = LAUNCH if route == "launcher" else []
    flags = [*metadata_flags(tmp_path / "saved"), "--data-path", prefix]
    errors = start(launcher, *flags, ranks=2, fails=True)
    marker = "megatok: error: Failed on rank 0" if launcher else "MismatchError"
    assert any(marker in line and str(prefix) in line for line in errors.splitlines()), errors
    assert not (tmp_path / "report").exists()


def test_without_a_choice_the_job_is_the_stock_one(start):
    (stock,), (ours,) = start([], *NULL), start(LAUNCH, *NULL)
    assert stock["fingerprint"] is None
    assert ours["fingerprint"]
    for name in ("ids", "model_vocab_size", "samples"):
        assert ours[name] == stock[name]


def test_a_checkpoint_needs_the_choice_and_the_flag_gives_it(start, tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100")
    assert "--megatron-compat legacy" in start(LAUNCH, *NULL, "--load", tmp_path, fails=True)
    (report,) = start(LAUNCH, *NULL, "--load", tmp_path, "--megatron-compat", "legacy")
    assert report["model_vocab_size"] == 1152  # the legacy eod is id 1024


def test_sft_reads_ids_with_their_mask_and_nothing_else_may(start, tmp_path):
    options = {
        **MOTION,
        "tokenizer_type": "SFTTokenizer",
        "sft_tokenizer_prompt_format": "identity",
    }
    del options["motion_codebook_size"]
    turns = [{"role": "user", "content": "asked"}, {"role": "assistant", "content": "TOLD"}]
    chats = tmp_path / "chats.jsonl"
    chats.write_text((json.dumps({"messages": turns}) + "\n") * 40)
    tok = build_tokenizer(options)
    summary = preprocess([chats], tmp_path / "sft", tok, samples=ConversationSamples(), workers=1)
    flags = [*as_flags(options), "--data-path", summary.prefixes[0]]

    assert "comes with a loss mask" in start(LAUNCH, *flags, fails=True)
    report, _ = start(LAUNCH, *flags, "--sft", ranks=2)
    for sample in report["samples"]:
        trained = [i for i, on in zip(sample["labels"], sample["loss_mask"], strict=True) if on]
        assert set(tok.detokenize(trained, skip_special_tokens=True)) == set("TOLD")
        assert len(sample["tokens"]) == sample["cu_seqlens"][-1] == 64
