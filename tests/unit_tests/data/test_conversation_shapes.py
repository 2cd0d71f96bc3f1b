"""One conversation gives one sample, whatever its record's shape and its file's format."""

import json
import random
from collections import defaultdict
from itertools import groupby

import datasets
import pyarrow
import pytest

from megatok.data import ConversationSamples, IndexedReader, preprocess
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer import SFTTokenizer
from tests.chat_templates import (
    CHATML,
    REASONING,
    chat,
    rendered_by_transformers,
    samples_of,
    trained_runs,
    trl_chat,
    trl_template,
    turns,
)
from tests.vocabularies import tokenizer

TEXTS = ["Oban", "42", "true", "a/b é 猫", '{"x": 1}', "two\nlines", 'say "hi"', "<|im_end|>"]
PARAMETERS = {
    "tide": {"port": {"type": "string"}, "days": {"type": "integer", "description": "From now"}},
    "roll": {"sides": {"type": "integer", "enum": [6, 20]}, "fair": {"type": "boolean"}},
    "pack": {"items": {"type": "array", "items": {"type": "string"}}, "box": {"type": "object"}},
}
FUNCTIONS = [
    {"name": name, "description": "-", "parameters": {"type": "object", "properties": properties}}
    for name, properties in PARAMETERS.items()
]


def _call(draw, name):
    values = {
        "tide": {"port": draw.choice(TEXTS), "days": draw.randrange(9)},
        "roll": {"sides": 6, "fair": draw.random() < 0.5},
        "pack": {"items": draw.sample(TEXTS, 2), "box": draw.choice([{"wide": 1}, {"tall": 2}])},
    }[name]
    arguments = dict(list(values.items())[: draw.randrange(3)])
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _conversation(draw):
    """In OpenAI's shape, which transformers renders."""
    offered = draw.sample(FUNCTIONS, draw.randrange(3))
    messages = turns(system=draw.choice([None, "Be brief."]))
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": draw.choice(TEXTS)})
        if offered and draw.random() < 0.7:
            calls = [_call(draw, draw.choice(offered)["name"]) for _ in range(draw.randint(1, 2))]
            said = draw.choice(["", "Let me see."])
            messages.append({"role": "assistant", "content": said, "tool_calls": calls})
            messages += [{"role": "tool", "content": draw.choice(TEXTS)} for _ in calls]
        untrained = {"train": False} if draw.random() < 0.3 else {}
        messages.append({"role": "assistant", "content": draw.choice(TEXTS), **untrained})
    messages[-1].pop("train", None)
    return {"messages": messages, "tools": [{"type": "function", "function": f} for f in offered]}


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _flag(turn, name):
    return {name: 0} if "train" in turn else {}


def _openai_api(messages, tools):
    """As the API has it: arguments as JSON text, null beside a call, and weights."""
    written = []
    for turn in messages:
        written.append({"role": turn["role"], "content": turn["content"] or None})
        written[-1] |= _flag(turn, "weight")
        for call in turn.get("tool_calls", ()):
            function = call["function"] | {"arguments": _dumps(call["function"]["arguments"])}
            written[-1].setdefault("tool_calls", []).append(call | {"function": function})
    return {"messages": written, "tools": tools}


def _sharegpt(messages, tools):
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    written = []
    for turn in messages:
        if turn["content"]:
            said = {"from": speakers[turn["role"]], "value": turn["content"]}
            written.append(said | _flag(turn, "loss_mask"))
        if calls := [call["function"] for call in turn.get("tool_calls", ())]:
            value = _dumps(calls if len(calls) > 1 else calls[0])
            written.append({"from": "function_call", "value": value})
    return {"conversations": written, "tools": _dumps([tool["function"] for tool in tools])}


def _swift(messages, tools):
    system, written = None, []
    for turn in messages:
        if turn["role"] == "system":
            system = turn["content"]
        elif turn["content"]:
            role = "tool_response" if turn["role"] == "tool" else turn["role"]
            written.append({"role": role, "content": turn["content"], **_flag(turn, "loss")})
        for call in turn.get("tool_calls", ()):
            written.append({"role": "tool_call", "content": _dumps(call["function"])})
    return {"conversation": written, "system_prompt": system, "tools": _dumps(tools)}


