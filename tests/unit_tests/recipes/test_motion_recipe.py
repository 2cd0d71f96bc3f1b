import copy
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from megatok.errors import ConfigError, FileError, MismatchError
from megatok.model import grow_embeddings, load_adapter, save_adapter
from megatok.recipes.motion import (
    apply_gradient_mask,
    build_special_tokens,
    ensure_tokenizer_has_motion_tokens,
    get_motion_token_info,
    setup_model_and_tokenizer,
    setup_model_and_tokenizer_raw,
)
from megatok.tokenizer import MotionTokenizer
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from tests.motion_models import BYTES, changed_rows, rows_moved_by_training, tables, tiny_llama
from tests.vocabularies import BERT, GPT2, SMOLLM2, tokenizer

FOUR = ["<M0>", "<M1>", "<M2>", "<M3>"]
SPARE_ROWS = 400


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with many more rows than tokens, whose tokenizer has a pad token."""
    folder = tmp_path_factory.mktemp("model")
    ByteLevelTokenizer(parse_special=True).save_pretrained(folder)
    tiny_llama(SPARE_ROWS).save_pretrained(folder)
    return folder


@pytest.fixture
def small(folder):
    return AutoTokenizer.from_pretrained(folder)


def test_the_tokens_come_in_the_originals_order():
    plain = ["<MOT_BEGIN>", "<MOT_END>", "<motion_0>", "<motion_1>"]
    plain += ["<T2M>", "<M2T>", "<DENOISE>", "<MOTION_MASK>"]
    assert build_special_tokens(2) == build_special_tokens(2, []) == plain
    assert build_special_tokens(2, ["b", 1]) == [*plain, "<PID_NULL>", "<PID_b>", "<PID_1>"]


@pytest.mark.parametrize(
    "arguments",
    [(-1,), (0,), (2.0,), (1 << 40,), (2, ["a", "a"]), (2, [1, "1"]), (2, ["NULL"]), (2, "ab")],
    ids=str,
)
def test_bad_sizes_and_participants_are_refused(arguments):
    with pytest.raises(ConfigError):
        build_special_tokens(*arguments)


def test_the_count_takes_in_pad_and_markers_and_is_zero_on_a_repeat():
    gpt2 = AutoTokenizer.from_pretrained(GPT2)
    assert ensure_tokenizer_has_motion_tokens(gpt2, FOUR) == 7
    assert ensure_tokenizer_has_motion_tokens(gpt2, FOUR) == 0
    added = gpt2.convert_ids_to_tokens(range(50257, len(gpt2)))
    assert added == ["<PAD>", "<M_START>", "<M_END>", *FOUR]
    assert gpt2.pad_token == "<PAD>"


def test_the_list_of_special_tokens_is_appended_to(small):
    small.add_special_tokens({"additional_special_tokens": ["<mine>"]})
    ensure_tokenizer_has_motion_tokens(small, FOUR[:2])
    ensure_tokenizer_has_motion_tokens(small, FOUR)
    assert {"<mine>", "<M_START>", "<M_END>", *FOUR} <= set(small.all_special_tokens)


def test_unseen_codes_are_added_too_and_ids_follow_the_codes(small):
    seen, as_given = ["<M0>", "<M10>", "<M2>"], copy.deepcopy(small)
    ensure_tokenizer_has_motion_tokens(small, seen)
    first = BYTES + 3
    assert small("<M3>").input_ids == [first + 3]
    assert get_motion_token_info(small, 11) == ([*range(first, first + 11)], first - 2, first - 1)
    ensure_tokenizer_has_motion_tokens(as_given, seen, whole_codebook=False)
    assert as_given.convert_tokens_to_ids(seen) == [first, first + 1, first + 2]


def test_codes_stay_whole_in_a_tokenizer_that_splits_special_tokens(folder):
    splitting = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    ensure_tokenizer_has_motion_tokens(splitting, FOUR)
    assert splitting("<M_START><M1>").input_ids == [BYTES + 1, BYTES + 4]


@pytest.mark.parametrize("name", [SMOLLM2, BERT])
def test_absent_tokens_are_an_error_and_not_the_unknown_id(name):
    with pytest.raises(MismatchError, match="<MOT_BEGIN>"):
        get_motion_token_info(AutoTokenizer.from_pretrained(name), 4)


@pytest.mark.parametrize("spelling", ["default", "raw", "motiongpt"])
def test_token_info_knows_every_spelling(spelling):
    tok = MotionTokenizer(tokenizer("bytes"), codebook_size=4, spelling=spelling)
    begin, *codes, end = tok.encode_motion([0, 1, 2, 3])
    assert get_motion_token_info(tok, 4) == (codes, begin, end)
    with pytest.raises(MismatchError):
        get_motion_token_info(tok, 5)
    if spelling == "motiongpt":
        with pytest.raises(MismatchError):
            get_motion_token_info(tok, 3)


def test_the_raw_setup_never_shrinks_and_renews_the_spare_rows_that_it_uses(folder):
    model, tok = setup_model_and_tokenizer_raw(folder, FOUR)
    before, after = tables(tiny_llama(SPARE_ROWS))[0], tables(model)[0]
    assert after.shape == before.shape
    assert changed_rows(before, after) == list(range(BYTES, BYTES + 7))
    assert all(parameter.requires_grad for parameter in model.parameters())
    ensure_tokenizer_has_motion_tokens(tok, ["<M199>"])
    assert grow_embeddings(model, tok) == range(BYTES + 7, BYTES + 203)
    assert len(tables(model)[0]) == 512


@pytest.mark.parametrize(("replace", "pad"), [(False, 258), (True, BYTES)])
def test_an_existing_pad_token_is_replaced_only_on_request(folder, replace, pad):
    model, tok = setup_model_and_tokenizer_raw(folder, FOUR, replace_pad_token=replace)
    assert tok.pad_token_id == model.config.pad_token_id == pad


@pytest.mark.parametrize(
    "setup",
    [
        lambda name, **options: setup_model_and_tokenizer_raw(name, FOUR, **options),
        lambda name, **options: setup_model_and_tokenizer(4, model_name=name, **options),
    ],
    ids=["raw", "lora"],
)
def test_remote_code_runs_only_on_request(folder, tmp_path, setup):
    custom = shutil.copytree(folder, tmp_path / "custom")
    (custom / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    is_own = True\n"
    )
    config = json.loads((custom / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.Own"}
    (custom / "config.json").write_text(json.dumps(config))
    assert not hasattr(setup(custom)[0], "is_own")
    assert setup(custom, trust_remote_code=True)[0].is_own


def test_the_lora_setup_trains_the_adapter_and_the_motion_rows(folder, tmp_path):
    model, tok, ids = setup_model_and_tokenizer(4, ["a"], model_name=folder, lora_r=2)
    assert ids == set(range(BYTES, BYTES + 12))
    assert tok.convert_ids_to_tokens(sorted(ids)) == build_special_tokens(4, ["a"])
    assert tok.padding_side == "right"
    adapted = {name.split(".")[-4] for name, _ in model.named_parameters() if "lora_" in name}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}

    calls = []
    model.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert rows_moved_by_training(model, [1, 2, *ids]) == [sorted(ids)] * 2
    assert len(calls) == 2 * 3  # checkpointing runs each step's forward pass again
    assert all(values.any() for name, values in model.named_parameters() if "lora_B" in name)
    save_adapter(model, tmp_path)
    batch, restored = torch.tensor([sorted(ids)]), load_adapter(tiny_llama(SPARE_ROWS), tmp_path)
    assert torch.equal(restored.eval()(batch).logits, model.eval()(batch).logits)
    assert MotionTokenizer(tok, codebook_size=4, participants=["a"]).vocab_size == len(tok)


def test_the_lora_setup_returns_ids_that_were_there_and_pads_with_eos(folder, small, tmp_path):
    small.add_tokens(["<MOT_END>"])
    small.pad_token = None
    small.save_pretrained(tmp_path)
    tiny_llama(BYTES + 1).save_pretrained(tmp_path)
    _, tok, ids = setup_model_and_tokenizer(2, model_name=tmp_path)
    assert ids == set(range(BYTES, BYTES + 8))
    assert get_motion_token_info(tok, 2) == ([BYTES + 2, BYTES + 3], BYTES + 1, BYTES)
    assert tok.pad_token == tok.eos_token


def test_a_folder_without_weights_is_a_clear_error(small, tmp_path):
    small.save_pretrained(tmp_path)
    with pytest.raises(FileError, match="cannot load a model"):
        setup_model_and_tokenizer_raw(tmp_path, FOUR)


def test_the_mask_works_on_frozen_embeddings():
    model = tiny_llama(10, tied=False).requires_grad_(False)
    apply_gradient_mask(model, {8, 9})
    assert rows_moved_by_training(model) == [[8, 9], [8, 9]]
