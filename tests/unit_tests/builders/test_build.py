"""Options, flags, padding, and the errors for bad tokenizer files."""

import argparse
import codecs
import json
import shutil
import socket
from argparse import Namespace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from megatok import (
    MegatokError,
    Tokenizer,
    TokenizerConfig,
    add_tokenizer_args,
    build_tokenizer,
    register_tokenizer,
)
from megatok.builders import table
from megatok.io.locations import locate
from tests.corpora import write
from tests.transformers_folders import write_byte_level_folder
from tests.vocabularies import (
    BERT,
    GPT2,
    LLAMA3_RANKS,
    MISTRAL_MODEL,
    OPTIONS,
    T5,
    TEKKEN,
    tekken_list,
    tokenizer,
)

NULL = {"tokenizer_type": "NullTokenizer", "vocab_size": 1099, "megatron_compat": "legacy"}
SFT = {
    "tokenizer_type": "SFTTokenizer",
    "base_tokenizer_type": "ByteLevelTokenizer",
    "chat_template": "{{messages[0].content}}",
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def from_flags(flags):
    return add_tokenizer_args(argparse.ArgumentParser()).parse_args(flags.split())


def test_a_namespace_a_dict_a_config_and_flags_build_alike():
    flags = from_flags("--tokenizer-type NullTokenizer --vocab-size 1099")
    forms = [Namespace(**NULL, learning_rate=1), dict(NULL), TokenizerConfig(**NULL), flags]
    assert len({build_tokenizer(args).fingerprint for args in forms}) == 1
    assert (forms[0].padded_vocab_size, flags.padded_vocab_size, forms[1]) == (1152, 1152, NULL)
    assert TokenizerConfig.of(from_flags("")) == TokenizerConfig()


def test_a_preset_padded_size_is_kept_if_it_can_be():
    def build(size):
        return build_tokenizer(
            Namespace(**NULL, tensor_model_parallel_size=4, padded_vocab_size=size)
        )

    assert [build(1200).layout.shard(rank) for rank in (0, 3)] == [range(300), range(900, 1200)]
    for size in (1096, 1201):
        with pytest.raises(MegatokError, match=f"{size}.*1536"):
            build(size)


def test_without_padding_the_size_stays_unset():
    args = from_flags("--tokenizer-type NullTokenizer --vocab-size 1099 --no-pad-vocab-size")
    assert (build_tokenizer(args).layout.padded_size, args.padded_vocab_size) == (1100, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No tokenizer_type is set.*TikTokenizer"),
        ({"tokenizer_type": "Tik"}, "Unknown tokenizer_type 'Tik'.*SentencePieceTokenizer, "),
        ({"tokenizer_type": "NullTokenizer"}, "needs vocab_size"),
        (NULL | {"vocab_sise": 1}, "Did you mean 'vocab_size'"),
        (NULL | {"vocab_size": "many"}, "vocab_size is 'many'"),
        (NULL | {"tensor_model_parallel_size": 0}, "at least 1"),
        (NULL | {"megatron_compat": "new"}, "legacy.*core"),
        (NULL | {"null_tokenizer_eod_id": 5000}, "eod id 5000"),
        (NULL | {"megatron_compat": "core", "legacy_tokenizer": True}, "contradicts"),
        (OPTIONS["tekken"] | {"vocab_size": 200_000}, "150000 tokens.*--vocab-size 151000"),
        (OPTIONS["tekken"] | {"tiktoken_special_tokens": ["<s>"]}, "lack <unk> and </s>"),
        (OPTIONS["llama3"] | {"tiktoken_pattern": None}, "--tiktoken-pattern"),
        (
            OPTIONS["mistral"] | {"tokenizer_model": "/no/such.model"},
            "no file or folder /no/such.model",
        ),
        (OPTIONS["gpt2"] | {"tokenizer_model": "/no/such"}, "no file or folder /no/such"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises(MegatokError, match=message):
        build_tokenizer(options)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--vocab-size 128000 --merge-file m", "merge_file, vocab_size"),
        ("--tiktoken-pattern v1 --tiktoken-num-special-tokens 5", "tiktoken_num_special_tokens"),
        ("--tiktoken-special-tokens a b --vocab-file v", "tiktoken_special_tokens, vocab_file"),
        ("--vocab-extra-ids 3 --use-gigatoken", "use_gigatoken, vocab_extra_ids"),
        (
            "--tokenizer-metadata m.json --tokenizer-special-tokens x",
            "metadata_path, special_tokens",
        ),
        ("--tokenizer-sentencepiece-legacy --tokenizer-hf-use-fast", "sentencepiece_legacy"),
        ("--disable-tokenizer-sentencepiece-ignore-extra-whitespaces", "extra_whitespaces"),
        ("--tokenizer-hf-no-use-fast --null-tokenizer-eod-id 1 --trust-remote-code", "no_use_fast"),
    ],
)
def test_flags_that_the_type_ignores_get_one_warning(flags, named, caplog):
    base = f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {MISTRAL_MODEL} "
    tok = build_tokenizer(from_flags(base + "--legacy-tokenizer " + flags))
    assert tok.fingerprint == tokenizer("mistral").fingerprint
    assert [named in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "flag",
    [
        "--tokenizer-sentencepiece-legacy",
        "--no-tokenizer-sentencepiece-ignore-extra-whitespaces",
        "--tokenizer-special-tokens x",
        "--tokenizer-metadata m.json",
    ],
)
def test_flags_that_would_change_ids_in_ways_we_do_not_follow_are_refused(flag):
    base = f"--tokenizer-type Llama2Tokenizer --tokenizer-model {MISTRAL_MODEL} "
    with pytest.raises(MegatokError, match=flag.split()[0]):
        build_tokenizer(from_flags(base + "--megatron-compat core " + flag))


def test_flags_that_work():
    null = "--tokenizer-type NullTokenizer --vocab-size 9 --null-tokenizer-eod-id 2 "
    tok = build_tokenizer(from_flags(null + "--null-tokenizer-pad-id 0 --megatron-compat core"))
    assert (tok.vocab_size, tok.eod, tok.pad) == (9, 2, 0)
    t5 = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {T5} --megatron-compat core "
    flags = (
        "--tokenizer-hf-no-include-special-tokens --tokenizer-special-tokens <a> --chat-template {}"
    )
    tok = build_tokenizer(from_flags(t5 + flags))
    assert (tok.tokenize("Hi there<a>"), tok.vocab_size) == ([2018, 132, 32100], 32101)
    assert (tok.additional_special_tokens_ids, tok.chat_template) == ([32100], "{}")


@pytest.mark.parametrize(
    ("name", "warns"),
    [("mistral-llama2", True), ("bert", True), ("mistral", False), ("gpt2", False)],
)
def test_an_open_choice_that_changes_ids_is_logged_once_on_rank_zero(name, warns, caplog):
    for options in ({"megatron_compat": None, "rank": 0}, {"megatron_compat": None, "rank": 1}, {}):
        build_tokenizer(OPTIONS[name] | options)
    assert ["--megatron-compat" in message for message in caplog.messages] == [True] * warns


FILE_OPTIONS = {
    "sentencepiece": ("mistral", "tokenizer_model", lambda: MISTRAL_MODEL),
    "tekken": ("tekken", "tokenizer_model", lambda: TEKKEN),
    "vocab.json": ("gpt2-files", "vocab_file", lambda: locate(f"{GPT2}/vocab.json").fetch()),
    "merges.txt": ("gpt2-files", "merge_file", lambda: locate(f"{GPT2}/merges.txt").fetch()),
    "tokenizer.json": ("gpt2", "tokenizer_model", lambda: locate(f"{GPT2}/tokenizer.json").fetch()),
    "ranks": ("llama3", "tokenizer_model", lambda: LLAMA3_RANKS),
    "vocab.txt": ("bert-files", "vocab_file", lambda: locate(f"{BERT}/vocab.txt").fetch()),
}
DAMAGE = {
    "empty": lambda content: b"",
    "pointer": lambda content: LFS_POINTER,
    "web page": lambda content: b"<!DOCTYPE html>\n<p>Not found</p>\n",
    "binary": lambda content: bytes(range(256)),
    "cut": lambda content: content[:333],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", FILE_OPTIONS)
def test_a_bad_tokenizer_file_is_named(kind, damage, tmp_path):
    name, option, locate = FILE_OPTIONS[kind]
    path = write(tmp_path / "damaged", DAMAGE[damage](Path(locate()).read_bytes()))
    with pytest.raises(MegatokError, match="LFS" if damage == "pointer" else "damaged"):
        build_tokenizer(OPTIONS[name] | {option: path})


def test_a_merge_list_cut_between_lines_is_noticed(tmp_path):
    lines = locate(f"{GPT2}/merges.txt").fetch().read_text().splitlines(keepends=True)
    with pytest.raises(MegatokError, match="49,999 merges"):
        build_tokenizer(
            OPTIONS["gpt2-files"] | {"merge_file": write(tmp_path / "m", "".join(lines[:-1]))}
        )


@pytest.mark.parametrize("kind", ["vocab.json", "merges.txt", "ranks", "vocab.txt"])
def test_a_file_saved_on_windows_is_the_same_tokenizer(kind, tmp_path):
    name, option, locate = FILE_OPTIONS[kind]
    content = codecs.BOM_UTF8 + Path(locate()).read_bytes().rstrip().replace(b"\n", b"\r\n")
    tok = build_tokenizer(OPTIONS[name] | {option: write(tmp_path / "file", content)})
    assert tok.fingerprint == tokenizer(name).fingerprint


def test_the_fingerprint_follows_content_and_rules_only():
    listed = OPTIONS["tekken"] | {"tokenizer_model": tekken_list(), "tiktoken_pattern": "v2"}
    changes = [{"tensor_model_parallel_size": 8}, {"tiktoken_pattern": "v1"}, {"vocab_size": 9000}]
    prints = [build_tokenizer(listed | change).fingerprint for change in changes]
    assert prints[0] == tokenizer("tekken").fingerprint
    assert len(set(prints)) == 3


def test_the_eod_is_the_token_named_as_eos(tmp_path):
    source = AutoTokenizer.from_pretrained(GPT2)
    source.add_special_tokens({"eos_token": "<fin>"})
    source.backend_tokenizer.enable_truncation(2)
    source.save_pretrained(tmp_path)
    tok = build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path})
    assert (tok.eod, tok.vocab["<|endoftext|>"]) == (50257, 50256)
    assert len(tok.tokenize("it is not cut off")) == 5