def _anthropic(messages, tools):
    written = []
    for turn in messages:
        parts = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
        for call in turn.get("tool_calls", ()):
            name, arguments = call["function"].values()
            parts.append({"type": "tool_use", "name": name, "input": arguments})
        if turn["role"] == "tool":
            written.append({"role": "user", "content": [{"type": "tool_result", "content": parts}]})
        else:
            written.append({"role": turn["role"], "content": parts, **_flag(turn, "weight")})
    functions = [dict(tool["function"]) for tool in tools]
    for function in functions:
        function["input_schema"] = function.pop("parameters")
    return {"messages": written, "tools": functions}


def _prompt_and_completion(messages, tools):
    first = [turn["role"] for turn in messages].index("assistant")
    return {"prompt": messages[:first], "completion": messages[first:], "tools": tools}


def _preference(messages, tools):
    record = _sharegpt(messages, tools)
    chosen = record["conversations"].pop()
    return record | {"chosen": chosen, "rejected": chosen | {"value": "No."}}


SHAPES = {
    "transformers": lambda messages, tools: {"messages": messages, "tools": tools},
    "openai": _openai_api,
    "sharegpt": _sharegpt,
    "swift": _swift,
    "anthropic": _anthropic,
    "prompt and completion": _prompt_and_completion,
    "preference": _preference,
    "implicit preference": lambda messages, tools: {
        "chosen": messages,
        "rejected": [*messages[:-1], {"role": "assistant", "content": "No."}],
        "tools": tools,
    },
}


def _json_lines(records, folder):
    path = folder / "plain.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _files(records, folder):
    """The records in each way that `datasets` stores them."""
    plain = _json_lines(records, folder)
    tables = {
        "structs": datasets.Dataset.from_list(records),
        "json-type": datasets.Dataset.from_list(records, on_mixed_types="use_json"),
        "loaded": datasets.Dataset.from_json(str(plain), cache_dir=str(folder / "cache")),
        "json-text": datasets.Dataset.from_list(
            [
                {key: _dumps(v) if isinstance(v, list | dict) else v for key, v in record.items()}
                for record in records
            ]
        ),
        "tools-as-text": datasets.Dataset.from_list(
            [
                each | {"tools": _dumps(each["tools"])} if isinstance(each["tools"], list) else each
                for each in records
            ]
        ),
    }
    yield plain
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet")
        table.save_to_disk(folder / name)
        table.to_json(folder / f"{name}.jsonl")
        yield from (folder / f"{name}{suffix}" for suffix in (".parquet", "", ".jsonl"))


def _preprocessed(tok, paths, folder):
    """By input file, the text of each sample and of its trained parts."""
    summary = preprocess(paths, folder / "out", tok, samples=ConversationSamples(), workers=1)
    ids, found = IndexedReader(summary.prefixes[0]), defaultdict(list)
    for index in range(len(ids)):
        runs = trained_runs(tok, ids[index], ids.mask[index])
        found[ids.source(index).file].append((tok.detokenize(ids[index]), runs))
    return found


def _expected(tok, messages, tools):
    """transformers' text, and the parts of it between Qwen's assistant headers and turn ends."""
    text = rendered_by_transformers(tok, trl_template("qwen2_5"), messages, tools=tools or None)
    blocks = (block.partition("\n") for block in text.split("<|im_start|>"))
    answers = [said for role, _, said in blocks if role == "assistant"]
    flags = [turn.get("train", True) for turn in messages if turn["role"] == "assistant"]
    return text, [said for said, is_trained in zip(answers, flags, strict=True) if is_trained]


@pytest.mark.skipif(
    pyarrow.array([{"b": 0, "a": 0}]).type[0].name == "a",
    reason="an older pyarrow sorts an object's fields as it writes them, which loses their order",
)
@pytest.mark.parametrize("shape", SHAPES)
def test_random_conversations_give_one_result_in_every_shape_and_file(shape, tmp_path):
    tok, draw = trl_chat("qwen2_5"), random.Random(shape)
    conversations = [_conversation(draw) for _ in range(12)]
    expected = [_expected(tok, **each) for each in conversations]
    records = [SHAPES[shape](**each) for each in conversations]
    paths = list(_files(records, tmp_path))
    found = _preprocessed(tok, paths, tmp_path)
    assert len(found) == len(paths)
    for file, samples in found.items():
        assert samples == expected, file


