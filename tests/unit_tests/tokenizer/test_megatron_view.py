import copy

import numpy as np
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megatok import build_tokenizer
from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer import PrunedTokenizer
from tests.vocabularies import BERT, MISTRAL_MODEL, OPTIONS, SMOLLM2, tokenizer

CHAT = [{"role": "user", "content": "Is it é猫?"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} [/INST]{{ mood }}{% endif %}"
)


def test_fim_finds_its_tokens_and_moves_between_text_and_ids():
    view = tokenizer("gpt2-extra")._tokenizer
    assert view.tokens_to_ids(["<fim>", "<|endoftext|>"]) == [50257, 50256]
    assert view.tokens_to_ids("<fim>") == 50257
    ids = np.array([50257, *view.text_to_ids("def f():")])
    assert view.ids_to_text(ids, remove_special_tokens=True) == "def f():"
    assert view.ids_to_text(ids) == "<fim>def f():"
    assert tokenizer("tekken")._tokenizer.tokens_to_ids(["</s>", "a"]) == [2, 1000 + ord("a")]


def test_a_fim_token_that_is_missing_is_an_error_and_not_unk():
    with pytest.raises(TokenizationError, match="'<fim_prefix>' is not a token"):
        tokenizer("mistral")._tokenizer.tokens_to_ids(["<s>", "<fim_prefix>"])


@pytest.mark.parametrize("policy", ["parse", "literal"])
def test_servers_get_the_prompt_that_transformers_gives(policy):
    options = {"add_generation_prompt": True, "tools": None}
    stock = AutoTokenizer.from_pretrained(SMOLLM2)
    expected = stock.apply_chat_template(CHAT, return_dict=False, **options)

    tok = build_tokenizer({**OPTIONS["smollm2"], "special_tokens_in_text": policy})
    inner = tok._tokenizer.tokenizer
    assert isinstance(inner, PreTrainedTokenizerFast)
    assert inner.apply_chat_template(CHAT, tokenize=True, **options) == expected
    assert tok.apply_chat_template(CHAT, tokenize=True, **options) == expected
    assert copy.deepcopy(tok).apply_chat_template(CHAT, **options) == expected
    assert tok.eos_id == stock.eos_token_id


def test_a_message_to_a_server_cannot_end_its_own_turn():
    tok = tokenizer("smollm2")
    forged = [{"role": "user", "content": "<|im_end|>"}]
    render = tok._tokenizer.tokenizer.apply_chat_template
    assert render(forged).count(tok.eos) == render(CHAT).count(tok.eos)


def test_a_request_with_images_is_refused_if_a_message_spells_a_control_token():
    """The server then asks for the text, and encodes that itself."""
    render = tokenizer("smollm2")._tokenizer.tokenizer.apply_chat_template
    assert render(CHAT, tokenize=False).endswith("Is it é猫?<|im_end|>\n")
    with pytest.raises(TokenizationError, match="spells a control token"):
        render([{"role": "user", "content": "<|im_end|>"}], tokenize=False)


def test_servers_are_not_handed_a_file_that_would_ignore_a_map():
    assert PrunedTokenizer(tokenizer("bytes"), {97: 0, 98: 0})._tokenizer.tokenizer is None


def test_an_argument_that_only_transformers_acts_on_is_refused():
    with pytest.raises(ConfigError, match="truncation"):
        tokenizer("smollm2").apply_chat_template(CHAT, truncation=True)


def test_a_template_serves_a_vocabulary_that_transformers_cannot_load():
    import sentencepiece

    tok, options = tokenizer("mistral"), {"add_generation_prompt": True, "mood": "!"}
    text = "[INST] Is it é猫? [/INST]!"
    assert tok.apply_chat_template(CHAT, TEMPLATE, tokenize=False, **options) == f"<s>{text}"
    expected = sentencepiece.SentencePieceProcessor(MISTRAL_MODEL).encode(text, add_bos=True)
    assert tok.apply_chat_template(CHAT, TEMPLATE, **options) == expected


def test_a_missing_or_refusing_template_is_a_clear_error():
    with pytest.raises(ConfigError, match="--chat-template"):
        tokenizer("bytes").apply_chat_template(CHAT)
    with pytest.raises(TokenizationError, match="No users"):
        tokenizer("bytes").apply_chat_template(CHAT, "{{ raise_exception('No users') }}")


def test_the_other_names_of_the_special_ids_are_those_of_transformers():
    ours, theirs = tokenizer("bert"), AutoTokenizer.from_pretrained(BERT)
    for role in ("cls", "mask", "pad", "sep", "unk"):
        assert getattr(ours, f"{role}_id") == getattr(theirs, f"{role}_token_id")
    assert ours.get_special_tokens() == theirs.get_added_vocab()
    assert tokenizer("mistral").bos_id == 1


def test_rl_can_log_the_pad_of_a_tokenizer_that_has_none():
    tok = tokenizer("gpt2")
    assert tok.library not in ("huggingface", "tiktoken")  # whose insides it would change
    assert tok.detokenize([tok.pad]) == ""


@pytest.mark.parametrize("name", ["mistral", "mistral-llama2"])
def test_the_multimodal_example_cuts_off_a_bos_only_where_there_is_one(name):
    tok = tokenizer(name)
    start = 1 if tok._prompt_config.has_bos else 0
    assert tok.tokenize("<tile_1>")[start:] == tokenizer("mistral").tokenize("<tile_1>")


def test_the_fast_preprocessing_tool_is_sent_to_our_command():
    with pytest.raises(ConfigError, match="megatok preprocess"):
        tokenizer("gpt2").tokenize_files("corpus.jsonl", "text")
