"""An option beside a saved folder is followed or refused."""

import pytest
import sentencepiece

from megatok import MegatokError, build_tokenizer
from tests.vocabularies import MOTION, OPTIONS, SFT, TURNS, package_file

TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
PARSE = {"special_tokens_in_text": "parse"}
TEMPLATED = SFT | {"sft_tokenizer_prompt_format": "default", "chat_template": TEMPLATE}


@pytest.mark.parametrize(
    ("saved", "asked"),
    [
        (SFT | TURNS, {"sft_tokenizer_prompt_format": "nemotron-h-aligned"}),
        (SFT | TURNS, {"chat_template": TEMPLATE}),
        (TEMPLATED, {"chat_template": f"{TEMPLATE}!"}),
        (OPTIONS["bytes"], {"chat_template": "tool_use"}),
        (MOTION, {"motion_codebook_size": 8}),
        (MOTION, {"motion_participants": ["a"]}),
        (OPTIONS["mistral-llama2"], {"tokenizer_hf_no_include_special_tokens": True}),
        (OPTIONS["mistral-specials"], PARSE),
    ],
)
def test_one_that_asks_for_other_ids_is_refused(saved, asked, tmp_path):
    build_tokenizer(saved).save_pretrained(tmp_path)
    with pytest.raises(MegatokError, match="a saved tokenizer does not change"):
        build_tokenizer({"tokenizer_model": tmp_path, **asked})


@pytest.mark.parametrize("saved", [SFT | TURNS, TEMPLATED, MOTION | {"motion_participants": ["a"]}])
def test_those_that_it_was_saved_with_may_be_repeated(saved, tmp_path):
    tok = build_tokenizer(saved)
    tok.save_pretrained(tmp_path)
    assert build_tokenizer(saved | {"tokenizer_model": tmp_path}).fingerprint == tok.fingerprint


def test_a_tokenizer_without_a_prompt_format_takes_a_chat_template(tmp_path, caplog):
    build_tokenizer(OPTIONS["bytes"]).save_pretrained(tmp_path)
    tok = build_tokenizer({"tokenizer_model": tmp_path, "chat_template": TEMPLATE})
    assert tok.apply_chat_template([{"role": "user", "content": "hi"}]) == [*b"hi", 256]
    assert caplog.messages == []


def test_legacy_sentencepiece_parses_the_models_control_tokens_only_when_asked(tmp_path):
    model = package_file("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")
    reference = sentencepiece.SentencePieceProcessor(model)
    options, text = OPTIONS["mistral-specials"] | {"tokenizer_model": model}, "[INST]a<unk>"
    assert build_tokenizer(options).tokenize(text) == reference.encode(text)

    build_tokenizer(options | PARSE).save_pretrained(tmp_path)
    tok = build_tokenizer({"tokenizer_model": tmp_path, **PARSE})
    ids = [reference.piece_to_id("[INST]"), *reference.encode("a"), reference.unk_id(), tok.eod]
    assert tok.tokenize(f"{text}<EOD>") == ids
    assert tok.detokenize(ids) == f"{text}<EOD>"