def test_turns_stored_by_columns(tmp_path):
    """That is what `datasets` makes of a Sequence of dicts."""
    turn = {"from": datasets.Value("string"), "value": datasets.Value("string")}
    features = datasets.Features({"conversations": datasets.Sequence(turn)})
    said = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    columns = {key: [each[key] for each in said] for key in turn}
    table = datasets.Dataset.from_list([{"conversations": columns}], features=features)
    table.to_parquet(tmp_path / "chats.parquet")
    (samples,) = _preprocessed(PLAIN, [tmp_path / "chats.parquet"], tmp_path).values()
    assert samples == [("QA", ["A"])]


# Single records.

PLAIN = SFTTokenizer(tokenizer("bytes"), "identity")
Q, A, R, B = turns(*"QARB")


def _read(record, tok=PLAIN):
    """The text with its trained parts in brackets, and the notes."""
    (samples, notes, _), shown = samples_of(ConversationSamples(), tok, record), ""
    for ids, mask, *_ in samples:
        for is_trained, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            text = tok.detokenize([token_id for token_id, _ in run])
            shown += f"[{text}]" if is_trained else text
    return shown, notes


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, "Q[A]"),
        ({"prompt": [Q, A, R], "completion": [B]}, "QAR[B]"),
        ({"prompt": [Q, A, R], "completion": "B", "system": "S"}, "SQAR[B]"),
        ({"instruction": "Q", "input": "", "output": "A"}, "Q[A]"),
        ({"instruction": "Q", "input": "I", "output": "A"}, "Q\nI[A]"),
        ({"Instruction": "Q", "Context": "I", "Response": 42}, "Q\nI[42]"),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, "Q[A]R[B]"),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, "SQ[A]"),
        ({"prompt": "Q", "chosen": "A", "rejected": "X"}, "Q[A]"),
        ({"prompt": [Q, A, R], "chosen": [Q, A, R, B], "rejected": []}, "QAR[B]"),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, "Q[A]"),
        ({"messages": [Q, A, R], "chosen": "B", "rejected": "X"}, "Q[A]R[B]"),
        ({"messages": [Q, A], "prompt": "Q", "chosen": True}, "Q[A]"),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, "Q[A]"),
        ({"messages": "", "conversations": [{"role": "Human", "content": "Q"}, A]}, "Q[A]"),
        ({"prompt": "Q", "completion": "A", "label": True}, "Q[A]"),
        ({"prompt": "Q", "completion": "A", "label": "1"}, "Q[A]"),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " A"}, "Q[A]"),
        ({"problem": "Q", "solution": "So A", "answer": "A"}, "Q[So A]"),
        ({"question": "Q", "solution": "So A", "answer": "A"}, "Q[A]"),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, "SQ[A]"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant: B"}, "Q[A]R[B]"),
    ],
)
def test_each_shape_trains_its_answers(record, expected):
    assert _read(record)[0] == expected


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("train", "training", "trainable", "loss")),
        *({name: 0} for name in ("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale")),
        {"loss_weight": 0.0},
        {"masked": True},
    ],
    ids=str,
)
def test_the_spellings_of_an_untrained_turn(flag):
    opposite = {name: not value for name, value in flag.items()}
    messages = [Q, A | flag, R, B | opposite]
    assert _read({"messages": messages}) == ("QAR[B]", {})
    assert PLAIN.encode_conversation(messages).mask.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "calls",
    [
        {"function_call": {"name": "add", "arguments": '{"a": true}'}},
        {"function_calls": [{"name": "add", "arguments": {"a": True}}]},
        {"function_calls": '[{"name": "add", "parameters": {"a": true}}]'},
        {"function_calls": "add(a=true)", "content": ""},
        {"tool_calls": '[{"name": "add", "arguments": {"a": true}}]', "function_call": None},
    ],
    ids=str,
)
def test_the_spellings_of_a_call(calls):
    record = {"messages": [Q, {"role": "assistant", **calls}]}
    text, notes = _read(record, chat("bytes", REASONING))
    assert text.endswith('[<think></think><call>add{"a": true}</call><|im_end|>\n]')
    assert not notes


