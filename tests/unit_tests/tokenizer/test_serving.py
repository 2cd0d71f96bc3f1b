"""What is served is what was trained: prompts, stop tokens, saved folders and rollouts."""

import json
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatok import build_tokenizer
from megatok.data import ConversationSamples
from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer, SymbolicTokenizer
from megatok.tokenizer.chat.serving import template_digest
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.templates.encoder import PROMPT_SPLIT_OTHERWISE
from megatok.tokenizer.templates.prompt_formats import FORMATS
from megatok.tools.megatron import stopping
from tests.chat_templates import (
    CHATML,
    MARKERS,
    MISTRAL,
    REASONING,
    TOOLS,
    chat,
    rendered_by_transformers,
    samples_of,
    tool_use,
    trl_chat,
    turns,
)
from tests.vocabularies import package_file, tokenizer

WORDS = st.lists(st.sampled_from(["Oban", "tide", "猫", "42", "é."]), min_size=1, max_size=3)
TEXTS = WORDS.map(" ".join)


def _stock(tok, folder):
    tok.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def _served(stock, conversation, **options):
    options = {"add_generation_prompt": True, "return_dict": False, **options}
    return stock.apply_chat_template(conversation, **options)


def _hold_to_the_law(tok, stock, conversation):
    kind = ConversationSamples(last_turn_only=True, append_eod=tok.prompt_format == "identity")
    ((ids, mask, *_),) = samples_of(kind, tok, {"messages": conversation}).samples
    before = ids[: mask.argmax()].tolist()
    assert _served(stock, conversation[:-1]) == tok.tokenize(conversation[:-1]) == before
    said = [each for each in ids[mask].tolist() if tok.detokenize([each]).strip()]
    assert said[-1] == stock.eos_token_id == tok.stop_ids[0]
    assert [template_digest(stock.chat_template)] == tok.template_digests  # no trainer refuses it


@pytest.fixture(scope="module", params=FORMATS)
def saved(request, tmp_path_factory):
    prompt_format = FORMATS[request.param]
    markers = prompt_format.markers if prompt_format.template else MARKERS[CHATML]
    base = ExtendedTokenizer(tokenizer("bytes"), tokens=markers, parse_special=False)
    if prompt_format.adds_bos:
        base.prefix = (base.bos,)
    template = None if prompt_format.template else CHATML
    tok = SFTTokenizer(base, request.param, chat_template=template)
    return tok, _stock(tok, tmp_path_factory.mktemp("saved"))


@given(texts=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=2))
def test_every_format_serves_the_prompt_and_the_stop_that_it_trains(saved, texts):
    _hold_to_the_law(*saved, turns(*(text for pair in texts for text in pair)))


def test_an_end_of_turn_that_the_vocabulary_splits_is_followed_by_a_trained_eod(tmp_path):
    tok = SFTTokenizer(tokenizer("gpt2"), "qwen2p0")
    assert tok.stop_ids == [50256]
    _hold_to_the_law(tok, _stock(tok, tmp_path), turns("Q", "A"))


@pytest.mark.parametrize(("header_end", "counted"), [("\\n", 0), ("\\n\\n", 2)])
def test_answers_are_counted_that_change_the_last_token_of_their_prompt(header_end, counted):
    template = (
        "{% for m in messages %}{{ m.role + 'END' + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistantEND' }}{% endif %}"
    )
    tok = SFTTokenizer(tokenizer("gpt2"), chat_template=template.replace("END", header_end))
    conversation = turns("Q", "Red.", "R", "Blue.")
    served = tok.tokenize(conversation[:1])
    for split_turns in (False, True):
        kind = ConversationSamples(split_turns=split_turns)
        made = samples_of(kind, tok, {"messages": conversation})
        assert (made.samples[0].ids[: len(served)].tolist() != served) == bool(counted)
        assert made.notes[PROMPT_SPLIT_OTHERWISE] == counted


def test_a_vocabulary_that_spells_no_words_takes_conversations():
    numbers = build_tokenizer({"tokenizer_type": "NullTokenizer", "vocab_size": 100})
    for base, question, answer in ((numbers, "1 ", "2"), (SymbolicTokenizer(), "V1 ", "V2")):
        ids, mask, *_ = SFTTokenizer(base, "identity").encode_conversation(turns(question, answer))
        assert (ids.tolist(), mask.tolist()) == (base.tokenize(question + answer), [False, True])


def _mistral(version):
    model = package_file("mistral_common", f"data/{version}")
    base = build_tokenizer(
        {"tokenizer_type": "GPTSentencePieceTokenizer", "tokenizer_model": model}
    )
    return model, SFTTokenizer(base, "mistral")


