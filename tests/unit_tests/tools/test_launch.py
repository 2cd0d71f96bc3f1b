import contextlib
import io
import json
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.data import ConversationSamples, PreferenceSamples, preprocess
from megatok.errors import ConfigError, MegatokError
from megatok.io import storage
from megatok.tools import cli
from megatok.tools.megatron.data import check_data, open_blends, open_tokenized
from tests.command import megatok
from tests.corpora import write
from tests.distributed import run_ranks
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, tokenizer

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "tests" / "stand_in_checkout" / "pretrain.py"
CORPUS = ROOT / "examples" / "corpus.jsonl"
LLAMA2 = ["--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", MISTRAL_MODEL]
BYTES = ["--tokenizer-type", "ByteLevelTokenizer"]


def _launch(rank, flags, script):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = cli.main(["launch", str(script), *map(str, flags[rank])])
    if status:
        return {"error": stderr.getvalue().partition("megatok: error: ")[2]}
    job = sys.modules["megatron.training.initialize"].JOB
    return {
        "log": stderr.getvalue(),
        "is_shared": job["tokenizer"] is job["dataset_tokenizer"],
        "fingerprint": job["tokenizer"].fingerprint,
        "compat": job["tokenizer"].context.megatron_compat,
        "padded_vocab_size": job["args"].padded_vocab_size,
        "dataset": type(job["train"]).__name__,
        "sample": job["train"][0],
    }


def launch_on_ranks(*flags, script=SCRIPT):
    return run_ranks(_launch, len(flags), flags, script)


def launch(*flags, script=SCRIPT):
    return launch_on_ranks(flags, script=script)[0]


def tokenized(folder, tok):
    return preprocess([CORPUS], folder / "data", tok, append_eod=True, workers=1).prefixes[0]


@pytest.fixture(scope="module")
def core_data(tmp_path_factory):
    tok = build_tokenizer({**OPTIONS["mistral-llama2"], "megatron_compat": "core"})
    return tokenized(tmp_path_factory.mktemp("core"), tok)


@pytest.fixture(scope="module")
def byte_data(tmp_path_factory):
    return tokenized(tmp_path_factory.mktemp("bytes"), tokenizer("bytes"))


def copied(prefix, folder, suffixes):
    for suffix in suffixes:
        shutil.copy(f"{prefix}{suffix}", folder)
    return folder / Path(prefix).name


def test_one_of_our_types_is_behind_the_global_tokenizer_and_the_datasets(byte_data):
    flags = [*BYTES, "--tensor-model-parallel-size", 2, "--data-path", byte_data]
    first, second = launch_on_ranks(flags, flags)
    for job in (first, second):
        assert job["is_shared"]
        assert job["fingerprint"] == tokenizer("bytes").fingerprint
        assert job["padded_vocab_size"] == 512
    assert first["sample"]["tokens"].tolist() == second["sample"]["tokens"].tolist()
    assert first["log"].count("ByteLevelTokenizer") == 1
    assert second["log"] == ""


def test_compat_comes_from_the_flag_before_all_else(core_data):
    job = launch(*LLAMA2, "--data-path", core_data, "--megatron-compat", "legacy")
    assert job["fingerprint"] == tokenizer("mistral-llama2").fingerprint
    assert "legacy (from the flag)" in job["log"]


def test_a_saved_folder_needs_no_type_and_brings_its_compat(tmp_path):
    tokenizer("gpt2-extra").save_pretrained(tmp_path)
    job = launch("--tokenizer-model", tmp_path, "--mock-data")
    assert (job["fingerprint"], job["compat"]) == (tokenizer("gpt2-extra").fingerprint, "core")


def test_compat_comes_from_a_manifest_before_the_installed_megatron(core_data):
    assert launch(*LLAMA2, "--data-path", core_data)["compat"] == "core"


def test_a_fresh_job_follows_the_installed_megatron(tmp_path):
    (tmp_path / "run" / "tensorboard").mkdir(parents=True)
    assert launch(*LLAMA2, "--mock-data", "--load", tmp_path / "run")["compat"] == "legacy"