def test_a_template_that_reads_function_calls_gets_them_as_they_are():
    call = {"role": "assistant", "content": None, "function_calls": "add(a=1)"}
    messages = [Q | {"functions": "[]"}, call, {"role": "environment", "content": "1"}, A]
    tok = trl_chat("olmo3_think")
    text, notes = _read({"messages": messages}, tok)
    assert "[<function_calls>add(a=1)</function_calls><|im_end|>\n]" in text
    assert notes == {"turns trained after another prompt than a server gives": 1}  # no <think>
    assert _read({"messages": [*messages[:2], messages[2] | {"role": "tool"}, A]}, tok)[0] == text


NULL_CALL = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": None}}]}


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"messages": [Q | {"lang": "en"}, A | {"lang": "en"}]}, "a field 'lang' in a turn"),
        ({"messages": [Q | {"name": "Q"}, A]}, "a field 'name' in a turn"),
        ({"messages": [Q | {"weight": 1}, A]}, "not the assistant's"),
        ({"prompt": "Q", "completion": "A", "hint": "H"}, "field 'hint' is not read"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "the chosen answer is used"),
        ({"messages": [Q, A], "documents": [{"text": "D"}]}, "field 'documents' is not read"),
        ({"messages": [Q, A], "completion": "B"}, "field 'completion' is not read"),
        ({"messages": [Q, A], "chat_template_kwargs": {"think": 1}}, "'think' in chat_template"),
        ({"messages": turns("Q", "A", system="S"), "system_prompt": "T"}, "system turn replaces"),
        ({"messages": [Q, A | {"content": {"a": 1}}]}, "content is a JSON value"),
        ({"messages": [Q, NULL_CALL]}, "a null argument"),
    ],
)
def test_what_is_ignored_or_guessed_is_said(record, note):
    ((found, count),) = _read(record, chat("bytes", REASONING))[1].items()
    assert (note in found, count) == (True, 1)


@pytest.mark.parametrize(
    "reading", ["m.lang", "m['lang']", "m.get('lang')", "m | tojson", "dict(m).lang"]
)
def test_a_field_that_the_template_reads_is_not_named(reading):
    template = CHATML.replace(
        "m.content", f"m.content + ({reading} if m.role == 'user' and 'lang' in m else '')"
    )
    text, notes = _read({"messages": [Q | {"lang": "Scots"}, A]}, chat("bytes", template))
    assert ("Scots" in text, notes) == (True, {})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q"}, "prompt and completion"),
        ({"chosen": "Human: Q Assistant: A", "rejected": "-"}, "no question"),
        ({"messages": [Q, A], "chosen": "B"}, "chosen holds another"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "pairs"),
        ({"messages": [Q, A | {"train": True, "loss": 0}]}, "loss and train disagree"),
        ({"messages": [Q, {"role": "tool_call", "content": "{oops"}]}, "Turn 2: The tool_calls"),
        ({"messages": [Q, A | {"function_calls": "open('x').read()"}]}, "Turn 2: The tool_calls"),
        ({"messages": [Q, A | {"function_call": {"name": "f", "arguments": "{"}}]}, "not JSON"),
        ({"messages": [Q, A], "tools": {"name": "add"}}, "Give a list"),
        ({"messages": [Q, A], "audios": ["a.wav"]}, "has audio"),
    ],
)
def test_an_unclear_record_is_refused(record, message):
    with pytest.raises(MegatokError, match=message):
        _read(record, chat("bytes", REASONING))


@pytest.mark.parametrize("label", [False, 0, 0.0, "false", "FALSE", "0", " no"], ids=repr)
@pytest.mark.parametrize("name", ["label", "Label", "kto_tag"])
def test_an_undesirable_answer_is_left_out_in_every_shape(name, label):
    for record in (
        {"prompt": "Q", "completion": "A"},
        {"instruction": "R", "output": "B", "history": [["Q", "A"]]},
        {"messages": [Q, A, R, B]},
        {"conversations": [{"from": "human", "value": "Q"}], "completion": "A"},
    ):
        text, notes = _read(record | {name: label})
        assert (text, notes["records with the label false, which are not trained"]) == ("", 1)


CITING = "{% for each in documents or [] %}{{ each.text }};{% endfor %}" + REASONING


@pytest.mark.parametrize("stored", [lambda value: value, _dumps], ids=["as is", "as text"])
def test_a_records_fields_reach_a_template_that_reads_them(stored):
    tok, given = chat("bytes", CITING), {"documents": [{"text": "D"}], "enable_thinking": False}
    record = {"messages": [Q, A], **{name: stored(value) for name, value in given.items()}}
    text, notes = _read(record, tok)
    assert text.startswith("D;")
    assert (text, notes) == (_read({"messages": [Q, A], "chat_template_kwargs": given}, tok)[0], {})