def test_mistrals_model_file_gives_the_ids_of_mistral_common(tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    model, tok = _mistral("mistral_instruct_tokenizer_240323.model.v3")
    conversation = turns("Which port?", "Oban.", "And then?", "Mull.")
    request = ChatCompletionRequest(messages=conversation[:-1])
    expected = MistralTokenizer.from_file(model).encode_chat_completion(request).tokens
    assert tok.tokenize(conversation[:-1]) == expected
    ids, mask, *_ = tok.encode_conversation(conversation)
    assert ids[mask].tolist() == [
        each for said in ("Oban.", "Mull.") for each in (*tok.tokenize(said), tok.eos)
    ]
    rollout = tok.rollout(conversation[:1])
    rollout.add_sampled([*tok.tokenize("Oban."), tok.eos])
    rollout.add_messages(conversation[2:3])
    assert rollout.ids == expected


def test_a_template_that_would_double_sentencepieces_space_is_refused():
    base = _mistral("mistral_instruct_tokenizer_240323.model.v3")[1].base
    ConversationSamples().check(SFTTokenizer(base, chat_template=MISTRAL))
    spaced = SFTTokenizer(base, chat_template=MISTRAL.replace("'[INST]'", "'[INST] '"))
    with pytest.raises(ConfigError, match="format mistral"):
        ConversationSamples().check(spaced)


def test_the_date_the_old_eos_and_a_forced_system_turn_are_served_as_trained(tmp_path):
    dated = chat("bytes", CHATML).chat_template.join(
        ['{{ strftime_now("%d %B %Y") ~ eos_token }}', ""]
    )
    tok = SFTTokenizer(tokenizer("bytes"), chat_template=dated, special_tokens=MARKERS[CHATML])
    _hold_to_the_law(tok, _stock(tok, tmp_path / "dated"), turns("Q", "A"))
    assert tok.detokenize(tok.tokenize(turns("Q"))).startswith("01 January 2025<eod>")
    forced = MultimodalTokenizer(tokenizer("bytes"), "qwen2p5", MARKERS[CHATML], "", True)
    stock = _stock(forced, tmp_path / "forced")
    for system in (None, "Mine"):
        _hold_to_the_law(forced, stock, turns("Q", "A", system=system))


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generate_stops_on_every_trained_end(has_generation_config, tmp_path):
    tok = trl_chat("gptoss")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=tok.vocab_size, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    if not has_generation_config:
        (tmp_path / "generation_config.json").unlink()
    tok.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, length in (("<|return|>", 1), ("<|call|>", 1), ("<|end|>", 3)):
        bias = [[[tok.token_id(name)], 99.0]]
        generated = model.generate(torch.tensor([[7]]), max_new_tokens=3, sequence_bias=bias)
        assert generated[0, 1:].tolist() == [tok.token_id(name)] * length
    assert json.loads((tmp_path / "generation_config.json").read_text())["bos_token_id"] == 1
    assert build_tokenizer({"tokenizer_model": tmp_path}).fingerprint == tok.fingerprint


@pytest.mark.parametrize("given_as", ["processing_class", "data_collator"])
def test_what_trainer_saves_stops_on_every_trained_end(given_as, tmp_path):
    tok = trl_chat("gptoss")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=tok.vocab_size, num_hidden_layers=1, **sizes)
    theirs = pickle.loads(pickle.dumps(tok.to_huggingface()))
    given = (
        theirs if given_as == "processing_class" else transformers.DataCollatorForSeq2Seq(theirs)
    )
    options = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, options, **{given_as: given}).save_model()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, length in (("<|return|>", 1), ("<|call|>", 1), ("<|end|>", 3)):
        bias = [[[tok.token_id(name)], 99.0]]
        generated = model.generate(torch.tensor([[7]]), max_new_tokens=3, sequence_bias=bias)
        assert generated[0, 1:].tolist() == [tok.token_id(name)] * length
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert _served(stock, turns("Q")) == tok.tokenize(turns("Q"))


@pytest.mark.parametrize(
    ("name", "prompt_format", "pad"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "qwen2p0", "<empty_output>"),
        ("openai-community/gpt2", "mistral", "<|endoftext|>"),
    ],
)
def test_transformers_gets_no_pad_that_the_model_has_no_row_for(name, prompt_format, pad, tmp_path):
    tok = SFTTokenizer(name, prompt_format)
    rows = tok.base.vocab_size
    assert tok.pad == rows  # Megatron's
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=rows, num_hidden_layers=1, **sizes)
    model, chats = transformers.LlamaForCausalLM(config), [turns("Q"), turns("What is <pad>?")]
    for stock in (_stock(tok, tmp_path), tok.to_huggingface()):
        assert (len(stock), stock.pad_token) == (rows, pad)
        assert _served(stock, chats) == [tok.tokenize(each) for each in chats]
        batch = _served(stock, chats, padding=True, return_dict=True, return_tensors="pt")
        assert len(model.generate(**batch, max_new_tokens=1)) == 2
    assert build_tokenizer({"tokenizer_model": tmp_path}).fingerprint == tok.fingerprint


