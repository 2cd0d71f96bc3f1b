"""A checkpoint knows its tokenizer, and a job that loads it is held to that."""

import shutil

import pytest

from megatok import build_tokenizer
from tests.megatron_lm.inputs import (
    BYTES,
    MOTION,
    NULL,
    SFT,
    as_flags,
    tokenize_chats,
    tokenize_text,
)
from tests.megatron_lm.jobs import MEGATRON, train
from tests.vocabularies import GPT2, MISTRAL_MODEL

ROBERTA = "FacebookAI/roberta-base"
SENTENCEPIECE = {"tokenizer_type": "SentencePieceTokenizer", "tokenizer_model": MISTRAL_MODEL}
DISTRIBUTED_BF16 = ["--bf16", "--use-distributed-optimizer"]


def saved_in(checkpoints, iteration=2):
    return build_tokenizer({"tokenizer_model": checkpoints / f"iter_{iteration:07d}" / "tokenizer"})


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [([], {"tp": 2}), (DISTRIBUTED_BF16, {"dp": 2}), (["--ckpt-format", "torch"], {})],
    ids=["tensor-parallel", "distributed-optimizer", "torch-format"],
)
def test_a_resumed_job_continues_the_unbroken_one(flags, ranks, byte_data, tmp_path):
    flags = [*flags, *as_flags(BYTES), "--data-path", byte_data]
    unbroken = train(*flags, "--save", tmp_path, "--save-interval", 2, steps=4, **ranks)
    for iteration in (2, 4):
        assert saved_in(tmp_path, iteration).fingerprint == build_tokenizer(BYTES).fingerprint

    resumed = train(*flags, "--load", tmp_path, "--ckpt-step", 2, steps=4, **ranks)
    assert resumed.losses == {step: unbroken.losses[step] for step in (3, 4)}
    assert "are new" not in resumed.log


def test_a_non_persistent_checkpoint_gets_the_tokenizer_too(byte_data, tmp_path):
    flags = ["--non-persistent-ckpt-type", "global", "--non-persistent-save-interval", 1]
    train(*as_flags(BYTES), "--data-path", byte_data, "--save", tmp_path, *flags)
    assert saved_in(tmp_path / "non_persistent").fingerprint == build_tokenizer(BYTES).fingerprint


def test_another_vocabulary_of_the_same_padded_size_stops_the_job(tmp_path):
    def flags(name):
        options = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name}
        data = tokenize_text(tmp_path / name.replace("/", "_"), build_tokenizer(options))
        return [*as_flags(options), "--data-path", data]

    train(*flags(GPT2), "--save", tmp_path / "run", steps=1)
    resume = [*flags(ROBERTA), "--load", tmp_path / "run"]
    job = train(*resume, dp=2, fails=True)
    assert "the token of id 0 was '!', and is now '<s>'" in job.error
    assert not job.losses

    job = train(*resume, "--allow-tokenizer-mismatch", "--allow-data-change")
    assert "Going on, as --allow-tokenizer-mismatch says" in job.log
    assert list(job.losses) == [2]


def test_a_checkpoint_is_checked_without_its_tokenizer_folder(byte_checkpoint, byte_data, tmp_path):
    bare = shutil.copytree(
        byte_checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer")
    )
    same = train(*as_flags(BYTES), "--data-path", byte_data, "--load", bare, steps=3)
    assert list(same.losses) == [3]
    assert "<ByteLevelTokenizer" in train(*NULL, "--load", bare, steps=3, fails=True).error


class TestConversations:
    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls, tmp_path_factory):
        """The flags for a job's data and checkpoints, and its losses."""
        folder = tmp_path_factory.mktemp("sft")
        flags = ["--sft", "--data-path", tokenize_chats(folder / "chats", build_tokenizer(SFT))]
        job = train(*as_flags(SFT), *flags, "--save", folder, "--save-interval", 2, steps=3)
        return [*flags, "--load", folder, "--ckpt-step", 2], job.losses

    def test_use_checkpoint_args_restores_the_prompt_format(self, trained, tmp_path):
        flags, losses = trained
        job = train(*flags, "--use-checkpoint-args", "--save", tmp_path, steps=3)
        assert job.losses == {3: losses[3]}
        assert saved_in(tmp_path, 3).prompt_format == "identity"

    def test_another_prompt_format_stops_the_job(self, trained):
        other = as_flags(SFT | {"sft_tokenizer_prompt_format": "nemotron-nano-v2"})
        error = train(*other, *trained[0], steps=3, fails=True).error
        assert "prompt_format was identity, and is now nemotron-nano-v2" in error


def test_use_checkpoint_args_adds_tokens_once_and_then_restores_them(byte_checkpoint, tmp_path):
    tok = build_tokenizer(MOTION)
    flags = ["--data-path", tokenize_text(tmp_path / "web", tok), "--use-checkpoint-args"]
    flags += ["--pretrained-checkpoint", byte_checkpoint]
    flags += ["--save", tmp_path / "run", "--load", tmp_path / "run"]
    grown = train(*flags, *as_flags(MOTION), "--no-use-tokenizer-model-from-checkpoint-args")
    assert "are new" in grown.log

    resumed = train(*flags, steps=3)
    assert "are new" not in resumed.log
    assert saved_in(tmp_path / "run", 3).fingerprint == tok.fingerprint


class TestACheckpointOfStockMegatron:
    """Its SentencePieceTokenizer has 32,000 ids and eod 2. Our default has 32,005 and 32002."""

    @pytest.fixture(scope="class")
    @classmethod
    def stock(cls, tmp_path_factory):
        """The folder of its checkpoints, its data, and its losses."""
        folder = tmp_path_factory.mktemp("stock")
        compat = "core" if MEGATRON >= (0, 17) else "legacy"
        data = tokenize_text(
            folder / "web", build_tokenizer({**SENTENCEPIECE, "megatron_compat": compat})
        )
        model = shutil.copy(MISTRAL_MODEL, folder / "tokenizer.model")
        flags = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model]
        flags += ["--data-path", data, "--save", folder, "--save-interval", 1]
        flags += ["--legacy-tokenizer"] if compat == "legacy" else []
        losses = train(*flags, launch=False).losses
        return ["--load", folder, "--ckpt-step", 1], data, losses

    def test_it_resumes_with_the_tokenizer_that_it_names(self, stock):
        load, data, losses = stock
        job = train(*load, "--use-checkpoint-args", "--data-path", data)
        assert job.losses == {2: losses[2]}
        assert "from the checkpoint" in job.log

    @pytest.fixture
    def other_compat(self):
        return "legacy" if MEGATRON >= (0, 17) else "core"

    def test_a_manifest_does_not_outrank_it(self, stock, other_compat, tmp_path):
        tok = build_tokenizer({**SENTENCEPIECE, "megatron_compat": other_compat})
        flags = [
            *stock[0],
            *as_flags(SENTENCEPIECE),
            "--data-path",
            tokenize_text(tmp_path / "web", tok),
        ]
        error = train(*flags, fails=True).error
        assert "preprocess the data again with --megatron-compat" in error

        error = train(*flags, "--megatron-compat", other_compat, fails=True).error
        assert "eod was" in error
        assert "32002" in error


def test_stock_megatron_resumes_from_our_checkpoint(tmp_path):
    ours = train(*NULL, "--save", tmp_path, "--save-interval", 1)
    stock = train(*NULL, "--load", tmp_path, "--ckpt-step", 1, launch=False)
    assert stock.losses == {2: ours.losses[2]}
