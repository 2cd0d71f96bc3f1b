"""Every template in the trl package: transformers' text, trained stops, prompts and rollouts."""

import json
import re
from contextlib import suppress
from datetime import date
from itertools import pairwise

import numpy as np
import pytest
from jinja2 import TemplateError

from megatok.data import ConversationSamples
from megatok.errors import TokenizationError
from tests.chat_templates import (
    TRL_TEMPLATES,
    rendered_by_transformers,
    samples_of,
    trained_runs,
    trl_chat,
    trl_template,
    turns,
)

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
# The tokens on which each family stops. <eod> is the stand-in vocabulary's eos_token.
STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "lfm|nemotron|qwen|smollm|phi4(_training)?$": ["<|im_end|>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["<eod>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", "<eod>"],
    "phi": ["<|end|>", "<eod>"],
}

# The exceptions. Each pattern matches a whole name, with _training too unless it ends in $.

# transformers gives their makers' text only for these forms. We take any, and convert it.
WANTS_PARTS = "idefics.|llava_next|smolvlm"
WANTS_JSON_TEXT = "deepseek_r1.*|deepseekv3_v3|deepseekv3(_v.)?$"
WANTS_NULL_BESIDE_CALL = "deepseek_r1.*|deepseekv3_v3"
WANTS_EMPTY_BESIDE_CALL = "deepseekv3(_v[2456])?|lfm2_2_5_vl_v2|qwen3.*|olmo3.*"
REFUSES_SYSTEM = "gemma|mistral_v3"
# The next role's marker ends a turn, so we append one to a conversation's last turn.
ENDS_WITH_NEXT_ROLE = r"glm(?!.*_training).*"
# They write no tool calls, so a conversation with one is refused.
WITHOUT_CALLS = (
    r"cohere2?|gemma3?|idefics.|lfm2(_v3)?|llama3(_1_v2)?|llava_next|mistral(_v.)?|olmo3_think.*"
    r"|phi.*|qwen2(_base|_5_vl)?|smol.*"
)
# A turn of a single call has no end. That is counted in the notes.
LONE_CALL_WITHOUT_END = "deepseek_r1.*|deepseekv3_v3"
# They write one call in a turn, and a turn of two is refused.
ONE_CALL_AT_A_TIME = "gptoss|llama3_[12]"

# Their generation prompt opens or closes reasoning that an answer without any lacks. It is counted.
OPENS_REASONING = (
    r"deepseek_r1_distill|deepseekv3|gemma4_v([6-9]|10)$|glm(4_7|5)|lfm2_2_5_v3|nemotron_3.*"
    r"|olmo3_think.*"
)
# Their generation tags begin before or after the end of the generation prompt, which still
# starts what is trained on.
TAGS_DIFFER_FROM_PROMPT = (
    r"laguna(_v.)?$|muse_spark$|mistral_v2$|qwen3_[68]_v2$"
    r"|qwen3_(5_think|6|8|thinking_2507)_training"
)

# The token whose positions each family's model fills with an image.
PLACEHOLDERS = (
    *("<image>", "<|image|>", "<|image_pad|>", "<start_of_image>", "<｜deepseek_image｜>"),
    *("<|unused_200054|>", "[IMG]", "<|patch|>"),
)

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "-", "parameters": SCHEMA}}
    for name in ("tide", "wind")
]
ARGUMENTS = {"port": "Ålesund"}


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    """As a fixture it runs a template's tests in a row, while both libraries have it compiled."""
    return request.param


def _is(name, pattern):
    return re.fullmatch(f"({pattern})(_training)?", name) is not None


