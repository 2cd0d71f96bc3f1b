"""`add_tokens` and `add_special_tokens`, on every type."""

import argparse
import codecs
import pickle
from argparse import Namespace

import pytest
import sentencepiece
from transformers import AutoTokenizer

from megatok import MegatokError, add_tokenizer_args, build_tokenizer
from megatok.builders.table import TYPES
from tests.contract import Contract
from tests.vocabularies import GPT2, MISTRAL_MODEL, MOTION, OPTIONS, SFT, TURNS

ADDED = {"add_tokens": ["ørsted"], "add_special_tokens": ["<tool>"]}
BYTES = OPTIONS["bytes"]
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "ørsted"}]


@pytest.mark.parametrize("compat", ["legacy", "core"])
@pytest.mark.parametrize("kind", list(TYPES))
def test_every_type_takes_tokens_and_moves_no_id(kind, compat, options_by_type):
    options = {**options_by_type[kind], "tokenizer_type": kind, "megatron_compat": compat}
    before, tok = build_tokenizer(options), build_tokenizer(options | ADDED)
    word, tool = before.vocab_size, before.vocab_size + 1
    assert tok.vocab == {**before.vocab, "ørsted": word, "<tool>": tool}
    assert tok.roles.named() == before.roles.named()
    assert tok.additional_special_tokens_ids == [*before.additional_special_tokens_ids, tool]
    assert (tok.context.tokenizer_type, tok.context.megatron_compat) == (kind, compat)

    text = "V1 V2" if kind == "SymbolicTokenizer" else "1 2"
    assert tok.tokenize(text) == before.tokenize(text)
    ids = tok.tokenize(f"{text}<tool>ørsted", bos=False, eos=False)
    assert ids == [*before.tokenize(text, bos=False, eos=False), tool, word]
    assert tok.detokenize(ids) == f"{text}<tool>ørsted"
    assert tok.detokenize(ids, skip_special_tokens=True) == f"{text}ørsted"


def test_the_ids_are_those_of_transformers_after_the_same_additions():
    reference = AutoTokenizer.from_pretrained(GPT2)
    reference.add_tokens(["ørsted", "the"])
    reference.add_tokens(["<tool>"], special_tokens=True)
    tok = build_tokenizer(OPTIONS["gpt2"] | ADDED | {"add_tokens": ["ørsted", "the"]})
    text = "An other ørsted <tool> a<|endoftext|><tool>"
    assert (tok.tokenize(text), tok.vocab_size) == (reference(text).input_ids, len(reference))


def test_megatrons_flag_for_sentencepiece_leads_to_one_that_adds_the_token():
    with pytest.raises(MegatokError, match="--add-special-tokens"):
        build_tokenizer(OPTIONS["mistral"] | {"megatron_compat": "core", "special_tokens": ["<a>"]})
    flags = f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {MISTRAL_MODEL}"
    parser = add_tokenizer_args(argparse.ArgumentParser())
    tok = build_tokenizer(parser.parse_args([*flags.split(), "--add-special-tokens", "<a>"]))
    plain = sentencepiece.SentencePieceProcessor(MISTRAL_MODEL).encode("Hi</s>")
    assert tok.tokenize("Hi</s><a>") == [*plain, 32000]


def test_literal_keeps_an_added_special_token_as_text():
    tok = build_tokenizer(BYTES | ADDED | {"special_tokens_in_text": "literal"})
    assert tok.tokenize("<tool>ørsted") == [*b"<tool>", 259]


def test_a_conversation_tokenizer_stays_one_and_its_template_uses_the_new_tokens(caplog):
    turns = {"add_special_tokens": TURNS["special_tokens"], "add_tokens": ["ørsted"]}
    ids, mask, *_ = build_tokenizer(SFT | turns).encode_conversation(CHAT)
    assert ids[mask].tolist() == [259, 261, *b"\n"]
    assert caplog.messages == []  # none that the format's markers are missing


def test_a_motion_tokenizer_stays_one():
    before, tok = build_tokenizer(MOTION), build_tokenizer(MOTION | ADDED)
    assert tok.encode_motion([3, 0]) == before.encode_motion([3, 0])
    assert tok.layout.motion == before.layout.motion
    example = tok.motion_example("m2t", text="ørsted", codes=[1])
    assert [each for each in example.labels if each >= 0] == [before.vocab_size, tok.eod]


def test_a_wrappers_own_special_token_stays_text_where_it_was():
    tok = build_tokenizer(MOTION | ADDED | {"motion_spelling": "raw"})
    assert tok.tokenize("<PAD><tool>") == [*b"<PAD>", tok.vocab_size - 1]


