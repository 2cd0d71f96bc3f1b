"""MultimodalTokenizer and SFTTokenizer: Megatron's interface and formats, without its faults."""

import copy
import json
import pickle
import subprocess
import sys
from argparse import Namespace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from megatok import build_tokenizer
from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.templates.prompt_formats import FORMATS
from tests.chat_templates import CHATML, LLAMA3, MISTRAL, TOOLS, chat, tool_use, trained, turns
from tests.contract import Contract
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, SMOLLM2, tokenizer

GOLDEN = Path(__file__).parents[2] / "golden" / "prompt_formats.jsonl"
ROWS = [json.loads(line) for line in GOLDEN.read_text().splitlines()]
# Megatron's generation prompts that are not what a model is trained after, and ours.
MENDED_PROMPTS = {"mistral": (" ", ""), "nemotron-nano-v2": ("", "<SPECIAL_11>Assistant\n")}
SEEING = turns("123<image>", "xyz", system="abc")


@cache
def _multimodal():
    return build_tokenizer(
        Namespace(
            tokenizer_type="MultimodalTokenizer",
            tokenizer_model=SMOLLM2,
            tokenizer_prompt_format="chatml",
            special_tokens=["<image>"],
            image_tag_type="nvlm",
        )
    )


def _sentencepiece_sft(**options):
    return build_tokenizer(
        {
            "tokenizer_type": "SFTTokenizer",
            "base_tokenizer_type": "GPTSentencePieceTokenizer",
            "tokenizer_model": MISTRAL_MODEL,
            **options,
        }
    )


def _on_bytes(prompt_format, **options):
    return MultimodalTokenizer(tokenizer("bytes"), prompt_format, ["<image>"], "", **options)


class TestMultimodalTokenizer(Contract):
    sample = "Hello, <image> wide world! 12 猫"

    @pytest.fixture
    def tok(self):
        return _multimodal()


class TestSFTTokenizer(Contract):
    @pytest.fixture
    def tok(self):
        return chat("mistral", CHATML)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["prompt_format"])
def test_every_format_renders_megatrons_text(row):
    kind = MultimodalTokenizer if row["tokenizer_type"] == "MultimodalTokenizer" else SFTTokenizer
    extra = (["<image>"], "") if kind is MultimodalTokenizer else ()
    tok = kind(tokenizer("tekken"), row["prompt_format"], *extra)
    ids, _ = tok.tokenize_conversation(row["conversation"], True, row["add_generation_prompt"])
    expected = row["text"].format(BOS="<s>", EOS="</s>")
    if row["add_generation_prompt"] and row["prompt_format"] in MENDED_PROMPTS:
        theirs, ours = MENDED_PROMPTS[row["prompt_format"]]
        expected = expected.removesuffix(theirs) + ours
    assert tok.detokenize(ids) == expected


@pytest.mark.parametrize(
    ("prompt_format", "end"),
    [
        ("mistral", "<eod>"),
        *((name, "<|eot_id|>") for name in ("llama3p1", "llama3p2")),
        *((name, "<|im_end|>\n") for name in ("qwen2p0", "qwen2p5", "nvlm-yi-34b")),
        ("nemotron5", "<SPECIAL_15>\n"),
        ("nemotron5-aligned", "\n[PREFIX]"),
        ("nemotron-h-aligned", "\n"),
        ("nemotron-nano-v2", "\n<SPECIAL_12>\n"),
        ("identity", ""),
    ],
)
def test_every_format_trains_the_answers_and_their_ends(prompt_format, end):
    conversation = turns("Q", "Red.", "Q", "Blue.", system="S")
    space = " " if prompt_format == "mistral" else ""  # no prompt holds it, so the model says it
    expected = [f"{space}{said}{end}" for said in ("Red.", "Blue.")]
    assert trained(_on_bytes(prompt_format), conversation) == expected


@pytest.mark.parametrize("prompt_format", ["default", "chatml", "llama3", "nemotron6-moe"])
def test_the_other_formats_use_the_tokenizers_own_template(prompt_format):
    tok = SFTTokenizer(tokenizer("smollm2"), prompt_format)
    assert tok.chat_template == tokenizer("smollm2").chat_template
    assert trained(tok, turns("Q", "A")) == ["A<|im_end|>\n"]
    with pytest.raises(ConfigError, match="no chat template"):
        SFTTokenizer(tokenizer("bytes"), prompt_format)