@pytest.mark.parametrize(
    "options",
    [
        {"pad_token": "[PAD]"},
        {"special_tokens": ["<tool>"]},
        {"special_tokens": ["<pad>"], "pad_token": "<pad>"},
    ],
)
def test_transformers_gets_the_new_pad_if_tokens_were_asked_for(options):
    tok = SFTTokenizer(tokenizer("gpt2"), "mistral", **options)
    stock = tok.to_huggingface()
    assert (len(stock), stock.pad_token_id) == (tok.vocab_size, tok.pad)


def test_an_adapters_folder_holds_the_stops_for_generate(tmp_path):
    import peft

    tok = trl_chat("gptoss")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=tok.vocab_size, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    tok.save_pretrained(tmp_path)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert stops.eos_token_id == [tok.token_id("<|return|>"), tok.token_id("<|call|>")]
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert loader.from_pretrained(tmp_path).generation_config.eos_token_id == 2  # the base's
        model = loader.from_pretrained(tmp_path, generation_config=stops)
        bias = [[[stops.eos_token_id[1]], 99.0]]
        assert (
            model.generate(torch.tensor([[7]]), max_new_tokens=3, sequence_bias=bias).numel() == 2
        )
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.generation_config.eos_token_id == stops.eos_token_id


def test_megatrons_servers_stop_on_every_trained_end(monkeypatch):
    from megatron.core.inference.engines.dynamic_engine import DynamicInferenceEngine as Engine
    from megatron.core.inference.text_generation_controllers.text_generation_controller import (
        TextGenerationController as Controller,
    )

    def constructor(self, inference_wrapped_model, tokenizer):  # the real one needs a GPU
        self.tokenizer = tokenizer

    check = "_check_stop_words_for_request_post_append"
    monkeypatch.setattr(Controller, "__init__", constructor)
    monkeypatch.setattr(Controller, "update_generation_status", Controller.update_generation_status)
    monkeypatch.setattr(Engine, check, getattr(Engine, check))
    monkeypatch.setattr(stopping, "_install", stopping._install.__wrapped__)
    tok = trl_chat("gptoss")
    stopping.install_for(tok)
    controller = Controller(None, tok)
    sampled = [tok.token_id(name) for name in ("<|return|>", "<|call|>", "<|end|>")]
    assert (controller.tokenizer.eod, tok.eod) == (sampled[0], tokenizer("bytes").eod)

    started = torch.ones(3, dtype=torch.bool)
    for end, expected in ((None, [True, True, False]), (-1, [False] * 3)):
        arguments = torch.tensor(sampled)[:, None], started, 0, ~started, torch.zeros(3)
        assert controller.update_generation_status(*arguments, end)[0].tolist() == expected
    engine, options = (
        SimpleNamespace(controller=controller),
        SimpleNamespace(termination_id=sampled[0]),
    )
    for token_id, stops in zip(sampled[1:], (True, False), strict=True):
        request = SimpleNamespace(
            sampling_params=options, stop_word_ids=None, generated_tokens=[token_id]
        )
        assert getattr(Engine, check)(engine, request) == stops


def test_an_engine_that_trims_stop_words_keeps_a_trained_end():
    def trimming(engine, request):  # as Megatron-LM's at d98e8a64
        has_stopped = request.generated_tokens[-1:] in (request.stop_word_ids or ())
        trims = has_stopped and not request.sampling_params.detokenize_stop_sequence
        request.generated_tokens = request.generated_tokens[: -1 if trims else None]
        return has_stopped, int(trims)

    ends = SimpleNamespace(eod=8, stop_ids=[8, 9])
    engine = SimpleNamespace(controller=SimpleNamespace(tokenizer=ends))
    options = SimpleNamespace(termination_id=8, detokenize_stop_sequence=False)
    for last, result, kept in (
        (9, (True, 0), [1, 9]),
        (5, (True, 1), [1]),
        (2, (False, 0), [1, 2]),
    ):
        request = SimpleNamespace(
            sampling_params=options, stop_word_ids=[[5]], generated_tokens=[1, last]
        )
        assert stopping._dynamic_step(trimming, engine, request) == result
        assert (request.generated_tokens, request.stop_word_ids) == (kept, [[5]])