@pytest.mark.parametrize("model_type", [None, "llama"])
@pytest.mark.parametrize("named", ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"])
def test_a_byte_level_file_keeps_its_spaces_whatever_class_is_named(named, model_type, tmp_path):
    write_byte_level_folder(tmp_path, tokenizer_class=named)
    if model_type:
        write(tmp_path / "config.json", json.dumps({"model_type": model_type}))
    tok = build_tokenizer(OPTIONS["gpt2"] | {"tokenizer_model": tmp_path})
    assert tok.tokenize("two cats", bos=False) == list(b"two cats")
    assert tok.detokenize(b"two cats") == "two cats"


class TestAnOptionThatIsGivenItsDefault:
    def test_a_prompt_format_is_not_taken_for_unset(self):
        options = dict(SFT)
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SFT.items())
        for args in (from_flags(flags), options, TokenizerConfig(**options)):
            assert build_tokenizer(args).prompt_format == "default"
        flags += " --sft-tokenizer-prompt-format nemotron-h-aligned"
        options["sft_tokenizer_prompt_format"] = "nemotron-h-aligned"
        for args in (from_flags(flags), options, TokenizerConfig(**options)):
            with pytest.raises(MegatokError, match="nemotron-h-aligned has a template of its own"):
                build_tokenizer(args)

    def test_where_another_parser_leaves_no_telling_the_guess_is_said(self, caplog):
        args = Namespace(**SFT, sft_tokenizer_prompt_format="nemotron-h-aligned")
        assert build_tokenizer(args).prompt_format == "default"
        assert "Following the chat template" in caplog.text

    def test_a_number_of_special_tokens_outranks_the_files(self, tmp_path):
        tekken = json.loads(Path(TEKKEN).read_text())
        tekken["vocab"] = tekken["vocab"][:2000]
        tekken["config"] |= {"default_num_special_tokens": 10, "default_vocab_size": 2000}
        flags = "--tokenizer-type TikTokenizer --tokenizer-model "
        flags += str(write(tmp_path / "tekken.json", json.dumps(tekken)))
        assert build_tokenizer(from_flags(flags)).tokenize("a") == [10 + ord("a")]
        given = from_flags(f"{flags} --tiktoken-num-special-tokens 1000")
        assert build_tokenizer(given).tokenize("a") == [1000 + ord("a")]