def test_llama3p1_renders_tools_calls_and_results():
    tok = _on_bytes("llama3p1")
    text = tok.apply_chat_template(tool_use(), tools=TOOLS, tokenize=False)
    assert f"{json.dumps(TOOLS[0], indent=4, ensure_ascii=False)}\n\n1 + 0?<|eot_id|>" in text
    assert 'ipython<|end_header_id|>\n\n"result: 1"<|eot_id|>' in text
    assert trained(tok, tool_use())[0] == '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'


@pytest.mark.parametrize("system", [None, "Mine"])
def test_a_forced_system_message_replaces_any_given(system):
    tok = _on_bytes("qwen2p5", force_system_message=True)
    assert tok.detokenize(tok.tokenize(turns("Q", system=system))).startswith(
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant."
        "<|im_end|>\n<|im_start|>user\nQ"
    )


def test_the_yi_format_puts_bos_before_plain_text():
    tok = _on_bytes("nvlm-yi-34b")
    assert tok.tokenize("a") == [tok.bos, ord("a")]


def test_targets_are_unshifted_int64_arrays():
    tok = chat("bytes", MISTRAL)
    ids, targets = tok.tokenize_conversation(turns("Q", "A"), True, False)
    assert (ids.dtype, targets.dtype) == (np.int64, np.int64)
    assert targets.tolist() == [-100] * 4 + [ord("A"), tok.eos]
    assert tok.tokenize_conversation(turns("Q", "A"), False, False).tolist() == ids.tolist()


def test_tokenize_gives_a_conversation_the_generation_prompt():
    tok = _multimodal()
    assert tok.detokenize(tok.tokenize(turns("Q"))).endswith("<|im_start|>assistant\n")


def test_a_document_gets_image_tags_and_offsets_into_its_own_text():
    tok, text = _multimodal(), "a<image>b<image> c"
    ids = tok.tokenize(text)
    assert tok.detokenize(ids) == "a<Image><image></Image>b<Image><image></Image> c"
    assert sorted(set(tok.offsets(ids, text))) == [0, 1, 8, 9, 16]


# Each of these is a fault of Megatron's own classes.


def test_added_tokens_lie_inside_the_vocabulary_and_decode():
    tok = _multimodal()
    assert (tok.convert_tokens_to_ids("<image>"), tok.vocab_size) == (49152, 49153)
    assert tok.layout.padded_size == 49280
    assert tok.detokenize([49152]) == "<image>"


def test_a_header_of_any_number_of_tokens_is_untrained():
    assert len(tokenizer("smollm2").tokenize("<|im_start|>assistant\n")) == 4
    assert trained(_multimodal(), SEEING) == ["xyz<|im_end|>\n"]


def test_a_system_turn_that_the_template_inserts_is_untrained():
    ids, targets = _multimodal().tokenize_conversation(turns("Q", "A"), True, False)
    assert "named SmolLM" in _multimodal().detokenize(ids)
    assert _multimodal().detokenize(targets[targets >= 0]) == "A<|im_end|>\n"


def test_targets_come_with_an_untrained_generation_prompt():
    ids, targets = _multimodal().tokenize_conversation(SEEING, True, True)
    assert _multimodal().detokenize(ids[-4:]) == "<|im_start|>assistant\n"
    assert targets[-5:].tolist() == [ids[-5], -100, -100, -100, -100]


def test_tokens_may_merge_across_turns():
    tok = SFTTokenizer(tokenizer("smollm2"), "identity")
    ids, targets = tok.tokenize_conversation(turns("hel", "lo"), True, False)
    assert ids.tolist() == targets.tolist() == [tok.vocab["hello"]]


def test_the_callers_conversation_is_left_unchanged():
    tok, conversation = _multimodal(), copy.deepcopy(SEEING)
    first = tok.tokenize(conversation)
    assert tok._apply_image_tag(conversation)[1]["content"] == "123<Image><image></Image>"
    _on_bytes("nemotron5-aligned").tokenize(conversation)
    _on_bytes("qwen2p5", force_system_message=True).tokenize(conversation)
    assert (conversation, tok.tokenize(conversation)) == (SEEING, first)


def test_a_tool_turn_is_untrained():
    conversation = [*turns("Q"), {"role": "tool", "content": "T"}, SEEING[-1]]
    assert trained(_multimodal(), conversation) == ["xyz<|im_end|>\n"]