def test_a_misspelt_option_is_refused():
    tok, options = chat("bytes", REASONING), {"enable_thinkng": False}
    with pytest.raises(ConfigError, match="Give 'enable_thinking'"):
        ConversationSamples(template_options=options).check(tok)
    with pytest.raises(ConfigError, match="Give 'enable_thinking'"):
        tok.encode_conversation([Q, A], template_options=options)


TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def _as_transformers(name, messages, tools=None):
    return rendered_by_transformers(trl_chat(name), trl_template(name), messages, tools=tools)


def _text(record, name):
    (sample,), notes, _ = samples_of(ConversationSamples(), trl_chat(name), record)
    assert not notes
    return trl_chat(name).detokenize(sample.ids)


@pytest.mark.parametrize("given", [{"tools": TOOLS}, {"functions": _dumps(FUNCTIONS)}], ids=list)
def test_tools_in_the_system_turn_are_used(given):
    (system,) = turns(system="S")
    expected = _as_transformers("qwen2_5", [system, Q, A], TOOLS)
    assert _text({"messages": [system | given, Q, A]}, "qwen2_5") == expected


def _calling(name, arguments, **more):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **more}


@pytest.mark.parametrize("stored", [_dumps(_dumps({"days": 2})), {"days": 2.0}], ids=str)
def test_arguments_are_trained_as_they_were_meant(stored):
    expected = _as_transformers("qwen2_5", [Q, _calling("tide", {"days": 2})], TOOLS)
    assert _text({"messages": [Q, _calling("tide", stored)], "tools": TOOLS}, "qwen2_5") == expected
    assert "2.0" in _text({"messages": [Q, _calling("tide", {"days": 2.0})]}, "qwen2_5")


def test_an_xlam_record_gives_a_call_and_a_schema():
    given = {"port": {"type": "str"}, "days": {"type": "List[int], optional"}}
    record = {
        "query": "Q",
        "answers": _dumps([{"name": "tide", "arguments": {"port": "Oban"}}]),
        "tools": _dumps([{"name": "tide", "parameters": given}]),
    }
    properties = {"port": {"type": "string"}, "days": {"type": "array"}}
    schema = {"type": "object", "properties": properties, "required": ["port"]}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": schema}}]
    expected = _as_transformers("qwen2_5", [Q, _calling("tide", {"port": "Oban"})], tools)
    assert _text(record, "qwen2_5") == expected


def test_a_thinking_part_is_reasoning():
    parts = [
        {"type": "thinking", "thinking": "Why", "signature": "-"},
        {"type": "text", "text": "A"},
    ]
    expected = _as_transformers("qwen3", [Q, A | {"reasoning_content": "Why"}])
    assert _text({"messages": [Q, A | {"content": parts}]}, "qwen3") == expected


def test_answers_after_another_prompt_than_a_servers_are_counted_with_their_remedy():
    tok, record = trl_chat("qwen3"), {"messages": [Q, A, R, B]}
    assert not samples_of(ConversationSamples(), tok, record).notes
    options = {"template_options": {"enable_thinking": False}}
    ((note, count),) = samples_of(ConversationSamples(**options), tok, record).notes.items()
    assert ("--split-turns" in note, count) == (True, 1)
    assert not samples_of(ConversationSamples(**options, split_turns=True), tok, record).notes


@pytest.mark.parametrize(
    "answer", [A | {"reasoning_content": "Why"}, A | {"content": "<think>Why</think>A"}], ids=str
)
def test_reasoning_is_trained_where_the_generation_prompt_closes_an_empty_block(answer):
    always = REASONING.replace("loop.index0 > state.last_question", "true")
    tok = SFTTokenizer(
        chat("bytes", REASONING), chat_template=always.replace("enable_thinking is false", "true")
    )
    text, notes = _read({"messages": [Q, A, R, answer]}, tok)
    assert "<think></think>[A<|im_end|>\n]" in text
    assert text.endswith("assistant\n<think>[Why</think>A<|im_end|>\n]")
    assert notes == {"turns trained after another prompt than a server gives": 1}