def _calling(count, arguments, **blank):
    calls = [
        {
            "id": f"call0000{n}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for n, name in enumerate(("tide", "wind")[:count])
    ]
    results = [{"role": "tool", "content": "4 metres", "tool_call_id": c["id"]} for c in calls]
    call = {"role": "assistant", **blank, "tool_calls": calls}
    return [*turns("When?"), call, *results, {"role": "assistant", "content": "At noon."}]


def _expected(name, conversation, **options):
    if _is(name, WANTS_PARTS):
        conversation = [
            turn | {"content": [{"type": "text", "text": turn["content"]}]}
            if isinstance(turn.get("content"), str)
            else turn
            for turn in conversation
        ]
    text = rendered_by_transformers(trl_chat(name), trl_template(name), conversation, **options)
    if _is(name, ENDS_WITH_NEXT_ROLE):
        text += "<|observation|>" if "tool_calls" in conversation[-1] else "<|user|>"
    return text


def _encode(name, conversation, **options):
    tok, today = trl_chat(name), {"today": date.today().isoformat()}
    ids, mask, _, notes = tok.encode_conversation(conversation, template_options=today, **options)
    return tok.detokenize(ids), trained_runs(tok, ids, mask), notes


def _stops(name, run):
    tokens = next(each for family, each in STOP_TOKENS.items() if re.match(family, name))
    return run.rstrip().endswith(tuple(tokens))


def test_the_package_holds_templates():
    assert len(NAMES) > 200


def test_answers(name):
    system = None if _is(name, REFUSES_SYSTEM) else "Be brief."
    conversation = turns("Which port?", "Oban.", "And then?", "Mull.", system=system)
    text, runs, _ = _encode(name, conversation)
    assert text == _expected(name, conversation)
    assert [("Oban." in run, "Mull." in run) for run in runs] == [(True, False), (False, True)]
    assert all(_stops(name, run) for run in runs)
    assert not re.search("Which|then|brief", "".join(runs))


def test_calls_in_every_form(name):
    if _is(name, WITHOUT_CALLS):
        with suppress(TemplateError, TypeError):
            assert "Ålesund" not in _expected(name, _calling(1, ARGUMENTS, content=""), tools=TOOLS)
        with pytest.raises(TokenizationError):
            _encode(name, _calling(1, ARGUMENTS), tools=TOOLS)
        return
    as_text = json.dumps(ARGUMENTS, ensure_ascii=False)
    wanted = as_text if _is(name, WANTS_JSON_TEXT) else ARGUMENTS
    blank = {"content": None} if _is(name, WANTS_NULL_BESIDE_CALL) else {}
    blank = {"content": ""} if _is(name, WANTS_EMPTY_BESIDE_CALL) else blank
    for count in (1, 2):
        if count == 2 and _is(name, ONE_CALL_AT_A_TIME):
            with pytest.raises(TokenizationError, match=r"tool.call"):
                _encode(name, _calling(2, ARGUMENTS), tools=TOOLS)
            continue
        text, runs, notes = _encode(name, _calling(count, ARGUMENTS), tools=TOOLS)
        assert text == _expected(name, _calling(count, wanted, **blank), tools=TOOLS)
        assert _encode(name, _calling(count, as_text, content=""), tools=TOOLS)[:2] == (text, runs)
        call, answer = runs
        assert (call.count("Ålesund"), "At noon." in answer) == (count, True)
        assert "metres" not in call + answer
        has_end = count == 2 or not _is(name, LONE_CALL_WITHOUT_END)
        assert (_stops(name, call), _stops(name, answer)) == (has_end, True)
        assert ("tool calls after which the template writes no end of turn" not in notes) == has_end

    _, (last,), _ = _encode(name, _calling(1, ARGUMENTS)[:2], tools=TOOLS)
    assert _stops(name, last) != _is(name, LONE_CALL_WITHOUT_END)


def test_images(name):
    conversation = turns([{"type": "image"}, {"type": "text", "text": "Where?"}], "Oban.")
    expected = ""
    with suppress(TemplateError, TypeError):
        expected = _expected(name, conversation)
    placeholder = next((each for each in PLACEHOLDERS if each in expected), None)
    if placeholder is None:
        with pytest.raises(TokenizationError, match="the chat template writes none"):
            _encode(name, conversation)
        return
    text, (run,), _ = _encode(name, conversation, image_tokens=3)
    assert text == expected.replace(placeholder, placeholder * 3)
    assert "Oban." in run


def test_stop_ids_are_those_of_the_family(name):
    tok = trl_chat(name)
    stops = [tok.inv_vocab[each] for each in tok.stop_ids]
    known = next(each for family, each in STOP_TOKENS.items() if re.match(family, name))
    assert stops and set(stops) <= set(known) - ({"<|end|>"} if "gptoss" in name else set())


def test_a_records_usual_fields_are_not_taken_for_the_templates_own_variables(name):
    record = {"messages": turns("Q", "A", "R", "B")}
    fields = dict.fromkeys(
        ("content", "role", "task", "turn", "thinking", "reasoning_content"), "-"
    )
    (plain,), _, _ = samples_of(ConversationSamples(), trl_chat(name), record)
    (sample,), notes, _ = samples_of(ConversationSamples(), trl_chat(name), record | fields)
    assert sample.ids.tolist() == plain.ids.tolist()
    assert all(f"records whose field {each!r} is not read" in notes for each in fields)


def _before_first_trained(sample):
    return sample.ids[: sample.mask.argmax()].tolist()


def _ends_on_a_stop(tok, sample):
    said = [each for each in sample.ids[sample.mask].tolist() if tok.detokenize([each]).strip()]
    return said[-1] in tok.stop_ids


def test_what_is_served_is_what_was_trained(name):
    tok, conversation = trl_chat(name), turns("Which port?", "Oban.")
    sample = tok.encode_conversation(conversation)
    assert _ends_on_a_stop(tok, sample)
    if not _is(name, WITHOUT_CALLS + "|" + LONE_CALL_WITHOUT_END):
        assert _ends_on_a_stop(
            tok, tok.encode_conversation(_calling(1, ARGUMENTS)[:2], tools=TOOLS)
        )
    if _is(name, OPENS_REASONING):
        assert "turns trained after another prompt than a server gives" in sample.notes
        return
    assert not sample.notes
    served, before = tok.tokenize(conversation[:1]), _before_first_trained(sample)
    assert served == sample.ids[: len(served)].tolist()
    assert (served == before) != _is(name, TAGS_DIFFER_FROM_PROMPT)


def _rolled_out(tok, conversation, tools, *, stops):
    """The rollout in which a model says each turn as it is trained last, and the true prompts."""
    answers = [at for at, turn in enumerate(conversation) if turn["role"] == "assistant"]
    rollout, keeps_prefix = tok.rollout(conversation[: answers[0]], tools=tools), True
    for answer, following in pairwise(answers):
        prompt = tok.tokenize(conversation[:answer], tools=tools)
        sample = tok.encode_conversation(
            conversation[: answer + 1], tools=tools, last_turn_only=True
        )
        follows = sample.ids[: len(prompt)].tolist() == prompt
        start = len(prompt) if follows else sample.mask.argmax()
        said = sample.ids[start : np.flatnonzero(sample.mask)[-1] + 1].tolist()
        end = next((at + 1 for at, each in enumerate(said) if each in tok.stop_ids), len(said))
        whole = tok.tokenize(conversation[:following], tools=tools)
        keeps_prefix &= whole[: len(prompt) + end] == prompt + said[:end]
        rollout.add_sampled(said[: end if stops or said[end - 1] not in tok.stop_ids else end - 1])
        rollout.add_messages(conversation[answer + 1 : following])
    return rollout, whole if keeps_prefix else None


@pytest.mark.parametrize("stops", [True, False], ids=["stops", "is cut off"])
def test_a_rollout_of_canonical_ids_is_the_whole_conversation(name, stops):
    tok, cases = trl_chat(name), [(turns("Port?", "Oban.", "Then?", "Mull.", "And?", "-"), None)]
    if not _is(name, WITHOUT_CALLS):
        cases.append((_calling(1 if _is(name, ONE_CALL_AT_A_TIME) else 2, ARGUMENTS), TOOLS))
    for conversation, tools in cases:
        rollout, expected = _rolled_out(tok, conversation, tools, stops=stops)
        text = tok.detokenize(rollout.ids)
        if expected is not None:
            assert text == tok.detokenize(expected)
            assert rollout.ids == expected
        else:  # the template rewrites earlier turns, and only the last words can be compared
            last = conversation[-2]["content"]
            prompt = tok.detokenize(tok.tokenize(conversation[:-1], tools=tools))
            assert text[text.rindex(last) :] == prompt[prompt.rindex(last) :]


@pytest.mark.parametrize("template", [each for each in NAMES if each.startswith("smollm")])
def test_a_rollout_takes_results_where_the_model_spells_its_calls_as_text(template):
    tok, call = trl_chat(template), {"role": "assistant", "content": '{"name": "tide"}'}
    conversation = [*turns("Port?"), call, {"role": "tool", "content": "4 metres"}]
    rollout, expected = _rolled_out(tok, [*conversation, call], None, stops=True)
    prompt = _expected(template, conversation, add_generation_prompt=True)
    assert tok.detokenize(rollout.ids).endswith(prompt[prompt.index(call["content"]) :])
    assert expected in (None, rollout.ids)


def test_a_developers_turn_is_written_wherever_a_system_turn_is(name):
    if _is(name, REFUSES_SYSTEM):
        return
    system, developer = (
        _encode(name, [{"role": role, "content": "Be brief."}, *turns("Q", "A")])[0]
        for role in ("system", "developer")
    )
    assert "Be brief." in developer or "Be brief." not in system


def test_results_that_come_in_the_templates_own_tags_get_them_once():
    plain = _calling(2, ARGUMENTS)
    tagged = {"role": "tool", "content": "<tool_response>\n4 metres\n</tool_response>\n" * 2}
    for name in ("qwen2_5", "qwen3"):
        text, _, _ = _encode(name, [*plain[:2], tagged, plain[-1]], tools=TOOLS)
        assert text == _expected(name, _calling(2, ARGUMENTS, content=""), tools=TOOLS)
    quoting = [*plain[:2], tagged | {"content": f"See {tagged['content']}"}, plain[-1]]
    assert quoting[2]["content"] in _encode("qwen3", quoting, tools=TOOLS)[0]


@pytest.mark.parametrize(
    ("answer", "lost"),
    [
        ("Use <think> and </think> tags.", "Use"),
        ("<think>One</think>Oban<think>Two</think>Mull", "Oban"),
        ("One</think>Oban</think>Mull", "Oban</think>Mull"),
    ],
)
def test_an_answer_that_a_template_would_cut_at_a_tag_is_refused(answer, lost):
    assert lost not in _expected("qwen3", turns("Q", answer))
    with pytest.raises(TokenizationError, match=f"would drop '{lost}' from turn 2"):
        _encode("qwen3", turns("Q", answer))
    assert answer in _encode("qwen2_5", turns("Q", answer))[0]