def test_a_prompt_takes_tools_and_options_and_may_continue_a_turn():
    tok = chat("bytes", REASONING)
    options = {"enable_thinking": False}
    ids = tok.tokenize(tool_use("")[:3], tools=TOOLS, template_options=options)
    assert tok.detokenize(ids) == rendered_by_transformers(
        tok, REASONING, tool_use("")[:3], tools=TOOLS, add_generation_prompt=True, **options
    )
    for name in ("qwen3", "llama3"):  # the second trims
        tok, begun = trl_chat(name), turns("Q", "It is ")
        ids = tok.tokenize(begun, continue_final_message=True)
        assert ids == tok.apply_chat_template(begun, continue_final_message=True)
        assert tok.detokenize(ids) == rendered_by_transformers(
            tok, tok.chat_template, begun, continue_final_message=True
        )


# Rollouts.


@given(steps=st.lists(st.tuples(st.lists(st.integers(0, 260), min_size=1), TEXTS), max_size=4))
def test_a_rollout_keeps_any_sampled_ids_and_masks_only_them(steps):
    tok = chat("bytes", CHATML)
    rollout, end = tok.rollout(turns("Q")), tok.token_id("<|im_end|>")
    for sampled, text in steps:
        before = list(rollout.ids)
        spelled = "".join(map(chr, sampled))
        if re.search(rf"[{chr(end)}{chr(tok.eod)}]([^\t-\r\x1c- ])\1*\Z", spelled):
            with pytest.raises(TokenizationError, match="filled up"):
                rollout.add_sampled(sampled)
            return
        rollout.add_sampled(np.array(sampled))
        rollout.add_messages(turns(f"{text}<|im_end|>"))
        assert rollout.ids[: len(before) + len(sampled)] == before + sampled
        added = rollout.ids[len(before) + len(sampled) :]
        asked = tok.tokenize(turns(f"{text}<|im_end|>"))
        assert added[-len(asked) :] == asked
        assert asked.count(end) == 1
        assert end in sampled + added[: -len(asked)]
    said = [each for sampled, _ in steps for each in sampled]
    assert np.array(rollout.ids)[rollout.mask].tolist() == said


def test_a_rollout_keeps_the_reasoning_and_the_split_that_a_model_sampled():
    tok = SFTTokenizer(tokenizer("smollm2"), chat_template=REASONING)
    pieces = ["<think>", "W", "hy</think>", "Ob", "an", "<|im_end|>", "\n"]
    sampled = [each for piece in pieces for each in tok.tokenize(piece)]
    rollout = tok.rollout(turns("Q"))
    rollout.add_sampled(sampled)
    rollout.add_messages(turns("R"))
    assert rollout.ids == tok.tokenize(turns("Q")) + sampled + tok.tokenize(turns("R"))


def test_a_template_that_numbers_its_turns_counts_on_in_a_rollout():
    numbered = CHATML.replace(
        "m.content", "(loop.index ~ '. ' if m.role == 'user' else '') + m.content"
    )
    tok = SFTTokenizer(tokenizer("bytes"), chat_template=numbered, special_tokens=MARKERS[CHATML])
    conversation = turns(*"QARBSCT")
    rollout = tok.rollout(conversation[:3])
    for answer in (3, 5):
        rollout.add_sampled([*conversation[answer]["content"].encode(), *tok.stop_ids])
        rollout.add_messages([conversation[answer + 1]])
    assert "7. T" in tok.detokenize(rollout.ids)
    assert rollout.ids == tok.tokenize(conversation)


def test_a_rollout_refuses_what_it_cannot_append():
    tok = trl_chat("gptoss")
    rollout = tok.rollout(turns("Q"), tools=TOOLS)
    with pytest.raises(TokenizationError, match="add_sampled first"):
        rollout.add_messages(turns("R"))
    with pytest.raises(TokenizationError, match="from -100"):
        rollout.add_sampled([-100])
    rollout.add_sampled(tok.tokenize("no tool"))
    before = rollout.record()
    with pytest.raises(TokenizationError, match="Give each result a name"):
        rollout.add_messages([{"role": "tool", "content": "1"}])
    assert rollout.record() == before


def test_a_rollout_refuses_the_prompt_and_the_padding_that_generate_returns():
    tok = chat("bytes", CHATML)
    rollout, (end,) = tok.rollout(turns("Q")), tok.stop_ids
    prompt, said = list(rollout.ids), [*b"A", end]
    for filler in (tok.pad, end, tok.eod, 0, prompt[0]):
        for count in (1, 3):
            with pytest.raises(TokenizationError, match=f"filled up with the id {filler}"):
                rollout.add_sampled(said + [filler] * count)
        for count in (0, 3):
            with pytest.raises(TokenizationError, match="only the new ids"):
                rollout.add_sampled([filler] * count + prompt + said)
    assert rollout.ids == prompt
    echoing = SFTTokenizer(tokenizer("bytes"), "identity").rollout(turns("ha"))
    echoing.add_sampled(list(b"haha"))
    assert echoing.ids == list(b"hahaha")