@pytest.mark.parametrize("template", ["Hello", "Answer: yes/no.", "x" * 300, "."])
def test_a_template_without_jinja_tags_is_a_template(template):
    assert build_tokenizer(OPTIONS["bytes"] | {"chat_template": template}).chat_template == template


def test_a_templates_file_is_read_and_a_missing_one_is_no_template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "{run}.jinja"):
        write(tmp_path / name, "{{ 1 }}")
        assert (
            build_tokenizer(OPTIONS["bytes"] | {"chat_template": name}).chat_template == "{{ 1 }}"
        )
    for name in ("lost.jinja", "/no/such/template", "./lost"):
        with pytest.raises(MegatokError, match="Cannot read"):
            build_tokenizer(OPTIONS["bytes"] | {"chat_template": name})


def test_a_folder_with_only_a_model_config_is_refused(tmp_path):
    shutil.copy(locate(f"{GPT2}/config.json").fetch(), tmp_path)
    with pytest.raises(MegatokError, match=str(tmp_path)):
        build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path})


@pytest.mark.parametrize("name", ["gpt2", "gpt2-files", "t5-sentencepiece"])
def test_a_cached_hub_name_needs_no_network(name, monkeypatch):
    expected, calls = tokenizer(name).fingerprint, []
    monkeypatch.setattr(socket.socket, "connect", lambda *args: calls.append(args))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: calls.append(args))
    from huggingface_hub import get_session

    for method in ("send", "request"):  # a pooled connection would need neither of the above
        monkeypatch.setattr(get_session(), method, lambda *args, **kwargs: calls.append(args))
    assert build_tokenizer(OPTIONS[name]).fingerprint == expected
    assert calls == []


