"""What is trained, on real vocabularies and for templates of every common build."""

from functools import cache, partial

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from llama_models.llama3.tokenizer import Tokenizer as Llama3
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoTokenizer

from megatok.errors import TokenizationError
from megatok.tokenizer import SFTTokenizer
from megatok.tokenizer.templates.probes import MAX_TURNS_BY_PREFIXES
from tests.chat_templates import (
    CALL,
    CHATML,
    LLAMA3,
    MISTRAL,
    REASONING,
    TOOLS,
    chat,
    rendered_by_transformers,
    tool_use,
    trained,
    trained_runs,
    turns,
)
from tests.vocabularies import MISTRAL_MODEL, SMOLLM2, TEKKEN, tokenizer

KINDS = {"chatml": CHATML, "llama3": LLAMA3, "mistral": MISTRAL, "reasoning": REASONING}
AWKWARD = st.lists(
    st.sampled_from(
        [
            *("", " ", "\n", "\t\n ", "assistant", "user", "system\n", "Same.", "assistant\nSame."),
            *("🦊", " 👩‍👩‍👧", "猫", "é", "{{ 1 }}", "<", "[", "\\", '"', "\ua000"),
        ]
    ),
    max_size=4,
).map("".join)


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def _expected(kind, tok, answer, *, is_last):
    return {
        "chatml": f"{answer}<|im_end|>\n",
        "llama3": f"{answer.strip()}<|eot_id|>",
        "mistral": answer + tok.inv_vocab[tok.eos],
        "reasoning": "<think></think>" * is_last + f"{answer}<|im_end|>\n",
    }[kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("vocabulary", ["smollm2", "mistral", "llama3", "tekken"])
@given(texts=st.tuples(*[AWKWARD] * 4), system=st.none() | AWKWARD, prompt=st.booleans())
@example(texts=("Same.", "Same.", "assistant", "user"), system="assistant", prompt=True)
@example(texts=("", "", "", ""), system="", prompt=False)
@example(texts=(" a ", " b ", "🦊", " 🦊\n"), system=None, prompt=False)
def test_ids_are_the_whole_renderings_and_just_the_answers_are_trained(
    vocabulary, kind, texts, system, prompt
):
    tok, conversation = chat(vocabulary, KINDS[kind]), turns(*texts, system=system)
    ids, mask, _, _ = tok.encode_conversation(conversation, add_generation_prompt=prompt)

    text = rendered_by_transformers(tok, KINDS[kind], conversation, add_generation_prompt=prompt)
    assert ids.tolist() == tok.encode_spans(text, literal=[]).ids
    assert tok.detokenize(ids) == text
    runs = trained_runs(tok, ids, mask)
    assert len(runs) == 2
    for run, answer, is_last in zip(runs, texts[1::2], (False, True), strict=True):
        expected = _expected(kind, tok, answer, is_last=is_last)
        # The header's line break is trained only where it makes one token with the answer's space.
        may_straddle = kind in ("chatml", "reasoning") and expected[0].isspace()
        assert run in (expected, "\n" * may_straddle + expected)


@given(texts=st.lists(AWKWARD, min_size=1, max_size=5), prompt=st.booleans())
def test_ids_equal_those_of_transformers_with_the_models_own_template(reference, texts, prompt):
    expected = reference.apply_chat_template(
        turns(*texts), add_generation_prompt=prompt, return_dict=False
    )
    assert chat("smollm2").tokenize_conversation(turns(*texts), False, prompt).tolist() == expected


@cache
def _makers_encoder(vocabulary):
    if vocabulary == "mistral":
        return sentencepiece.SentencePieceProcessor(model_file=MISTRAL_MODEL).encode
    maker = Tekkenizer.from_file(TEKKEN) if vocabulary == "tekken" else Llama3.get_instance()
    return partial(maker.encode, bos=False, eos=False)


@pytest.mark.parametrize("vocabulary", ["mistral", "llama3", "tekken"])
@given(texts=st.tuples(*[AWKWARD] * 4))
def test_ids_equal_those_of_the_makers_library(vocabulary, texts):
    tok, encode = _mistral_format(vocabulary), _makers_encoder(vocabulary)
    first, second = (encode(f"[INST] {q}[/INST] {a}") for q, a in (texts[:2], texts[2:]))
    ids = tok.tokenize_conversation(turns(*texts), False, False)
    assert ids.tolist() == [tok.bos, *first, tok.eos, *second, tok.eos]


@cache
def _mistral_format(vocabulary):
    return SFTTokenizer(tokenizer(vocabulary), "mistral")


@pytest.mark.parametrize(
    "answer",
    [
        r"{% generation %}{{ m.content }}<|im_end|>{{ '\n' }}{% endgeneration %}",
        r"{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{{ '\n' }}",
    ],
)
@given(texts=st.tuples(*[AWKWARD] * 4))
def test_generation_tags_give_the_mask_of_transformers(reference, answer, texts):
    template = (
        r"{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        + answer
        + r"{% else %}{{ m.content + '<|im_end|>\n' }}{% endif %}{% endfor %}"
    )
    expected = reference.apply_chat_template(
        turns(*texts), chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask, _, _ = chat("smollm2", template).encode_conversation(turns(*texts))
    assert (ids.tolist(), mask.tolist()) == (expected["input_ids"], expected["assistant_masks"])


def test_the_answer_and_its_end_are_trained_and_no_header():
    assert trained(chat("smollm2", CHATML), turns("ping", "pong")) == ["pong<|im_end|>\n"]


@pytest.mark.parametrize("vocabulary", ["smollm2", "mistral", "llama3", "tekken"])
@pytest.mark.parametrize("answer", ["blue", "🦊"])
def test_a_token_that_straddles_the_start_of_an_answer_is_trained(vocabulary, answer):
    base = tokenizer(vocabulary)
    tok = SFTTokenizer(base, "identity")
    ids, mask, _, _ = tok.encode_conversation(turns("Colour: ", answer))
    assert ids.tolist() == base.tokenize(f"Colour: {answer}")
    within_prompt = ["Colour: ".startswith(base.detokenize(ids[: i + 1])) for i in range(len(ids))]
    assert (~mask).tolist() == within_prompt
    assert answer != "blue" or tok.detokenize(ids[~mask]) == "Colour:"


@pytest.mark.parametrize("content", [None, ""])
def test_tool_calls_are_trained_and_tool_output_is_not(content):
    tok = chat("smollm2", REASONING)
    ids, mask, _, _ = tok.encode_conversation(tool_use(content), tools=TOOLS)
    assert tok.detokenize(ids) == rendered_by_transformers(
        tok, REASONING, tool_use(""), tools=TOOLS
    )
    assert trained_runs(tok, ids, mask) == [
        '<call>add{"a": 1}</call><|im_end|>\n',
        "It is 1.<|im_end|>\n",
        "<think></think>Yes.<|im_end|>\n",
    ]


def test_arguments_given_as_json_text_are_not_quoted_again():
    conversation = tool_use()
    conversation[1]["tool_calls"] = [{**CALL, "function": {"name": "add", "arguments": '{"a":1}'}}]
    assert trained(chat("smollm2", REASONING), conversation)[0].startswith('<call>add{"a": 1}<')


def test_kept_reasoning_is_trained_and_stripped_reasoning_is_counted():
    conversation = turns("1", "<think>inline</think>A", "2", "B", "3", "C")
    conversation[3]["reasoning_content"] = "field"
    conversation[5]["reasoning"] = "kept"
    tok = chat("smollm2", REASONING)
    ids, mask, _, notes = tok.encode_conversation(conversation)
    assert trained_runs(tok, ids, mask) == [
        "A<|im_end|>\n",
        "B<|im_end|>\n",
        "<think>kept</think>C<|im_end|>\n",
    ]
    assert notes == {"turns whose reasoning the template strips": 2}


def test_what_an_option_adds_to_the_generation_prompt_is_not_trained():
    options = {"enable_thinking": False}
    runs = trained(chat("smollm2", REASONING), turns("Q", "A"), template_options=options)
    assert runs == ["A<|im_end|>\n"]


def test_turns_can_be_left_untrained():
    tok, conversation = chat("smollm2"), turns("1", "A", "2", "B", "3", "C")
    assert trained(tok, conversation, last_turn_only=True) == ["C<|im_end|>\n"]
    conversation[3]["train"] = False
    assert trained(tok, conversation) == ["A<|im_end|>\n", "C<|im_end|>\n"]


def test_answers_may_come_first_or_in_a_row():
    conversation = [{"role": "assistant", "content": text} for text in "AB"]
    assert trained(chat("smollm2"), conversation) == ["A<|im_end|>\n", "B<|im_end|>\n"]


_TURN = "{{ m.role }}: {{ m.content }}<eod>"
_PROMPT = "{{ 'assistant: ' if add_generation_prompt }}"
_ACCUMULATING = (
    "{% set ns = namespace(text='') %}{% for m in messages %}"
    "{% set ns.text = ns.text + m.role + ': ' + m.content + '<eod>' %}{% endfor %}{{ ns.text }}"
)
BUILDS = {
    "the end comes with the next turn": (
        "{% for m in messages %}{{ '<eod>' if not loop.first }}{{ m.role }}: {{ m.content }}"
        "{% endfor %}<eod>" + _PROMPT
    ),
    "the header comes with the question": (
        "{% for m in messages %}{% if m.role == 'user' %}user: {{ m.content }}<eod>assistant: "
        "{% else %}{{ m.content }}<eod>{% endif %}{% endfor %}"
    ),
    "the next header comes with the answer": (
        "user: {% for m in messages %}{{ m.content }}<eod>"
        "{{ 'assistant: ' if m.role == 'user' else 'user: ' }}{% endfor %}"
    ),
    "the prompt is always written": (
        "{% for m in messages %}" + _TURN + "{{ 'assistant: ' if loop.last }}{% endfor %}"
    ),
    "a macro writes the turn": (
        "{% macro turn(m) %} " + _TURN + " {% endmacro %}"
        "{% for m in messages %}{{ turn(m) | trim }}{% endfor %}" + _PROMPT
    ),
    "an inner loop looks ahead": (
        "{% for m in messages %}{{ m.role }}: {% for later in messages[loop.index:] %}"
        "{% if later.role == 'user' %}{% break %}{% endif %}{% endfor %}"
        "{{ m.content }}<eod>{% endfor %}" + _PROMPT
    ),
    "the turns are copied first": (
        "{% set ns = namespace(turns=[]) %}{% for m in messages %}"
        "{% set ns.turns = ns.turns + [dict(role=m.role, content=m.content)] %}{% endfor %}"
        "{% for m in ns.turns %}" + _TURN + "{% endfor %}<bos>" + _PROMPT
    ),
    "content must be parts": (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}"
        "{% endfor %}<eod>{% endfor %}" + _PROMPT
    ),
    "the loop counts": (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}"
        + (_TURN + "{% endfor %}" + _PROMPT)
    ),
    "the text is gathered in a variable": _ACCUMULATING + _PROMPT,
}


