"""Saved folders and `to_huggingface`, held against stock transformers."""

import json
import pickle
import random

import pytest
import torch
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import MotionTokenizer, PrunedTokenizer
from megatok.vocabulary import extend, prune
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, T5, tokenizer

BYTES = OPTIONS["bytes"]
ADDED = {"add_tokens": ["ørsted", "a b", "(x|"], "add_special_tokens": ["<tool>"]}
PARSE = {"special_tokens_in_text": "parse"}
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
USER = {"role": "user", "content": "hi"}
PARTS = [
    *(" ", "  ", "\n", "word", " Мир", "🦊", "2024", "<s>", "</s>", "<unk>", "<EOD>", "<PAD>"),
    *("<extra_id_1>", "<motion_1>", "<motion_11>", "<motion_", "<tool>", *ADDED["add_tokens"]),
]


def stock(tok, folder):
    tok.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


SENTENCEPIECE = {
    "legacy": lambda: build_tokenizer(OPTIONS["mistral-specials"] | {"vocab_extra_ids": 2}),
    "legacy-parsing": lambda: build_tokenizer(OPTIONS["mistral-specials"] | PARSE),
    "legacy-added": lambda: build_tokenizer(OPTIONS["mistral-specials"] | ADDED),
    "added": lambda: build_tokenizer(OPTIONS["mistral"] | ADDED),
    "parsing-added-motion": lambda: MotionTokenizer(
        build_tokenizer(OPTIONS["mistral-llama2"] | PARSE | ADDED), codebook_size=12
    ),
}


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece_with_added_tokens_gives_the_same_ids_in_autotokenizer(name, tmp_path):
    tok, draw = SENTENCEPIECE[name](), random.Random(0)
    texts = [*PARTS, *("".join(draw.choices(PARTS, k=count % 7)) for count in range(400))]
    loaded = stock(tok, tmp_path)
    assert loaded(texts).input_ids == list(map(tok.tokenize, texts))
    assert (len(loaded), loaded.eos_token_id) == (tok.vocab_size, tok.eos)


def test_a_token_that_would_be_taken_for_the_dummy_prefix_is_not_exported():
    with pytest.raises(MegatokError, match="' ørsted' starts with a space"):
        build_tokenizer(OPTIONS["mistral"] | {"add_tokens": [" ørsted"]}).to_huggingface()


MIXED = BYTES | {"add_special_tokens": ["<fill>"], "pad_token": "<fill>"}


def test_where_no_setting_gives_the_same_ids_only_megatok_loads_the_folder(tmp_path):
    tok = build_tokenizer(MIXED)
    with pytest.raises(MegatokError, match=r"'<eod>' stays text.* parse or literal"):
        tok.to_huggingface()
    with pytest.raises(Exception, match=r"only megatok.* parse or literal"):
        stock(tok, tmp_path)
    again = build_tokenizer({"tokenizer_model": tmp_path})
    assert again.tokenize("<eod><fill>") == [*b"<eod>", 259]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (MIXED | PARSE, [256, 259]),
        (MIXED | {"special_tokens_in_text": "literal"}, list(b"<eod><fill>")),
        (BYTES | {"add_special_tokens": ["<fill>"], "eod_token": "<fill>"}, [*b"<eod>", 259]),
    ],
)
def test_where_one_does_the_folder_has_it(options, ids, tmp_path):
    tok = build_tokenizer(options)
    assert stock(tok, tmp_path)("<eod><fill>").input_ids == tok.tokenize("<eod><fill>") == ids


@pytest.mark.parametrize("make", [extend, prune])
def test_no_vocabulary_is_made_from_files_that_parse_otherwise(make):
    size = {"new_tokens": 1} if make is extend else {"min_count": 1}
    with pytest.raises(MegatokError, match="parse or literal"):
        make(build_tokenizer(MIXED), "examples/corpus.jsonl", **size)


@pytest.mark.parametrize("options", [BYTES, BYTES | ADDED, MIXED])
def test_a_prompt_has_our_ids_though_documents_keep_special_tokens_as_text(options, tmp_path):
    tok, turns = build_tokenizer(options | {"chat_template": TEMPLATE}), [USER]
    loaded = stock(tok, tmp_path)
    theirs = loaded.apply_chat_template(turns, return_dict=False)
    assert theirs == tok.apply_chat_template(turns) == [*b"hi", 256]
    assert loaded.decode(sorted(tok.special_ids), skip_special_tokens=True) == ""
    assert build_tokenizer({"tokenizer_model": tmp_path}).tokenize("<eod>") == list(b"<eod>")


