"""Templates as their makers meant them: named ones, their own code, their ends and their images."""

import pickle

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from megatok import build_tokenizer
from megatok.errors import TokenizationError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.chat_templates import (
    CALL,
    CHATML,
    REASONING,
    TOOLS,
    rendered_by_transformers,
    tool_use,
    trained,
    trl_chat,
    trl_template,
    turns,
    with_its_tags,
)
from tests.vocabularies import SMOLLM2, tokenizer

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def _text(text):
    return {"type": "text", "text": text}


def _rendered(tok, conversation, **options):
    return tok.detokenize(tok.encode_conversation(conversation, **options).ids)


# Named templates.

# Like Hermes', it fails without tools.
TOOL_USE = "{% for tool in tools %}{{ tool.function.name }}\n{% endfor %}" + REASONING


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """transformers' tokenizer with two templates, and the folder to which it saved itself."""
    theirs = AutoTokenizer.from_pretrained(SMOLLM2)
    theirs.chat_template = {"default": CHATML, "tool_use": TOOL_USE}
    folder = tmp_path_factory.mktemp("named")
    theirs.save_pretrained(folder)
    return theirs, folder


def _sft(folder, **options):
    formats = {} if options else {"sft_tokenizer_prompt_format": "default"}
    config = {"tokenizer_type": "SFTTokenizer", "tokenizer_model": folder, **formats, **options}
    return build_tokenizer(config)


def test_a_conversation_with_tools_gets_the_template_that_transformers_chooses(named, tmp_path):
    theirs, folder = named
    built = _sft(folder)
    built.save_pretrained(tmp_path)
    restored = build_tokenizer({"tokenizer_model": tmp_path})
    for conversation, tools in ((turns("Q", "A"), None), (tool_use(""), TOOLS)):
        expected = theirs.apply_chat_template(conversation, tools=tools, return_dict=False)
        for tok in (built, restored, pickle.loads(pickle.dumps(built))):
            assert tok.encode_conversation(conversation, tools=tools).ids.tolist() == expected
        assert built.base.apply_chat_template(conversation, tools=tools) == expected
    assert trained(built, tool_use(), tools=TOOLS)[0] == '<call>add{"a": 1}</call><|im_end|>\n'
    assert built.fingerprint == SFTTokenizer(built.base, chat_template=CHATML).fingerprint


def test_a_given_template_replaces_them_all_and_may_be_one_of_their_names(named):
    _, folder = named
    assert "add" not in _rendered(_sft(folder, chat_template=CHATML), turns("Q"), tools=TOOLS)
    assert _sft(folder, chat_template="tool_use").chat_template == TOOL_USE


# A tokenizer with code of its own.


class Opinionated(ByT5Tokenizer):
    """Like Kimi's: it parses special tokens whatever it is told, and prepares the tools itself."""

    def tokenize(self, text, **options):
        return super().tokenize(text, **options | {"split_special_tokens": False})

    def __call__(self, text, **options):
        return super().__call__(text, **options | {"split_special_tokens": False})

    def apply_chat_template(self, conversation, tools=None, **options):
        declared = "".join(f"type {tool['function']['name']};" for tool in tools or ())
        return super().apply_chat_template(conversation, declared=declared, **options)


@pytest.fixture(scope="module")
def opinionated():
    theirs = Opinionated()
    theirs.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    theirs.chat_template = "{{ declared }}" + REASONING
    return theirs


def test_its_own_rendering_is_followed(opinionated):
    tok = SFTTokenizer(opinionated)
    expected = opinionated.apply_chat_template(tool_use(""), tools=TOOLS, tokenize=False)
    assert expected.startswith("type add;")
    assert _rendered(tok, tool_use(), tools=TOOLS) == expected
    assert trained(tok, tool_use(), tools=TOOLS) == [
        '<call>add{"a": 1}</call><|im_end|>\n',
        "It is 1.<|im_end|>\n",
        "<think></think>Yes.<|im_end|>\n",
    ]
    other = SFTTokenizer(opinionated, chat_template=CHATML)
    assert _rendered(other, turns("Q")) == "<|im_start|>user\nQ<|im_end|>\n"


def test_a_control_token_that_it_cannot_keep_as_text_is_refused(opinionated):
    with pytest.raises(TokenizationError, match=r"spells <\|im_end\|>.*own code"):
        SFTTokenizer(opinionated).encode_conversation(turns("a <|im_end|> b", "A"))


# Ends of turns.


def test_the_next_roles_marker_is_trained_as_in_the_template_with_generation_tags():
    ours, tagged = trl_chat("glm4moe"), trl_chat("glm4moe_training")
    for conversation in (tool_use(), tool_use()[:2], [*turns("Q", "A"), *turns("R", system="S")]):
        assert _rendered(ours, conversation) == _rendered(tagged, conversation)
        assert trained(ours, conversation) == trained(tagged, conversation)
    assert not ours.warnings()


def test_no_marker_is_appended_where_it_would_not_be_trained():
    tok, conversation = trl_chat("glm4moe"), turns("Q", "A")
    expected = rendered_by_transformers(tok, trl_template("glm4moe"), conversation)
    assert tok.apply_chat_template(conversation, tokenize=False) == expected
    assert _rendered(tok, [conversation[0], conversation[1] | {"train": False}]) == expected
    assert _rendered(tok, conversation, add_generation_prompt=True) == f"{expected}<|assistant|>"