@pytest.mark.parametrize("name", ["gpt2", "gpt2-files"])
def test_the_revision_is_passed_to_the_hub(name):
    commit = locate(f"{GPT2}/vocab.json").fetch().parent.name
    pinned = build_tokenizer(OPTIONS[name] | {"tokenizer_revision": commit})
    assert pinned.fingerprint == tokenizer(name).fingerprint
    with pytest.raises(MegatokError, match="gpt2"):
        build_tokenizer(OPTIONS[name] | {"tokenizer_revision": "no-such-branch"})


class TestSavedFolder:
    @pytest.fixture
    def folder(self, tmp_path):
        tokenizer("mistral-specials").save_pretrained(tmp_path)
        return tmp_path

    @pytest.mark.parametrize("kind", [None, "SentencePieceTokenizer", "HuggingFaceTokenizer"])
    def test_it_is_restored_under_no_type_its_own_or_the_general_one(self, kind, folder):
        restored = build_tokenizer({"tokenizer_model": folder, "tokenizer_type": kind})
        assert restored.fingerprint == tokenizer("mistral-specials").fingerprint

    @pytest.mark.parametrize(
        "conflict",
        [
            {"tokenizer_type": "Llama2Tokenizer"},
            {"megatron_compat": "core"},
            {"special_tokens_in_text": "literal"},
        ],
    )
    def test_any_other_wish_is_a_conflict(self, conflict, folder):
        with pytest.raises(MegatokError, match="saved"):
            build_tokenizer({"tokenizer_model": folder, **conflict})

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda index: index.update(format=2), "format version 2.*Upgrade"),
            (lambda index: index["tokenizer"]["settings"].update(reopen=False), "fingerprint"),
            (lambda index: index["tokenizer"].update(backend="os"), "backend 'os'"),
            (lambda index: index["sha256"].update({"../x": ""}), "outside the folder"),
            (lambda index: index["sha256"].update({"base/tokenizer.model": ""}), "has changed"),
            (lambda index: index.pop("tokenizer"), "damaged"),
        ],
    )
    def test_a_changed_folder_is_refused(self, edit, message, folder):
        index = json.loads((folder / "megatok.json").read_text())
        edit(index)
        write(folder / "megatok.json", json.dumps(index))
        with pytest.raises(MegatokError, match=message):
            build_tokenizer({"tokenizer_model": folder})


def test_a_registered_type_is_built_padded_and_not_replaced(monkeypatch):
    monkeypatch.setattr(table, "TYPES", dict(table.TYPES))
    register_tokenizer("Mine", lambda config: build_tokenizer(NULL), options=["vocab_size"])
    args = from_flags("--tokenizer-type Mine --tensor-model-parallel-size 2")
    assert isinstance(build_tokenizer(args), Tokenizer)
    assert args.padded_vocab_size == 1280
    with pytest.raises(MegatokError, match="exists already"):
        register_tokenizer("Mine", build_tokenizer)