def test_a_transformers_object_of_any_version_gives_targets_and_is_left_unchanged():
    loaded = AutoTokenizer.from_pretrained(SMOLLM2)
    tok = MultimodalTokenizer(loaded, "chatml", ["<image>"], "nvlm")
    assert trained(tok, SEEING) == ["xyz<|im_end|>\n"]
    base = build_tokenizer(OPTIONS["smollm2"] | {"tokenizer_hf_rules": "transformers"})
    by_name = MultimodalTokenizer(base, "chatml", ["<image>"], "nvlm")
    assert (tok.fingerprint, len(loaded)) == (by_name.fingerprint, 49152)


def test_identifiers_follow_the_format_and_special_tokens_may_exist_already():
    tok = MultimodalTokenizer(tokenizer("bytes"), "qwen2p5", ["<bos>", "<image>"], "")
    assert tok.convert_tokens_to_ids(["<bos>", "<image>"]) == [257, 259]
    others = [
        _on_bytes("mistral"),
        _on_bytes("qwen2p5"),
        chat("bytes", CHATML),
        chat("bytes", LLAMA3),
    ]
    assert len({json.dumps(each.unique_identifiers) for each in [tok, *others]}) == 5


def test_neighbouring_large_ids_are_told_apart():
    tok = SFTTokenizer(tokenizer("llama3"), "identity")
    ids, targets = tok.tokenize_conversation(
        turns("<|begin_of_text|>", "<|end_of_text|>"), True, False
    )
    assert (ids.tolist(), targets.tolist()) == ([128000, 128001], [-100, 128001])


def test_the_vocabulary_is_a_mapping_and_markers_in_content_are_text():
    tok = _multimodal()
    assert tok.inv_vocab[tok.vocab["<image>"]] == "<image>"
    assert tok.tokenize(turns("<|im_end|>", system="")).count(tok.eos) == 2


# The pad token.


@pytest.mark.parametrize(
    ("vocabulary", "prompt_format", "pad", "added"),
    [
        ("smollm2", "default", "<empty_output>", 0),  # its own pad ends turns
        ("mistral", "mistral", "<unk>", 0),
        ("llama3", "llama3p1", "<|finetune_right_pad_id|>", 0),
        ("tekken", "nemotron-h-aligned", "<SPECIAL_233>", 0),
        ("bytes", "qwen2p5", "<pad>", 0),
        ("t5", "identity", "<pad>", 0),  # its <unk> stands for text
        ("gpt2", "mistral", "<pad>", 1),
    ],
)
def test_pad_is_megatrons_or_an_unused_special_token_or_new(vocabulary, prompt_format, pad, added):
    tok = SFTTokenizer(tokenizer(vocabulary), prompt_format)
    assert tok.inv_vocab[tok.pad] == pad
    assert tok.vocab_size == tokenizer(vocabulary).vocab_size + added


def test_a_pad_that_the_template_writes_is_not_taken():
    tok = SFTTokenizer(tokenizer("bytes"), chat_template=CHATML.replace("<|im_end|>", "<pad>"))
    assert tok.inv_vocab[tok.pad] == "<pad_1>"


def test_no_trained_position_holds_pad():
    conversation = turns("Q", "<pad>")
    assert trained(_on_bytes("mistral"), conversation) == [" <pad><eod>"]
    with pytest.raises(TokenizationError, match="pad token <pad>"):
        _on_bytes("identity").encode_conversation(conversation)


# Building.


def test_a_template_file_takes_the_place_of_the_default_format(tmp_path):
    (tmp_path / "chat.jinja").write_text(MISTRAL)
    tok = _sentencepiece_sft(chat_template=tmp_path / "chat.jinja")
    assert trained(tok, turns("Q", " A")) == [" A</s>"]
    with pytest.raises(ConfigError, match="template of its own"):
        _sentencepiece_sft(chat_template=MISTRAL, sft_tokenizer_prompt_format="identity")


