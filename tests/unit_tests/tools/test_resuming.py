"""What a checkpoint says about its tokenizer, and which tokenizers may follow that one."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.errors import MismatchError
from megatok.tools.megatron.checkpoints import FIRST_NEW_ID, Checkpoint, write_tokenizer
from megatok.tools.megatron.resuming import differences, learned_ids
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures"
JOB = Namespace(trust_remote_code=False)
OVER_BYTES = {"base_tokenizer_type": "ByteLevelTokenizer"}
MOTION = {"tokenizer_type": "MotionTokenizer", **OVER_BYTES, "motion_codebook_size": 8}
SFT = {"tokenizer_type": "SFTTokenizer", **OVER_BYTES, "sft_tokenizer_prompt_format": "identity"}
LLAMA2 = {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": MISTRAL_MODEL}
TEKKEN = {**OPTIONS["tekken-v1-core"], "vocab_size": 4096}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def why_not(earlier, later, *, has_chatted=False):
    pair = map(build_tokenizer, (earlier, later))
    return "; ".join(differences(*pair, has_chatted=has_chatted))


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (OPTIONS["bytes"], MOTION),
        (OPTIONS["bytes"], SFT),
        (SFT, SFT | {"special_tokens": []}),
        (OPTIONS["gpt2-files"], OPTIONS["gpt2-extra"]),
        (MOTION | {"chat_template": TEMPLATE}, MOTION),
    ],
)
def test_a_tokenizer_that_only_appends_ids_may_follow(earlier, later):
    assert why_not(earlier, later) == ""


@pytest.mark.parametrize(
    ("earlier", "later", "reason"),
    [
        (MOTION, OPTIONS["bytes"], "ids, and now has"),
        (MOTION, MOTION | {"motion_spelling": "raw"}, "the token of id 259 was '<MOT_BEGIN>'"),
        (OPTIONS["mistral"], OPTIONS["mistral-specials"], "eod was 2, and is now 32002"),
        (OPTIONS["mistral-llama2"], OPTIONS["mistral"], "were ([1], []), and are now ([], [])"),
        (TEKKEN, TEKKEN | {"tiktoken_pattern": r"\S|\s"}, 'the text "Hello, World!'),
    ],
)
def test_any_other_change_is_named(earlier, later, reason):
    assert reason in why_not(earlier, later)


def test_the_chat_template_counts_once_the_model_was_trained_with_it():
    pair = (MOTION | {"chat_template": TEMPLATE}, MOTION | {"chat_template": f"{TEMPLATE}."})
    assert why_not(*pair) == ""
    assert why_not(*pair, has_chatted=True) == "the chat template has changed"


@pytest.mark.parametrize(
    ("arguments", "compat"),
    [
        (LLAMA2, "legacy"),  # up to 0.14
        (LLAMA2 | {"tokenizer_metadata": None, "legacy_tokenizer": True}, "legacy"),
        (LLAMA2 | {"tokenizer_metadata": None, "legacy_tokenizer": False}, None),
        (LLAMA2 | {"metadata_path": None}, "core"),
        ({"tokenizer_type": "NullTokenizer", "metadata_path": None}, "legacy"),  # 0.17
        ({"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": None}, "core"),
        (LLAMA2 | {"metadata_path": None, "megatron_compat": None}, None),  # launch, at first
        ({}, None),
    ],
)
def test_the_flags_in_a_checkpoint_tell_its_tokenizer_system(arguments, compat, tmp_path):
    assert Checkpoint(str(tmp_path), Namespace(**arguments)).compat() == compat


def test_a_checkpoints_own_files_come_before_the_paths_in_its_arguments(tmp_path, caplog):
    moved = Checkpoint(str(tmp_path), Namespace(**LLAMA2 | {"tokenizer_model": "/gone/t.model"}))
    with pytest.raises(MismatchError, match=r"Cannot build .* --allow-tokenizer-mismatch"):
        learned_ids(moved, tokenizer("mistral-llama2"), JOB)
    allowing = Namespace(**vars(JOB), allow_tokenizer_mismatch=True)
    assert learned_ids(moved, tokenizer("mistral-llama2"), allowing) == 32000
    assert "Assuming that" in caplog.text
    with pytest.raises(MismatchError, match="Cannot build the tokenizer"):
        learned_ids(moved, tokenizer("bytes"), JOB)

    (tmp_path / "tokenizer").mkdir()
    shutil.copy(MISTRAL_MODEL, tmp_path / "tokenizer" / "tokenizer.model")
    with pytest.raises(MismatchError, match="it had 32,000 ids"):
        learned_ids(moved, tokenizer("bytes"), JOB)


def test_a_job_that_renames_a_spare_token_may_follow(tmp_path):
    options = {"tokenizer_type": "ByteLevelTokenizer", "add_special_tokens": ["<spare>"]}
    write_tokenizer(build_tokenizer(options), str(tmp_path))
    renaming = {"rename_tokens": ["<spare>=<tool>"]}
    renamed = build_tokenizer({"tokenizer_model": tmp_path / "tokenizer", **renaming})
    checkpoint = Checkpoint(str(tmp_path), Namespace())
    assert learned_ids(checkpoint, renamed, Namespace(**vars(JOB), **renaming)) == 260
    with pytest.raises(MismatchError, match="was '<spare>', and is now '<tool>'"):
        learned_ids(checkpoint, renamed, JOB)


def test_files_that_no_longer_fit_the_checkpoints_rows_are_noticed(tmp_path):
    checkpoint = Checkpoint(str(tmp_path), Namespace(**LLAMA2, padded_vocab_size=1024))
    with pytest.raises(MismatchError, match="1,024 rows"):
        learned_ids(checkpoint, tokenizer("mistral-llama2"), JOB)


def test_an_override_overwrites_no_row_that_may_have_been_trained(tmp_path):
    placeholder = Namespace(tokenizer_type="NullTokenizer", vocab_size=10, padded_vocab_size=32000)
    job = Namespace(**vars(JOB), allow_tokenizer_mismatch=True)
    assert learned_ids(Checkpoint(str(tmp_path), placeholder), tokenizer("mistral"), job) == 32000


def test_the_arguments_that_launch_stores_are_still_read(tmp_path, caplog):
    stored = json.loads((FIXTURES / "checkpoint-1" / "arguments.json").read_text())
    checkpoint = Checkpoint(str(tmp_path), Namespace(**stored))
    assert checkpoint.compat() == "core"
    assert (
        learned_ids(checkpoint, build_tokenizer(MOTION), JOB) == build_tokenizer(MOTION).vocab_size
    )
    assert "Assuming" not in caplog.text  # the fingerprint tells
    assert stored[FIRST_NEW_ID] == tokenizer("bytes").vocab_size


def test_a_checkpoint_that_names_no_tokenizer_is_warned_about(tmp_path, caplog):
    assert learned_ids(Checkpoint(str(tmp_path), Namespace()), tokenizer("bytes"), JOB) is None
    assert "does not name its tokenizer" in caplog.text


@pytest.mark.parametrize("options", [MOTION, OPTIONS["bytes"] | {"add_tokens": ["new"]}])
def test_no_tokens_are_added_to_a_checkpoint_that_names_no_tokenizer(options, tmp_path):
    with pytest.raises(MismatchError, match="would get no rows"):
        learned_ids(Checkpoint(str(tmp_path), Namespace()), build_tokenizer(options), JOB)


def test_one_that_names_none_and_has_too_few_rows_is_refused(tmp_path):
    checkpoint = Checkpoint(str(tmp_path), Namespace(padded_vocab_size=256))
    with pytest.raises(MismatchError, match="would get no rows"):
        learned_ids(checkpoint, tokenizer("bytes"), JOB)


def test_a_checkpoint_cannot_ask_for_remote_code(tmp_path):
    checkpoint = Checkpoint(str(tmp_path), Namespace(**LLAMA2, trust_remote_code=True))
    assert not checkpoint.tokenizer_config().trust_remote_code


def test_a_wrapper_and_its_base_go_into_a_remote_checkpoint_and_come_back(bucket):
    tok = build_tokenizer(
        {**MOTION, "base_tokenizer_type": "Llama2Tokenizer"} | {"tokenizer_model": MISTRAL_MODEL}
    )
    write_tokenizer(tok, f"{bucket}/iter_0000002")
    config = Checkpoint(f"{bucket}/iter_0000002", Namespace()).tokenizer_config()
    assert build_tokenizer(config).fingerprint == tok.fingerprint
