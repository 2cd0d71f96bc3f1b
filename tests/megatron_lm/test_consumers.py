"""The newest Megatron's FIM dataset and inference server, with our tokenizer and with its own."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_fim_dataset import GPTFIMDataset, GPTFIMDatasetConfig
from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine
from megatron.core.inference.inference_request import DynamicInferenceRequest
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from megatron.core.inference.text_generation_server.dynamic_text_gen_server import (
    incremental_detokenizer,
)
from megatron.core.inference.text_generation_server.dynamic_text_gen_server.endpoints import (
    chat_completions,
)
from megatron.core.tokenizers import MegatronTokenizer

from megatok import build_tokenizer
from megatok.data import preprocess
from megatok.tokenizer import SFTTokenizer
from megatok.tools.megatron import stopping
from tests.launched_data import Launched, by_stock, gpt_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"
FIM = {part: f"<fim_{part}>" for part in ("prefix", "middle", "suffix", "pad")}
CHAT = [{"role": "user", "content": "Is it é猫?"}]


@pytest.fixture(scope="module")
def ours():
    options = {"tokenizer_type": "HuggingFaceTokenizer", "megatron_compat": "core"}
    options["tokenizer_hf_rules"] = "transformers"  # as the stock tokenizer splits text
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


def test_fim_on_a_folder_finds_the_datas_eod_resumes_and_can_be_traced(ours, tmp_path, run):
    options = {"tokenizer": ours, "append_eod": True, "workers": 1}
    [whole] = preprocess([CORPUS], tmp_path / "whole", **options).prefixes
    preprocess([CORPUS], output_dir=tmp_path / "cut", part_bytes=900, **options)
    assert ours.token_id("<|endoftext|>") != ours.eod

    def config(path, eod):
        fim = {"fim_rate": 1.0, "fim_spm_rate": 0.5, "fim_extra_tokens": {**FIM, "eod": eod}}
        cache = tmp_path / "cache"
        return gpt_config(path, kind=GPTFIMDatasetConfig, tokenizer=ours, cache=cache, **fim)

    stock, expected = by_stock(config(whole, "<|im_end|>"), kind=GPTFIMDataset)[0], []
    for number in range(len(stock)):
        stock.np_rng = np.random.RandomState(np.random.PCG64([7, 0, number]))
        expected.append(stock[number]["tokens"].tolist())
    job = Launched(config(tmp_path / "cut", "<|endoftext|>"), kind=GPTFIMDataset).with_loaders()
    for first in (20, 0):  # a resumed job starts in the middle
        found = [job.train[number]["tokens"].tolist() for number in range(first, len(stock))]
        assert found == expected[first:]
    traced = json.loads(run("trace", tmp_path / "cache", "--samples", 3, "--json"))
    documents = job.train._query_document_sample_shuffle_indices(3)[1]
    assert [each["document"] for each in traced["documents"]] == documents.tolist()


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


# A call ends with another token than an answer, and neither is the vocabulary's eod.
TWO_ENDS = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<call>' if m.tool_calls else '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


@pytest.fixture
def two_ends():
    base = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
    return SFTTokenizer(base, chat_template=TWO_ENDS, special_tokens=["<turn>", "<end>", "<call>"])


@pytest.fixture
def engine(two_ends, monkeypatch):
    """With our hooks, and a controller whose constructor runs up to where it needs a GPU."""

    def constructor(self, inference_wrapped_model, tokenizer):
        with pytest.raises(NotImplementedError):
            real(self, inference_wrapped_model, tokenizer)

    real = TextGenerationController.__init__
    monkeypatch.setattr(torch.cuda, "current_device", MagicMock(side_effect=NotImplementedError))
    monkeypatch.setattr(TextGenerationController, "__init__", constructor)
    for owner, name in (
        (TextGenerationController, "update_generation_status"),
        (DynamicInferenceEngine, "_check_stop_words_for_request_post_append"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(stopping, "_install", stopping._install.__wrapped__)
    stopping.install_for(two_ends)
    model = SimpleNamespace(config=MagicMock(pipeline_model_parallel_size=1), vocab_size=384)
    model.decoder = None
    context = SimpleNamespace(config=MagicMock(num_speculative_tokens=0))
    wrapper = SimpleNamespace(model=model, inference_context=context)
    engine = object.__new__(DynamicInferenceEngine)
    engine.controller = TextGenerationController(wrapper, two_ends)
    engine.num_speculative_tokens = 0
    return engine


def test_both_engines_stop_on_every_trained_end(two_ends, engine):
    controller = engine.controller
    end, call, turn = map(two_ends.token_id, ("<end>", "<call>", "<turn>"))
    assert (controller.tokenizer.eod, two_ends.eod) == (end, 256)
    assert controller.extra_eos_token_id_tensor.tolist() == [end, call]  # each step looks in it
    started = torch.ones(3, dtype=torch.bool)
    for last, stops in ((end, {end, call}), (-1, set())):  # -1 is ignore_eos
        step = torch.tensor([[end], [call], [turn]]), started, 0, ~started, torch.zeros(3)
        is_done, _ = controller.update_generation_status(*step, last)
        assert is_done.tolist() == [each in stops for each in (end, call, turn)]

        request = DynamicInferenceRequest(
            request_id=0,
            prompt_tokens=torch.tensor([turn]),
            sampling_params=SamplingParams(termination_id=last),
            generated_tokens=[65, call],
        )
        assert engine._terminating_token_ids(request) == stops
        engine._check_stop_words_for_request_post_append(request, record=None, num_new_tokens=1)
        assert request.generated_tokens == [65, call]  # as a stop word it would be cut off


def test_the_chat_endpoint_finds_where_the_previous_turn_ended(two_ends):
    asked = two_ends.tokenize([*CHAT, {"role": "assistant", "content": "No."}, *CHAT])
    before = two_ends.encode_conversation([*CHAT, {"role": "assistant", "content": "No."}]).ids
    ends = chat_completions._eos_token_ids(two_ends)
    rest = chat_completions._suffix_tokens_after_prefix(ends, before.tolist(), asked)
    assert rest == [two_ends.token_id("<end>"), *two_ends.tokenize(CHAT)]