@pytest.mark.parametrize("model_type", ["qwen2", "siglip2", "llama"])
@pytest.mark.parametrize("order", ["model first", "model later", "saved by Trainer"])
def test_a_models_config_does_not_change_the_ids(model_type, order, tmp_path):
    tok, text = tokenizer("bytes"), " Cafe\u0301 2024 <|endoftext|><unk>"
    config = json.dumps({"model_type": model_type})
    if order == "model first":
        (tmp_path / "config.json").write_text(config)
    (tok.to_huggingface() if order == "saved by Trainer" else tok).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(config)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (loaded(text).input_ids, len(loaded)) == (list(text.encode()), 259)


def test_a_release_that_would_follow_the_model_all_the_same_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("megatok.tokenizer.formats.stock_files.FOLLOW_THE_FILE", {})
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(MegatokError, match=r"Qwen2Tokenizer.* folder of its own"):
        tokenizer("bytes").save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize("name", ["null", "t5-sentencepiece"])
def test_autotokenizer_takes_nothing_else_for_a_tokenizer_that_it_cannot_load(name, tmp_path):
    tokenizer("bytes").to_huggingface().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(Exception, match="only megatok"):
        stock(tokenizer(name), tmp_path)


def test_named_templates_reach_autotokenizer_whatever_was_in_the_folder(tmp_path):
    templates = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    source = build_tokenizer(BYTES | PARSE).to_huggingface()
    source.chat_template = templates
    source.save_pretrained(tmp_path)
    tok = build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path})
    source.chat_template = {"default": "old", "rag": "old"}
    source.save_pretrained(tmp_path)
    assert stock(MotionTokenizer(tok, codebook_size=1), tmp_path).chat_template == templates


def test_autotokenizer_decodes_added_tokens_of_a_byte_level_vocabulary(tmp_path):
    tokens = ["Chào", "é(x", "Ġa", "né là", "Мир"]
    tok = MotionTokenizer(build_tokenizer(BYTES | {"add_tokens": tokens}), codebook_size=1)
    loaded, text = stock(tok, tmp_path), "à" + "é".join(tokens) + "Chà\ufdd0<motion_0>"
    assert loaded(text).input_ids == tok.tokenize(text)
    assert loaded.decode(tok.tokenize(text)) == text


class TestSave:
    @pytest.fixture
    def save(self, run, tmp_path):
        return lambda flags, *more: run("save", "--output", tmp_path, *flags.split(), *more)

    def test_the_folder_restores_and_is_said_to_load(self, save, run, tmp_path):
        flags = "--tokenizer-type ByteLevelTokenizer --add-tokens ørsted"
        assert "loads it, and gives the same ids" in save(flags)
        assert run.warnings == ""
        assert build_tokenizer({"tokenizer_model": tmp_path}).tokenize("ørsted") == [259]
        save(flags)
        assert "Replaced" in run.warnings

    def test_a_url_is_not_taken_for_a_local_folder(self, run, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        flags = ["--output", "memory://a/b", "--tokenizer-type", "ByteLevelTokenizer"]
        assert "URL" in run("save", *flags, fails=True)
        assert list(tmp_path.iterdir()) == []

    @pytest.mark.parametrize(
        ("flags", "reason"),
        [
            ("NullTokenizer --vocab-size 9 --add-tokens a", "NullTokenizer has no form"),
            (f"SentencePieceTokenizer --tokenizer-model {T5}/spiece.model", "is not BPE"),
        ],
    )
    def test_it_says_why_autotokenizer_cannot_load_a_folder(self, flags, reason, save, tmp_path):
        report = json.loads(save(f"--json --tokenizer-type {flags}"))
        assert not report["autotokenizer"]["loads"]
        assert reason in report["autotokenizer"]["reason"]
        assert build_tokenizer({"tokenizer_model": tmp_path}).fingerprint == report["fingerprint"]

    def test_it_shows_the_texts_whose_ids_differ(self, save):
        flags = "--tokenizer-type SFTTokenizer --base-tokenizer-type ByteLevelTokenizer --json"
        report = json.loads(save(flags, "--chat-template", TEMPLATE, "--special-tokens", "<bos>"))
        differences = report["autotokenizer"]["differences"]
        assert {"text": "<eod>", "ids": list(b"<eod>"), "stock_ids": [256]} in differences
        assert all("<eod>" in each["text"] or "<pad>" in each["text"] for each in differences)
        assert "chat template" in report["autotokenizer"]["notes"][0]

    def test_it_shows_the_texts_that_decode_otherwise(self, save):
        flags = f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {MISTRAL_MODEL}"
        assert "'one<EOD>two' as 'one<EOD> two'" in save(flags)

    def test_a_token_that_transformers_added_decodes_as_it_is_spelled(self, save, tmp_path):
        source = build_tokenizer(BYTES | PARSE).to_huggingface()
        source.add_tokens(["Chào"])
        source.save_pretrained(tmp_path / "source")
        flags = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path}/source"
        assert "decodes" not in save(flags)
        assert AutoTokenizer.from_pretrained(tmp_path).decode([259]) == "Chào"
        assert "decodes" not in save("--tokenizer-type ByteLevelTokenizer --add-tokens Chào")

    def test_it_says_that_a_special_token_is_written_as_an_ordinary_one(self, save):
        flags = f"--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model {MISTRAL_MODEL}"
        shown = save(flags, "--add-special-tokens", "<tool>")
        assert "same ids" in shown
        assert "has '<tool>' and the like as ordinary ones" in shown