@pytest.mark.parametrize("flag", ["--load", "--pretrained-checkpoint"])
def test_a_checkpoint_makes_it_ask_only_if_the_choice_changes_ids(flag, tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100")
    error = launch(*LLAMA2, "--mock-data", flag, tmp_path)["error"]
    assert "put no BOS first" in error
    assert "--megatron-compat" in error
    same = ["--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", MISTRAL_MODEL]
    assert launch(*same, "--mock-data", flag, tmp_path)["compat"] == "legacy"


def test_data_without_a_manifest_makes_it_ask(core_data, tmp_path):
    bare = copied(core_data, tmp_path, [".bin", ".idx"])
    assert f"{bare} does not say" in launch(*LLAMA2, "--data-path", bare)["error"]
    job = launch(*LLAMA2, "--data-path", bare, "--megatron-compat", "core")
    assert job["compat"] == "core"
    assert "1 of 1 data paths have no manifest" in job["log"]


def test_another_tools_json_beside_the_data_stops_the_job_unless_allowed(byte_data, tmp_path):
    bare = copied(byte_data, tmp_path, [".bin", ".idx"])
    Path(f"{bare}.json").write_text('{"tokens": 7}')
    assert f"{bare}.json" in launch(*BYTES, "--data-path", bare)["error"]
    assert launch(*BYTES, "--data-path", bare, "--allow-tokenizer-mismatch")["is_shared"]


def test_ranks_with_different_tokenizers_all_stop():
    null = ["--tokenizer-type", "NullTokenizer", "--mock-data", "--vocab-size"]
    first, second = launch_on_ranks([*null, 100], [*null, 101])
    assert first == second
    assert "vocab_size: 101 on rank 0; 102 on rank 1" in first["error"]


def test_data_from_another_tokenizer_stops_every_rank(core_data, byte_data):
    flags = [*LLAMA2, "--train-data-path", core_data, "--valid-data-path", byte_data]
    first, second = launch_on_ranks(flags, flags)
    assert first == second
    assert first["error"].startswith("Failed on rank 0:")
    assert str(byte_data) in first["error"]

    job = launch(*flags, "--allow-tokenizer-mismatch")
    assert job["dataset"] == "GPTDataset"
    assert str(byte_data) in job["log"]


def test_every_part_of_a_weighted_blend_is_checked(core_data, byte_data):
    assert str(byte_data) in launch(*LLAMA2, "--data-path", 9, core_data, 1, byte_data)["error"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The flags of a conversation tokenizer, and the prefixes of ids and mask that it made."""
    folder = tmp_path_factory.mktemp("chats")
    options = {"tokenizer_type": "SFTTokenizer", "base_tokenizer_type": "ByteLevelTokenizer"}
    tok = build_tokenizer({**options, "sft_tokenizer_prompt_format": "identity"})
    tok.save_pretrained(folder / "tokenizer")
    turns = [{"role": "user", "content": "asked"}, {"role": "assistant", "content": "TOLD"}]
    (folder / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 40)
    summary = preprocess(
        [folder / "chats.jsonl"], folder / "chats", tok, samples=ConversationSamples(), workers=1
    )
    return ["--tokenizer-model", folder / "tokenizer"], *summary.prefixes


def test_sft_trains_on_what_the_mask_says(chats):
    flags, ids, _ = chats
    for job in launch_on_ranks(*[[*flags, "--sft", "--data-path", ids]] * 2):
        sample = job["sample"]
        trained = sample["labels"][sample["loss_mask"] > 0].tolist()
        assert {each for each in trained if each < 256} == set(b"TOLD")
        assert sample["cu_seqlens"].diff().min() > 0  # 0.16 gives it to the kernel as it is


@pytest.mark.parametrize("flag", ["--micro-batch-size", "--tensor-model-parallel-size"])
def test_what_an_older_megatron_gets_wrong_with_packed_rows_is_refused(flag, chats):
    flags, ids, _ = chats
    error = launch(*flags, "--sft", "--data-path", ids, flag, 2)["error"]
    assert f"Megatron 0.16 cannot train on packed rows with {flag} above 1" in error


def test_conversations_are_never_trained_on_without_their_mask(chats, byte_data, tmp_path):
    flags, ids, mask = chats
    override = "--allow-tokenizer-mismatch"
    assert "--sft" in launch(*flags, override, "--data-path", ids)["error"]
    assert "is a loss mask" in launch(*flags, "--sft", "--data-path", mask)["error"]
    assert "one kind" in launch(*flags, "--sft", "--data-path", ids, byte_data)["error"]

    alone = copied(ids, tmp_path, [".bin", ".idx", ".json"])
    assert "without its loss mask" in launch(*flags, "--sft", "--data-path", alone)["error"]
    Path(f"{alone}.json").unlink()
    copied(mask, tmp_path, [".bin", ".idx"])
    assert "--sft" in launch(*flags, "--data-path", alone)["error"]


def test_preference_pairs_are_refused(chats, tmp_path):
    tok = build_tokenizer({"tokenizer_model": chats[0][1]})
    (tmp_path / "in.jsonl").write_text('{"prompt": "Q", "chosen": "A", "rejected": "B"}\n')
    samples = PreferenceSamples()
    summary = preprocess(tmp_path / "in.jsonl", tmp_path / "out", tok, samples=samples, workers=1)
    [members] = open_blends({"all": ([summary.prefixes[0]], None)}).values()
    with pytest.raises(ConfigError, match="rejected answers too"):
        check_data(members, tok, Namespace(sft=True))


def test_remote_data_is_checked_like_local_data(chats, bucket):
    _, ids, mask = chats
    for file in Path(ids).parent.glob("*_conversations_*"):
        storage.write(f"{bucket}/{file.name}", file.read_bytes())
    for prefix, problem in [(ids, "comes with a loss mask"), (mask, "is a loss mask")]:
        [members] = open_blends({"all": ([f"{bucket}/{Path(prefix).name}"], None)}).values()
        with pytest.raises(ConfigError, match=problem):
            check_data(members, tokenizer("bytes"), Namespace(allow_tokenizer_mismatch=True))


def test_ids_in_a_store_that_we_cannot_read_do_not_pass_as_text():
    assert open_tokenized("unknown://profile/web_text_document") is None
    with pytest.raises(MegatokError, match="unknown://"):
        open_tokenized("unknown://profile/chats_conversations_ids")


def test_a_secret_in_a_data_path_does_not_reach_megatrons_arguments():
    error = launch(*BYTES, "--data-path", "ftp://reader:hunter2@127.0.0.1:1/web")["error"]
    assert "is given with a secret" in error
    assert "hunter2" not in error


def test_a_script_deep_in_a_checkout_finds_its_megatron(tmp_path):
    checkout = shutil.copytree(SCRIPT.parent, tmp_path / "checkout")
    (checkout / "examples").mkdir()
    script = shutil.move(checkout / "pretrain.py", checkout / "examples")
    assert launch(*BYTES, "--mock-data", script=script)["is_shared"]


def test_a_spare_rank_joins_after_an_in_process_restart(byte_data):
    script = SCRIPT.with_name("restart.py")
    flags = [*BYTES, "--data-path", byte_data]
    assert run_ranks(_restart, 2, flags, script, timeout=60) == [1, 1]


def _restart(rank, flags, script):
    assert cli.main(["launch", str(script), *map(str, flags)]) == 0
    return sys.modules["megatron.training.initialize"].JOB["sum_of_ranks"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import triton_of_tomorrow", "Megatron needs triton_of_tomorrow"),
        ("from typing import NameOfTomorrow", "is too old for this Megatron"),
        ("def f[[T]](): ...", "is too old for this Megatron"),
        ("import megatron.lost", "is incomplete"),
    ],
)
def test_a_megatron_that_cannot_be_imported_is_explained(source, cause, tmp_path):
    write(tmp_path / "megatron" / "training" / "__init__.py", source)
    script = write(tmp_path / "tools" / "tool.py", "")
    assert cause in megatok("launch", script, fails=True).stderr


def test_a_checkout_comes_before_the_wheel_or_says_what_hides_it(tmp_path):
    checkout = tmp_path / "checkout"
    write(checkout / "megatron" / "core" / "__init__.py", "raise SystemExit('the checkout')")
    write(checkout / "megatron" / "training" / "__init__.py", "import megatron.core")
    script = write(checkout / "tools" / "tool.py", "")
    assert megatok("launch", script, fails=True).stderr == "the checkout\n"

    write(tmp_path / "megatron" / "__init__.py", "")  # a regular package outranks the whole path
    assert "hides the one in" in megatok("launch", script, fails=True, cwd=tmp_path).stderr


def test_a_script_without_megatron_or_no_script_is_a_clear_error(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path)
    assert "Megatron-LM checkout" in launch(script=script)["error"]
    assert "There is no script" in megatok("launch", tmp_path / "gone.py", fails=True).stderr
