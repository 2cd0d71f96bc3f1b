"""Wrappers over wrappers and over unusual bases."""

import random
from itertools import permutations

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import CharacterTokenizer, MotionTokenizer, PrunedTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.vocabularies import OPTIONS, tokenizer

TURN_MARKERS = ["<|im_start|>", "<|im_end|>"]
WRAPPERS = {
    "sft": lambda base: SFTTokenizer(base, "qwen2p0", special_tokens=TURN_MARKERS),
    "motion": lambda base: MotionTokenizer(base, codebook_size=4, spelling="raw"),
    "pruned": lambda base: PrunedTokenizer(base, range(base.vocab_size)[::-1]),
}


def stock(tok, folder):
    tok.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", ["bytes", "mistral-specials"])
@pytest.mark.parametrize(("inner", "outer"), list(permutations(WRAPPERS, 2)))
def test_two_wrappers_restore_and_lose_no_text(name, inner, outer, tmp_path):
    tok = WRAPPERS[outer](WRAPPERS[inner](tokenizer(name)))
    tok.save_pretrained(tmp_path)
    restored, draw = build_tokenizer({"tokenizer_model": tmp_path}), random.Random(0)
    parts = ["a", " ", " b", "\n", "猫", "<M1>", "<PAD>", "</s>", "<eod>", "<|im_end|>"]
    for text in ["<PAD> <M1>", *("".join(draw.choices(parts, k=4)) for _ in range(30))]:
        ids = tok.tokenize(text)
        assert restored.tokenize(text) == tok.encode_spans(text).ids == ids
        assert tok.detokenize(ids) == text


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])  # GPT-2's marker is found in a second pass
def test_an_added_token_that_overlaps_one_of_the_base_is_cut_as_in_transformers(name):
    reference = AutoTokenizer.from_pretrained(OPTIONS[name]["tokenizer_model"])
    reference.add_special_tokens({"mask_token": "<|end"})
    tok, text = ExtendedTokenizer(tokenizer(name), tokens=["<|end"]), "<|endoftext|> <|end"
    assert tok.tokenize(text) == reference(text).input_ids
    assert MotionTokenizer(tok, codebook_size=1).tokenize(text) == reference(text).input_ids


def test_an_added_token_does_not_cut_an_end_of_turn():
    tok = SFTTokenizer(tokenizer("smollm2"), special_tokens=["_end|"])
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    ids, mask, *_ = tok.encode_conversation(chat)
    assert ids[mask].tolist() == [tok.vocab[token] for token in ("A", "<|im_end|>", "Ċ")]


def test_an_added_token_within_a_literal_one_stays_text():
    tok = CharacterTokenizer(added_tokens=["EOS"], parse_special=False, byte_fallback=True)
    assert tok.tokenize("[EOS]EOS") == tok.to_huggingface()("[EOS]EOS").input_ids


def test_a_new_pad_stays_text_where_the_base_keeps_control_tokens_literal(tmp_path):
    base = tokenizer("gpt2-files")
    tok = SFTTokenizer(base, "qwen2p0")
    assert tok.pad == base.vocab_size
    assert tok.tokenize("a<pad>") == base.tokenize("a<pad>")
    assert stock(tok, tmp_path)("a<pad>").input_ids == base.tokenize("a<pad>")


def test_offsets_follow_ids_whose_text_a_pruned_vocabulary_refuses():
    base = tokenizer("gpt2")
    tok = PrunedTokenizer(base, {base.vocab["H"]: 0, base.vocab["ello"]: 1})
    assert tok.offsets([0, 1], "Hello") == [0, 1]
    with pytest.raises(MegatokError, match="NoneType"):
        tok.offsets([0], None)


def test_a_panic_in_the_library_is_an_ordinary_error_in_a_conversation_too():
    tok = SFTTokenizer(tokenizer("tekken"), "qwen2p0")
    with pytest.raises(MegatokError, match="tiktoken library failed"):
        tok.tokenize([{"role": "user", "content": f"a{' ' * 1_000_000}b"}])


def test_a_motion_example_is_the_same_on_every_day():
    template = "{{ strftime_now('%F') }}{% for m in messages %}{{ m.content }}<eod>{% endfor %}"
    options = {"base_tokenizer_type": "ByteLevelTokenizer", "chat_template": template}
    tok = build_tokenizer(
        options | {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 2}
    )
    example = tok.motion_example("t2m", text="wave", codes=[1])
    assert tok.detokenize(example.input_ids).startswith("2025-01-01<T2M>")


class TestOverASavedFolder:
    @pytest.fixture
    def options(self, tmp_path):
        tokenizer("bytes").save_pretrained(tmp_path)
        motion = {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 2}
        return motion | {"tokenizer_model": tmp_path}

    @pytest.mark.parametrize(
        "conflict", [{"megatron_compat": "core"}, {"base_tokenizer_type": "TikTokenizer"}]
    )
    def test_a_wish_for_another_base_is_refused(self, options, conflict):
        with pytest.raises(MegatokError, match="saved"):
            build_tokenizer(options | conflict)

    def test_the_wrapper_takes_a_template(self, options):
        assert build_tokenizer(options | {"chat_template": "{{ 1 }}"}).chat_template == "{{ 1 }}"


@pytest.mark.parametrize("policy", ["parse", "literal"])
def test_a_saved_conversation_tokenizer_refuses_another_policy(policy, tmp_path):
    SFTTokenizer(tokenizer("bytes"), "qwen2p0").save_pretrained(tmp_path)
    with pytest.raises(MegatokError, match="special_tokens_in_text auto"):
        build_tokenizer({"tokenizer_model": tmp_path, "special_tokens_in_text": policy})


@pytest.mark.parametrize(
    "option",
    [{"tokenizer_hf_no_include_special_tokens": True}, {"special_tokens_in_text": "literal"}],
)
def test_a_python_tokenizer_is_not_exported_without_its_options(option, tmp_path):
    ByT5Tokenizer().save_pretrained(tmp_path)
    options = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path}
    tok = build_tokenizer(options | option)
    tok.save_pretrained(tmp_path / "saved")
    with pytest.raises(Exception, match=r"only megatok.* cannot hold the options"):
        AutoTokenizer.from_pretrained(tmp_path / "saved")
    restored = build_tokenizer({"tokenizer_model": tmp_path / "saved"})
    assert restored.tokenize("a</s>b") == tok.tokenize("a</s>b")
