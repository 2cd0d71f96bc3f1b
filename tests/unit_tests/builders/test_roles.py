"""`eod_token`, `bos_token`, `eos_token` and `pad_token`, on every type."""

import json
import pickle
from argparse import Namespace

import pytest
from transformers import AutoTokenizer

from megatok import MegatokError, build_tokenizer
from megatok.builders.table import TYPES
from megatok.data import IndexedReader
from tests.transformers_folders import write_byte_level_folder
from tests.vocabularies import MOTION, OPTIONS, SFT, TURNS

BYTES = OPTIONS["bytes"]
ROLES = ("eod", "bos", "eos", "pad")
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]


@pytest.mark.parametrize("kind", list(TYPES))
def test_every_type_takes_roles_and_saves_them(kind, options_by_type, tmp_path):
    tokens = [f"<my-{role}>" for role in ROLES]
    options = {**options_by_type[kind], "tokenizer_type": kind, "add_special_tokens": tokens}
    before = build_tokenizer(options)
    tok = build_tokenizer(options | {f"{role}_token": f"<my-{role}>" for role in ROLES})
    tok.save_pretrained(tmp_path)
    text = "V1 V2" if kind == "SymbolicTokenizer" else "1 2"
    plain = before.tokenize(text, bos=False, eos=False)
    saved = build_tokenizer({"tokenizer_model": tmp_path})
    for each in (tok, saved, pickle.loads(pickle.dumps(tok))):
        assert [getattr(each, role) for role in ROLES] == [each.vocab[name] for name in tokens]
        assert each.tokenize(text, bos=True, eos=False) == [each.bos, *plain]
        assert each.fingerprint == tok.fingerprint != before.fingerprint
        assert each.context.tokenizer_type == kind


def test_a_lone_tokenizer_json_gets_an_end_for_documents_and_for_servers(run, tmp_path):
    write_byte_level_folder(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "ab"}))
    flags = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model"]
    flags.append(tmp_path / "tokenizer.json")
    job = ["--input", tmp_path / "a.jsonl", "--output-prefix", tmp_path / "a", "--append-eod"]
    run("preprocess", *job, *flags, "--eod-token", "</s>", "--workers", "1")
    assert IndexedReader(tmp_path / "a_text_document")[0].tolist() == [97, 98, 257]
    run("save", "--output", tmp_path / "saved", *flags, "--eod-token", "</s>")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").eos_token_id == 257


def test_a_flag_changes_its_own_role_and_no_other():
    tok = build_tokenizer(BYTES | {"eos_token": "<pad>"})
    assert (tok.eod, tok.bos, tok.eos, tok.pad) == (256, 257, 258, 258)


def test_naming_the_token_that_has_the_role_changes_nothing():
    tok = build_tokenizer(BYTES | {"eod_token": "<eod>", "bos_token": "<bos>"})
    assert tok.fingerprint == build_tokenizer(BYTES).fingerprint


def test_a_new_bos_takes_the_old_ones_place_also_in_autotokenizer():
    options = {"add_special_tokens": ["<go>"], "bos_token": "<go>", "pad_token": "<unk>"}
    tok = build_tokenizer(OPTIONS["mistral-llama2"] | options | {"special_tokens_in_text": "parse"})
    stock, ids = tok.to_huggingface(), [32000, tok.vocab["▁a"]]
    assert tok.tokenize("a") == stock("a").input_ids == ids
    assert (stock.bos_token_id, stock.pad_token_id) == (32000, 0)


def test_a_conversation_tokenizer_adds_no_pad_when_one_is_named():
    options = SFT | TURNS | {"special_tokens_in_text": "parse"}
    tok = build_tokenizer(options | {"pad_token": "<bos>", "eos_token": "<|im_end|>"})
    assert (tok.pad, tok.eos, tok.vocab_size) == (257, 260, 261)
    expected = build_tokenizer(options).encode_conversation(CHAT).ids
    assert tok.encode_conversation(CHAT).ids.tolist() == expected.tolist()


@pytest.mark.parametrize("options", [BYTES, SFT | TURNS, MOTION], ids=["bytes", "sft", "motion"])
def test_a_saved_folder_takes_roles_and_keeps_its_kind(options, tmp_path):
    first = build_tokenizer(options)
    first.save_pretrained(tmp_path)
    tok = build_tokenizer({"tokenizer_model": tmp_path, "pad_token": "<bos>"})
    assert (tok.pad, tok.vocab) == (257, first.vocab)
    assert options is BYTES or type(tok) is type(first)


@pytest.mark.parametrize("options", [BYTES, SFT | TURNS], ids=["bytes", "sft"])
def test_a_misspelt_token_is_refused_with_the_nearest(options):
    with pytest.raises(MegatokError, match=r"--pad-token '<pda>' is no token.*such as '<pad>'"):
        build_tokenizer(options | {"pad_token": "<pda>"})


def test_a_token_of_ordinary_text_is_taken_with_a_warning(caplog):
    assert build_tokenizer(OPTIONS["null"] | {"eod_token": "0"}).eod == 0
    assert "'0' is no special token" in caplog.text


def test_a_programs_own_id_under_the_same_name_is_not_read():
    assert build_tokenizer(Namespace(**BYTES, pad_token=0, bos_token=True)).pad == 258
