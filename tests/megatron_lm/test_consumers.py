"""The newest Megatron's FIM dataset and inference server, with our tokenizer and with its own."""

import copy
from pathlib import Path

import pytest
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_fim_dataset import GPTFIMDataset, GPTFIMDatasetConfig
from megatron.core.inference.text_generation_server.dynamic_text_gen_server import (
    incremental_detokenizer,
)
from megatron.core.inference.text_generation_server.dynamic_text_gen_server.endpoints import (
    chat_completions,
)
from megatron.core.tokenizers import MegatronTokenizer

from megatok import build_tokenizer
from megatok.data import preprocess

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"
FIM = {part: f"<fim_{part}>" for part in ("prefix", "middle", "suffix", "pad")}
CHAT = [{"role": "user", "content": "Is it é猫?"}]


@pytest.fixture(scope="module")
def ours():
    options = {"tokenizer_type": "HuggingFaceTokenizer", "megatron_compat": "core"}
    return build_tokenizer(
        {**options, "tokenizer_model": SMOLLM2, "special_tokens": [*FIM.values()]}
    )


@pytest.fixture(scope="module")
def stock():
    return MegatronTokenizer.from_pretrained(
        SMOLLM2,
        {"library": "huggingface"},
        additional_special_tokens=[*FIM.values()],
        include_special_tokens=True,
    )


def test_fim_samples_are_the_stock_tokenizers(ours, stock, tmp_path):
    summary = preprocess([CORPUS], tmp_path / "data", ours, append_eod=True, workers=1)

    def samples(tokenizer):
        config = GPTFIMDatasetConfig(
            tokenizer=tokenizer,
            blend=([str(summary.prefixes[0])], None),
            split="1,0,0",
            random_seed=1,
            sequence_length=64,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            fim_rate=1.0,
            fim_spm_rate=0.5,
            fim_extra_tokens={**FIM, "eod": "<|im_end|>"},
        )
        builder = BlendedMegatronDatasetBuilder(GPTFIMDataset, [20, 0, 0], lambda: True, config)
        train = builder.build()[0]
        return [train[index]["tokens"].tolist() for index in range(20)]

    found = samples(ours)
    assert found == samples(stock)
    assert all(ours.token_id("<fim_middle>") in sample for sample in found)


def chat_prompt(tokenizer):
    renderer = chat_completions._chat_tokenizer(copy.deepcopy(tokenizer))
    assert chat_completions._has_chat_template(renderer, {})
    return chat_completions._tokenize_chat_template_sync(renderer, CHAT, [], None, None, {})


def test_the_chat_endpoint_builds_the_stock_prompt(ours, stock):
    assert chat_prompt(ours) == chat_prompt(stock)
    assert chat_completions._eos_token_ids(ours) == chat_completions._eos_token_ids(stock)


def test_the_chat_endpoint_uses_the_template_of_any_type():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    tok = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer", "chat_template": template})
    assert chat_prompt(tok) == list("user: Is it é猫?".encode())


def test_streaming_gives_whole_characters(ours):
    stream = incremental_detokenizer.HuggingFaceFastIncrementalDetokenizer(ours, ours.tokenize("A"))
    pieces = [stream.update([each]) for each in [*ours.tokenize(" cat is 猫"), ours.eod]]
    assert "".join(pieces) == " cat is 猫"