@pytest.mark.parametrize("prompt", [False, True])
@pytest.mark.parametrize("build", BUILDS)
def test_the_mask_does_not_depend_on_how_a_template_is_built(build, prompt):
    conversation = turns("assistant: ", "user: ", "Same", "Same")
    runs = trained(chat("bytes", BUILDS[build]), conversation, add_generation_prompt=prompt)
    assert runs == ["user: <eod>", "Same<eod>"]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.role }} {{ loop.index }}: {{ m.content }}<eod>{% endfor %}",
        "{% for m in messages %}{{ m.content }}: {{ m.content }}<eod>{% endfor %}",
        "{{ messages | length }}" + _ACCUMULATING,
    ],
)
def test_spans_that_cannot_be_found_for_sure_raise_but_ids_are_still_given(template):
    tok, conversation = chat("bytes", template), turns("1", "A", "2", "B")
    with pytest.raises(TokenizationError, match="Cannot tell for sure"):
        tok.tokenize_conversation(conversation, True, False)
    assert "B<eod>" in tok.detokenize(tok.tokenize_conversation(conversation, False, False))


def test_tool_output_written_within_an_answer_raises():
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}"
        "{{ loop.nextitem.content if m.tool_calls }}<eod>{% endif %}{% endfor %}"
    )
    with pytest.raises(TokenizationError, match="tool turn within another"):
        chat("bytes", template).encode_conversation(tool_use())
    assert "result: 1" in chat("bytes", template).apply_chat_template(tool_use(), tokenize=False)


def test_the_route_that_renders_every_prefix_has_a_limit():
    conversation = turns(*"x" * (MAX_TURNS_BY_PREFIXES + 2))
    with pytest.raises(TokenizationError, match=f"limit is {MAX_TURNS_BY_PREFIXES}"):
        chat("bytes", _ACCUMULATING).encode_conversation(conversation)
    assert len(trained(chat("bytes", CHATML), conversation)) == len(conversation) // 2
