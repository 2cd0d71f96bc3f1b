"""Real vocabularies for the tests, from the Hub and from their makers' packages."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from megatok import build_tokenizer
from megatok.io.files import cache_folder, write_atomically

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
BERT = "google-bert/bert-base-uncased"


def package_file(package, name):
    return str(Path(find_spec(package).origin).parent / name)


MISTRAL_MODEL = package_file("mistral_common", "data/tokenizer.model.v1")
TEKKEN = package_file("mistral_common", "data/tekken_240718.json")
LLAMA3_RANKS = package_file("llama_models", "llama3/tokenizer.model")
LLAMA3_SPECIALS = [
    f"<|{name}|>"
    for name in (
        "begin_of_text",
        "end_of_text",
        "reserved_special_token_0",
        "reserved_special_token_1",
        "finetune_right_pad_id",
        "step_id",
        "start_header_id",
        "end_header_id",
        "eom_id",
        "eot_id",
        "python_tag",
    )
]


def _type(name, **options):
    return {"tokenizer_type": name, "megatron_compat": "legacy", **options}


CORE = {"megatron_compat": "core"}
_GPT2_FILES = {"vocab_file": f"{GPT2}/vocab.json", "merge_file": f"{GPT2}/merges.txt"}
OPTIONS = {
    "bytes": _type("ByteLevelTokenizer"),
    "null": _type("NullTokenizer", vocab_size=1000),
    "null-multimodal": _type("NullMultimodalTokenizer", vocab_size=1000),
    "gpt2": _type("HuggingFaceTokenizer", tokenizer_model=GPT2),
    "smollm2": _type("HuggingFaceTokenizer", tokenizer_model=SMOLLM2),
    "t5": _type("HuggingFaceTokenizer", tokenizer_model=T5),
    "xlmr": _type("HuggingFaceTokenizer", tokenizer_model=XLMR),
    "bert": _type("HuggingFaceTokenizer", tokenizer_model=BERT),
    "gpt2-files": _type("GPT2BPETokenizer", **_GPT2_FILES),
    "gpt2-extra": _type("GPT2BPETokenizer", **_GPT2_FILES, special_tokens=["<fim>"], **CORE),
    "bert-files": _type("BertWordPieceLowerCase", vocab_file=BERT, vocab_extra_ids=3),
    "bert-cased-core": _type("BertWordPieceCase", vocab_file=BERT, **CORE),
    "mistral": _type("GPTSentencePieceTokenizer", tokenizer_model=MISTRAL_MODEL),
    "mistral-llama2": _type("Llama2Tokenizer", tokenizer_model=MISTRAL_MODEL),
    "mistral-specials": _type("SentencePieceTokenizer", tokenizer_model=MISTRAL_MODEL),
    "t5-sentencepiece": _type(
        "SentencePieceTokenizer", tokenizer_model=f"{T5}/spiece.model", vocab_extra_ids=2
    ),
    "tekken": _type("TikTokenizer", tokenizer_model=TEKKEN),
    "tekken-v1-core": _type(
        "TikTokenizer", tokenizer_model=TEKKEN, tiktoken_pattern="v1", vocab_size=32768, **CORE
    ),
    "llama3": _type(
        "TikTokenizer",
        tokenizer_model=LLAMA3_RANKS,
        tiktoken_pattern="llama3",
        tiktoken_num_special_tokens=256,
        tiktoken_special_tokens=LLAMA3_SPECIALS,
    ),
}
OVER_BYTES = {"base_tokenizer_type": "ByteLevelTokenizer"}
TURNS = {"special_tokens": ["<|im_start|>", "<|im_end|>"]}
SFT = {"tokenizer_type": "SFTTokenizer", "sft_tokenizer_prompt_format": "qwen2p0", **OVER_BYTES}
MOTION = {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 4, **OVER_BYTES}


@cache
def tokenizer(name):
    """The tokenizer of a row of OPTIONS, built once. Tests must leave it unchanged."""
    return build_tokenizer(OPTIONS[name])


@cache
def tekken_list():
    """Tekken's vocabulary as the JSON list that Megatron reads."""
    path = cache_folder() / "tests" / "tekken_240718_vocab.json"
    if not path.exists():
        with write_atomically(path) as file:
            file.write(json.dumps(json.loads(Path(TEKKEN).read_text())["vocab"]).encode())
    return str(path)