@pytest.mark.parametrize("options", [BYTES, SFT | TURNS, MOTION], ids=["bytes", "sft", "motion"])
def test_a_saved_folder_takes_more_tokens_and_the_same_ones_change_nothing(options, tmp_path):
    first = build_tokenizer(options | ADDED)
    first.save_pretrained(tmp_path)
    assert build_tokenizer({"tokenizer_model": tmp_path} | ADDED).fingerprint == first.fingerprint
    second = build_tokenizer({"tokenizer_model": tmp_path, "add_tokens": ["bohr"]})
    assert type(second) is type(first)
    assert second.vocab == {**first.vocab, "bohr": first.vocab_size}
    assert second.tokenize("<tool>bohr") == [first.vocab_size - 1, first.vocab_size]
    assert pickle.loads(pickle.dumps(second)).fingerprint == second.fingerprint


def test_tokens_that_may_not_do_what_was_meant_are_named(options_by_type, caplog):
    options = OPTIONS["gpt2-files"] | options_by_type["GPT2BPETokenizer"]
    tokens = ["<|endoftext|>", "é", "he", "Ġørsted"]
    before, tok = build_tokenizer(options), build_tokenizer(options | {"add_tokens": tokens})
    text = "café<|endoftext|>"  # GPT-2's token é is the byte 0xE9, and not that letter
    assert tok.tokenize(text) == before.tokenize(text)
    assert tok.vocab == {**before.vocab, "Ġørsted": before.vocab_size}
    for message, token in zip(caplog.messages, [*tokens, "he"], strict=True):
        assert repr(token) in message


@pytest.mark.parametrize(("name", "token"), [("llama3", "ользова"), ("mistral", " internat")])
def test_a_token_that_breaks_up_longer_ones_is_named(name, token, caplog):
    build_tokenizer(OPTIONS[name] | {"add_tokens": ["ørsted", token]})
    [message] = caplog.messages
    assert f"Adding {token!r} breaks up longer tokens" in message
    assert "megatok extend" in message
    example = message.split("such as '")[1].partition("'")[0]
    assert token.strip() in example and len(example) > len(token)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokens.txt", "<b>\nørsted\n".encode()),
        ("tokens.txt", codecs.BOM_UTF8 + "\r\n<b> \r\n\r\n\tørsted\r\n<b>".encode()),
        ("tokens", "<b>\rørsted".encode("utf-16")),
        ("tokens.json", b'["<b>", "\\u00f8rsted"]'),
    ],
)
def test_a_file_lists_tokens_after_the_flags(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    for option in ("add_tokens", "add_special_tokens"):
        tok = build_tokenizer(BYTES | {option: ["<a>"], f"{option}_file": tmp_path / name})
        assert (tok.tokenize("<a><b>ørsted"), tok.vocab_size) == ([259, 260, 261], 262)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokens.txt", "<a>\nword\t12\n", "line 2.*one token on each line"),
        ("tokens.txt", "\n \n", "no tokens"),
        ("tokens.json", '{"<a>": 259}', "Give a list"),
        ("tokens.json", '["<a>", ""]', "empty"),
    ],
)
def test_a_file_that_is_no_list_of_tokens_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(MegatokError, match=message):
        build_tokenizer(BYTES | {"add_tokens_file": tmp_path / name})


@pytest.mark.parametrize("flag", ["--add-tokens-file", "--add-special-tokens-file"])
def test_repeated_files_add_up(flag, tmp_path):
    flags = ["--tokenizer-type", "ByteLevelTokenizer"]
    for name in "ab":
        (tmp_path / name).write_text(f"<{name}>")
        flags += [flag, str(tmp_path / name)]
    args = add_tokenizer_args(argparse.ArgumentParser()).parse_args(flags)
    assert build_tokenizer(args).tokenize("<a><b>") == [259, 260]


def test_a_token_is_either_ordinary_or_special():
    with pytest.raises(MegatokError, match=r"Both.*'<a>'"):
        build_tokenizer(BYTES | {"add_tokens": ["<a>"], "add_special_tokens": ["<a>"]})


def test_a_programs_own_options_of_the_same_names_are_not_read(caplog):
    tok = build_tokenizer(Namespace(**BYTES, add_special_tokens=True, engine="vllm"))
    assert (tok.vocab_size, tok.context.engine, caplog.messages) == (259, "auto", [])
    tok = build_tokenizer(Namespace(**BYTES, add_tokens="a,b", engine="reference"))
    assert (tok.vocab_size, tok.context.engine) == (259, "reference")
    assert "ignored" in caplog.text


class TestWithAddedTokens(Contract):
    @pytest.fixture
    def tok(self):
        return build_tokenizer(BYTES | {"add_tokens": ["word"], "add_special_tokens": ["</s>"]})