class TestToHuggingFace:
    @pytest.mark.parametrize("kind", ["added", "unigram", "mapped", "python"])
    def test_it_has_the_same_ids_pads_and_pickles(self, kind, tmp_path):
        ByT5Tokenizer().save_pretrained(tmp_path)
        tok = {
            "added": lambda: build_tokenizer(BYTES | ADDED),
            "unigram": lambda: tokenizer("t5"),
            "mapped": lambda: PrunedTokenizer(tokenizer("bytes"), [0, *range(258)]),
            "python": lambda: build_tokenizer(OPTIONS["t5"] | {"tokenizer_model": tmp_path}),
        }[kind]()
        converted, texts = tok.to_huggingface(), ["ørsted<tool> the" + "0" * 21, "a"]
        long, short = map(tok.tokenize, texts)
        batch = DataCollatorWithPadding(converted)([converted(text) for text in texts])
        assert batch["input_ids"].tolist() == [long, short + [tok.pad] * (len(long) - len(short))]
        assert sorted(batch) == ["attention_mask", "input_ids"]
        assert pickle.loads(pickle.dumps(converted))("a").input_ids == short

    def test_it_has_no_pad_unless_one_is_chosen_so_no_end_goes_untrained(self):
        tok = tokenizer("gpt2")
        rows = [{"input_ids": ids} for ids in ([5, 6, tok.eod], [5, tok.eod])]
        with pytest.raises(ValueError, match="does not have a padding token"):
            DataCollatorForLanguageModeling(tok.to_huggingface(), mlm=False)(rows)
        chosen = {"add_special_tokens": ["<pad>"], "pad_token": "<pad>"}
        padding = build_tokenizer(OPTIONS["gpt2"] | chosen).to_huggingface()
        batch = DataCollatorForLanguageModeling(padding, mlm=False)(rows)
        assert batch["labels"].tolist() == [[5, 6, tok.eod], [5, tok.eod, -100]]

    def test_a_tokenizer_without_that_form_says_why(self):
        with pytest.raises(MegatokError, match="NullTokenizer has no form"):
            tokenizer("null").to_huggingface()

    def test_trainer_trains_with_it_and_saves_it(self, tmp_path):
        tok = build_tokenizer(BYTES | ADDED)
        converted = tok.to_huggingface()
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=len(converted), n_embd=8, n_layer=1, n_head=1, n_positions=8)
        trainer = Trainer(
            GPT2LMHeadModel(config),
            TrainingArguments(
                tmp_path,
                max_steps=4,
                learning_rate=0.05,
                logging_steps=1,
                use_cpu=True,
                report_to=[],
            ),
            DataCollatorForLanguageModeling(converted, mlm=False),
            [converted(text) for text in ("ørsted<tool>!", "hi")],
            processing_class=converted,
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses[-1] < losses[0]
        saved = AutoTokenizer.from_pretrained(tmp_path / "checkpoint-4")
        assert saved("ørsted<tool><eod>").input_ids == tok.tokenize("ørsted<tool><eod>")