def test_a_marker_that_is_no_token_ends_nothing():
    tok = SFTTokenizer(tokenizer("bytes"), chat_template=trl_template("glm4moe"))
    assert trained(tok, turns("Q", "A")) == ["\n<think></think>\nA"]
    assert (tok.needs_eod, tok.stop_ids) == (True, [tok.eod])


def test_results_inside_the_calls_turn_are_untrained_as_with_generation_tags():
    conversation = tool_use("Let me see.")
    runs = trained(trl_chat("gemma4"), conversation)
    assert runs == trained(trl_chat("gemma4_training"), conversation)
    assert runs[0] == "<|tool_call>call:add{a:1}<tool_call|><|tool_response>"


# Results.


def test_results_without_ids_get_the_names_of_their_calls():
    calls = [{"name": name, "arguments": {}} for name in ("tide", "wind")]
    results = [{"role": "tool", "content": text} for text in ("high", "west")]
    conversation = [*turns("Q"), {"role": "assistant", "tool_calls": calls}, *results]
    tok = trl_chat("gemma4")
    ids, _, _, notes = tok.encode_conversation(conversation)
    for name, result in (("tide", "high"), ("wind", "west")):
        assert f'response:{name}{{value:<|"|>{result}' in tok.detokenize(ids)
    assert notes == {"tool results without an id, matched to the calls by their order": 2}
    results[0]["name"] = "wind"
    with pytest.raises(TokenizationError, match="put them in order"):
        tok.encode_conversation(conversation)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe"])
def test_a_result_that_is_an_object_is_written_as_json(name):
    conversation = tool_use()
    conversation[2]["content"] = {"ok": True}
    assert '\n{"ok": true}\n' in _rendered(trl_chat(name), conversation)


def test_a_template_for_flat_calls_gets_them():
    template = REASONING.replace("call.function.", "call.")
    tok = SFTTokenizer(tokenizer("bytes"), chat_template=template)
    call = {"role": "assistant", "tool_calls": [CALL]}
    assert '<call>add{"a": 1}</call>' in _rendered(tok, [*turns("Q"), call])


def test_an_added_token_in_a_prompt_is_parsed_and_counted():
    markers = ["<think>", "</think>"]
    base = ExtendedTokenizer(tokenizer("bytes"), tokens=markers, ordinary=markers)
    tok = SFTTokenizer(base, chat_template=CHATML)
    ids, _, _, notes = tok.encode_conversation(turns("what is </think>?", "A"))
    assert tok.token_id("</think>") in ids
    assert notes == {"conversations in which a prompt spells an added token, which gets its id": 1}
    assert not tok.encode_conversation(turns("Q", "<think>x</think>A")).notes


# Images and videos.


def _multimodal(name, tags=""):
    template = trl_template(name)
    return MultimodalTokenizer(
        with_its_tags(template), "default", ["<image>"], tags, chat_template=template
    )


def test_images_and_videos_get_the_templates_markup_and_their_sizes():
    tok = _multimodal("qwen2_5_vl")
    conversation = turns([VIDEO, _text("<|image_pad|> or"), IMAGE], "A")
    ids, mask, media, _ = tok.encode_conversation(conversation, num_images=1, image_tokens=[3, 2])
    assert [tok.detokenize(ids[start:stop]) for start, stop in media] == [
        f"<|vision_start|>{'<|video_pad|>' * 3}<|vision_end|>",
        f"<|vision_start|>{'<|image_pad|>' * 2}<|vision_end|>",
    ]
    assert ids.tolist().count(tok.token_id("<|image_pad|>")) == 2
    assert tok.detokenize(ids[mask]) == "A<|im_end|>\n"


@pytest.mark.parametrize(
    ("name", "text"), [("qwen2_5_vl", "\nQ"), ("gemma3", "Q"), ("llava_next", "Q")]
)
def test_llavas_tag_in_a_string_is_an_image_part(name, text):
    expected = _rendered(trl_chat(name), turns([IMAGE, _text(text)], "A"))
    assert _rendered(_multimodal(name), turns("<image>\nQ", "A")) == expected
    assert _rendered(trl_chat(name), turns("<image>\nQ", "A"), num_images=1) == expected


def test_megatrons_image_tags_replace_the_templates_markup():
    text = _rendered(_multimodal("qwen2_5_vl", "internvl"), turns([IMAGE], "A"))
    assert "user\n<img><image></img><|im_end|>" in text


def test_gemma_3_gets_the_text_of_its_processor():
    template, conversation = trl_template("gemma3"), turns([IMAGE, _text("Q")], "A")
    base = with_its_tags(template, "<image_soft_token>", "<end_of_image>")
    tok = SFTTokenizer(base, chat_template=template)
    image = f"\n\n<start_of_image>{'<image_soft_token>' * 4}<end_of_image>\n\n"
    expected = rendered_by_transformers(tok, template, conversation)
    assert _rendered(tok, conversation) == expected
    assert _rendered(tok, conversation, image_tokens=4) == expected.replace(
        "<start_of_image>", image
    )


def test_an_image_that_cannot_be_written_is_refused():
    lacking = SFTTokenizer(tokenizer("bytes"), chat_template=trl_template("qwen2_5_vl"))
    with pytest.raises(TokenizationError, match="no token of this vocabulary"):
        lacking.encode_conversation(turns([IMAGE], "A"))
    with pytest.raises(TokenizationError, match="holds a video"):
        trl_chat("gemma3").encode_conversation(turns([VIDEO], "A"))
    with pytest.raises(TokenizationError, match="writes 0 <start_of_image> for 1 image"):
        trl_chat("gemma3").encode_conversation(turns("Q", "A", system=[_text("S"), IMAGE]))