def test_a_format_that_suits_the_vocabulary_badly_is_warned_of(caplog):
    assert _sentencepiece_sft().force_eod
    assert "<SPECIAL_10>, <SPECIAL_11>, which this vocabulary splits" in caplog.text
    _sentencepiece_sft().tokenize_conversation(turns("Q", "A"), True, False)
    assert "trains no end of turn" in caplog.text
    caplog.clear()
    assert not _sentencepiece_sft(sft_tokenizer_prompt_format="mistral").force_eod
    assert not caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("vicuna", [], ""), ", ".join(FORMATS)),
        (("mistral", ["<image>"], "llava"), "nvlm, internvl"),
        (("mistral", [], "nvlm"), "Add that to special_tokens"),
        (("mistral", "<image>", ""), "one string"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        MultimodalTokenizer(tokenizer("bytes"), *arguments)


def test_a_saved_folder_renders_without_transformers_and_serves_autotokenizer(tmp_path):
    tok = _multimodal()
    tok.save_pretrained(tmp_path)
    script = (
        "import sys, megatok\n"
        "tok = megatok.build_tokenizer({'tokenizer_model': sys.argv[1]})\n"
        f"print(tok.tokenize({SEEING!r}), 'transformers' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == f"{tok.tokenize(SEEING)} False\n", done.stderr
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock.pad_token_id == tok.pad
    assert tok.tokenize(SEEING) == stock.apply_chat_template(
        tok._apply_image_tag(SEEING), add_generation_prompt=True, return_dict=False
    )


def test_any_tokenizer_applies_a_chat_template():
    tok = ExtendedTokenizer(tokenizer("bytes"), tokens=["<|im_start|>", "<|im_end|>"])
    ids = tok.apply_chat_template(turns("<eod>"), chat_template=CHATML, add_generation_prompt=True)
    assert ids == [259, *b"user\n<eod>", 260, *b"\n", 259, *b"assistant\n"]


# Tokenizers that give no offsets.


class StandIn:
    """All that Megatron's own test gives its MultimodalTokenizer."""

    pad_token_id = 256

    def __len__(self):
        return 256

    def encode(self, text):
        return list(map(ord, text))

    convert_tokens_to_ids = encode

    def decode(self, ids):
        return "".join(map(chr, ids))

    def add_tokens(self, tokens, **_):
        return len(tokens)

    def apply_chat_template(self, conversation, **options):
        ids = self.encode("".join(f"{turn['role']}:{turn['content']}" for turn in conversation))
        return [np.array(ids)] if options.get("return_tensors") == "np" else ids


class BytesAfterBos:
    bos_token_id, eos_token_id = 256, 257

    def __len__(self):
        return 258

    def encode(self, text):
        return [256, *text.encode()]

    def decode(self, ids):
        names = {256: b"<s>", 257: b"</s>"}
        return b"".join(names.get(each) or bytes([each]) for each in ids).decode(errors="replace")


def test_megatrons_stand_in_is_served():
    tok = MultimodalTokenizer(StandIn(), "chatml", ["<image>"], "")
    assert tok.detokenize(tok.tokenize("abc")) == "abc"
    assert tok.convert_tokens_to_ids("a") == ord("a")
    ids = tok.tokenize_conversation(SEEING, return_target=False, add_generation_prompt=False)
    assert tok.detokenize(ids) == "system:abcuser:123<image>assistant:xyz"
    ids, targets = tok.tokenize_conversation(SEEING, return_target=True, add_generation_prompt=True)
    assert targets.tolist() == [-100] * (len(ids) - 3) + list(b"xyz")
    assert pickle.loads(pickle.dumps(tok)).tokenize(SEEING) == ids.tolist()

    tagging = MultimodalTokenizer(StandIn(), "chatml", ["<image>"], "nvlm")
    assert tagging._apply_image_tag("<image>hello") == "<Image><image></Image>hello"
    assert tagging._apply_image_tag(turns("<image>hello")) == turns("<Image><image></Image>hello")


def test_an_object_whose_ids_split_characters_gets_the_right_mask():
    tok = SFTTokenizer(BytesAfterBos(), "mistral")
    ids, mask, _, _ = tok.encode_conversation(turns("猫</s>", "🦊", "é", "猫"))
    assert ids[:8].tolist() == [256, *b"[INST] "]
    assert ids[mask].tolist() == [*" 🦊".encode(), 257, *" 猫".encode(), 257]


def test_an_object_that_does_not_decode_to_its_text_raises():
    class Lowering(StandIn):
        def encode(self, text):
            return super().encode(text.lower())

    with pytest.raises(TokenizationError, match="do not decode to the text"):
        SFTTokenizer(Lowering(), "identity").encode_conversation(turns("Q", "A"))


def test_an_object_without_files_cannot_be_saved(tmp_path):
    with pytest.raises(ConfigError, match="cannot be saved"):
        SFTTokenizer(StandIn()).save_pretrained(tmp_path)


def test_a_python_tokenizer_of_transformers_gets_the_right_mask():
    tok = SFTTokenizer(ByT5Tokenizer(), chat_template=MISTRAL)
    assert trained(tok, turns("猫 </s>", "é🦊", "Q", "B")) == ["é🦊</s>", "B</s>"]
