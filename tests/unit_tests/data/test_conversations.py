"""Records of conversations as samples: their length, split turns, images, and the engine."""

import json
import re
from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatok.data import ConversationSamples
from megatok.data.records import conversations
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.engines.encoder import Encoder, reference_share
from tests.chat_templates import (
    CHATML,
    LLAMA3,
    MARKERS,
    MISTRAL,
    REASONING,
    TOOLS,
    chat,
    rendered_by_transformers,
    samples_of,
    tool_use,
    trained_runs,
    trl_chat,
    trl_template,
    turns,
)
from tests.vocabularies import tokenizer

PLAIN = SFTTokenizer(tokenizer("bytes"), "identity")  # one id for each character
VISION = MultimodalTokenizer(tokenizer("bytes"), "identity", ["<image>"], "internvl")


def _samples(tok, record, **options):
    samples, notes, _ = samples_of(ConversationSamples(**options), tok, record)
    return [(tok.detokenize(ids), trained_runs(tok, ids, mask)) for ids, mask, *_ in samples], notes


def test_sharegpt_records_give_the_samples_of_openai_records():
    said = [
        ("human", "1 + 0?"),
        ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
        ("observation", "result: 1"),
        ("gpt", "It is 1."),
    ]
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in said],
        "system": "S",
        "tools": json.dumps(TOOLS),
    }
    openai = {"messages": [*turns(system="S"), *tool_use()[:4]], "tools": TOOLS}
    samples, _ = _samples(chat("bytes", REASONING), sharegpt)
    assert samples == _samples(chat("bytes", REASONING), openai)[0]
    assert "Adds <a> & é" in samples[0][0]
    assert len(samples[0][1]) == 2


def test_a_tables_nulls_and_openais_weights_are_understood():
    messages = [{**turn, "tool_calls": None, "weight": None} for turn in turns(*"qAqB")]
    messages[1]["weight"] = 0
    record = {"messages": messages, "conversations": None, "tools": None, "images": None}
    assert _samples(PLAIN, record)[0] == [("qAqB", ["B"])]


def test_a_records_template_options_replace_those_of_the_run():
    tok, record = chat("bytes", REASONING), {"messages": turns("Q", "A")}
    run = {"template_options": {"enable_thinking": False}}
    assert _samples(tok, record, **run)[0][0][1] == ["A<|im_end|>\n"]
    record["chat_template_kwargs"] = {"enable_thinking": True}
    assert _samples(tok, record, **run)[0][0][1] == ["<think></think>A<|im_end|>\n"]


def test_a_template_that_prints_the_date_gives_the_same_sample_on_any_day():
    tok = chat("bytes", "{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert _samples(tok, {"messages": turns("Q", "A")})[0][0][0].startswith("01 Jan 2025")


@pytest.mark.parametrize(
    ("options", "samples", "note"),
    [
        ({"max_length": 53}, [("q" * 50 + "abc", ["abc"])], None),
        ({"max_length": 52}, [("q" * 50 + "ab", ["ab"])], "cut to max_length"),
        ({"max_length": 52, "too_long": "drop"}, [], "left out for max_length"),
        ({"max_length": 32}, [], "left out with nothing to train on"),
        ({"append_eod": True}, [("q" * 50 + "abc<eod>", ["abc<eod>"])], None),
    ],
)
def test_the_length_policy(options, samples, note):
    found = _samples(PLAIN, {"messages": turns("q" * 50, "abc")}, **options)
    assert found == (samples, {note: 1} if note else {})


def test_no_second_eod_is_appended():
    samples, _ = _samples(PLAIN, {"messages": turns("q", "a<eod>\n")}, append_eod=True)
    assert samples == [("qa<eod>\n", ["a<eod>\n"])]


@pytest.mark.parametrize("conversation", [turns("Q") * 300, turns("", "A"), turns("", "")])
def test_a_sample_without_a_trained_label_is_left_out(conversation):
    assert _samples(PLAIN, {"messages": conversation}) == (
        [],
        {"left out with nothing to train on": 1},
    )


@pytest.mark.parametrize("limit", range(3, 20))
def test_an_image_and_its_tags_are_never_cut(limit):
    record = {"messages": turns("q", "A", "<image>", "BBBB"), "image": "a.png", "image_tokens": 4}
    if limit < 2 + len("<img>") + 4 + len("</img>"):
        with pytest.raises(MegatokError, match="inside image 1"):
            _samples(VISION, record, max_length=limit)
    else:
        assert f"<img>{'<image>' * 4}</img>" in _samples(VISION, record, max_length=limit)[0][0][0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "A"}, "no messages and no conversations"),
        ({"messages": "A"}, "Give a list"),
        ({"conversations": [{"from": "bard", "value": "A"}]}, "role 'bard'"),
        ({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}, "only 0 or 1"),
        ({"messages": turns("Q", system="S"), "system": "T"}, "both a system field"),
        ({"messages": turns("<image><image>", "A"), "images": ["a.png"]}, "2 <image>"),
        ({"messages": turns("Q" * 99, "A")}, "has 100 ids"),
    ],
)
def test_bad_records_are_refused(record, message):
    with pytest.raises(MegatokError, match=message):
        _samples(VISION, record, max_length=99, too_long="error")


def _thinking(*answers):
    texts = (text for said in answers for text in ("Q", f"<think>Why {said}</think>{said}"))
    return turns(*texts)


def test_split_turns_trains_the_reasoning_of_every_turn_once():
    tok, messages = trl_chat("qwen3"), _thinking(*"ABCD")
    messages[3]["weight"] = 0
    whole, notes = _samples(tok, {"messages": messages})
    assert "".join(whole[0][1]).count("<think>") == 1
    assert notes == {"turns whose reasoning the template strips": 2}

    samples, notes = _samples(tok, {"messages": [*messages, *turns("Bye")]}, split_turns=True)
    assert samples == [
        (
            rendered_by_transformers(tok, trl_template("qwen3"), messages[:end]),
            [f"<think>\nWhy {said}\n</think>\n\n{said}<|im_end|>\n"],
        )
        for said, end in (("A", 2), ("C", 6), ("D", 8))
    ]
    assert not notes


def test_split_turns_applies_the_length_policy_to_each_sample():
    record, options = {"messages": turns(*"qAqBqC")}, {"split_turns": True, "max_length": 5}
    kept = [("qA", ["A"]), ("qAqB", ["B"])]
    assert _samples(PLAIN, record, **options) == (kept, {"left out with nothing to train on": 1})
    assert _samples(PLAIN, record, **options, too_long="drop")[1] == {"left out for max_length": 1}


def test_split_turns_has_limits(monkeypatch):
    with pytest.raises(ConfigError, match="Drop one"):
        ConversationSamples(split_turns=True, last_turn_only=True)
    with pytest.raises(MegatokError, match="limit of 1,000 turns"):
        _samples(PLAIN, {"messages": turns(*"x" * 1002)}, split_turns=True)
    monkeypatch.setattr(conversations, "MAX_SPLIT_CHARACTERS", 11)
    with pytest.raises(MegatokError, match="limit of 11 characters"):
        _samples(PLAIN, {"messages": turns(*"x" * 6)}, split_turns=True)


@pytest.mark.parametrize("messages", [turns(*"x" * 100_000), turns("x" * 100_000, "A")], ids=len)
def test_a_huge_conversation_is_refused_by_its_beginning(messages, monkeypatch):
    tok, seen = SFTTokenizer(tokenizer("bytes"), "identity"), []
    encode = tok.encode_spans
    monkeypatch.setattr(
        tok, "encode_spans", lambda text, **options: seen.append(text) or encode(text, **options)
    )
    with pytest.raises(MegatokError, match="far more ids"):
        _samples(tok, {"messages": messages}, max_length=10, too_long="error")
    assert _samples(tok, {"messages": messages}, max_length=10, too_long="drop")[0] == []
    assert 0 < max(map(len, seen)) < 3000


def test_a_huge_conversation_is_cut_without_encoding_the_rest():
    tok, encoder = _with_engine("smollm2")
    record = {"messages": turns(*["A few plain words."] * 2000)}
    whole, usage = ConversationSamples().encode(tok, record), Counter()
    (result,) = ConversationSamples(max_length=100).encode_records(tok, encoder, [record], usage)
    ((ids, mask, *_),) = result.samples
    assert (ids.tolist(), mask.tolist()) == (whole.ids[:100].tolist(), whole.mask[:100].tolist())
    assert result.notes == {"cut to max_length": 1}
    assert 0 < usage.total() < 6000


def test_a_huge_text_that_the_template_strips_does_not_make_a_sample_too_long():
    messages = turns("Q", f"<think>{'x' * 100_000}</think>A", "Q", "B")
    samples, _ = _samples(
        trl_chat("qwen3"), {"messages": messages}, max_length=99, too_long="error"
    )
    assert len(samples) == 1


def _source_fields(tok, record, **options):
    return samples_of(ConversationSamples(**options), tok, record).fields


def test_a_record_keeps_the_paths_and_positions_of_its_images():
    messages = turns("<image><image>q", "A", "<image>", "B")
    record = {"messages": messages, "images": ["a.png", {"bytes": b"-"}, {"path": "c.png"}]}
    tok = MultimodalTokenizer(tokenizer("bytes"), "identity", ["<image>"], "")
    assert _source_fields(tok, record | {"image_tokens": [2, 3, 1]}, split_turns=True) == {
        "images": ["a.png", None, "c.png"],
        "image_positions": [[[0, 2], [2, 5]], [[0, 2], [2, 5], [7, 8]]],
    }
    assert _source_fields(tok, record, max_length=4)["image_positions"] == [[[0, 1], [1, 2]]]


def test_paths_may_stand_in_the_parts_and_videos_beside_images():
    parts = [{"type": "video", "path": "v.mp4"}, {"type": "image_url", "image_url": {"url": "a"}}]
    tok, record = trl_chat("qwen2_5_vl"), {"messages": turns(parts, "A")}
    fields = _source_fields(tok, record, image_tokens=2)
    ids = ConversationSamples(image_tokens=2).encode(tok, record).ids
    assert (fields["images"], fields["videos"]) == (["a"], ["v.mp4"])
    for kind in ("image", "video"):
        (((start, stop),),) = fields[f"{kind}_positions"]
        assert tok.detokenize(ids[start:stop]) == f"<|{kind}_pad|>" * 2
    listed = {"messages": turns("<video><image>", "A"), "images": ["a"], "video": "v.mp4"}
    assert _source_fields(tok, listed, image_tokens=2) == fields


def test_images_without_placeholders_open_the_first_question():
    samples, notes = _samples(VISION, {"messages": turns("Q", "A"), "images": ["a", "b"]})
    assert samples == [("<img><image></img>" * 2 + "QA", ["A"])]
    assert "go before the question" in next(iter(notes))


ODD_TEXTS = st.lists(
    st.sampled_from(
        [
            *(
                "Hello",
                " wide",
                " world.",
                "\n",
                "  ",
                "\t",
                "猫",
                "🦊",
                "e\u0301",
                "\u088f",
                "2024",
            ),
            *("<|im_end|>", "</s>", "[INST]", "<|eot_id|>", "<image>", "<", "\x04"),
        ]
    ),
    max_size=5,
).map("".join)


@cache
def _with_engine(vocabulary):
    template = {"smollm2": CHATML, "llama3": LLAMA3, "mistral": MISTRAL}[vocabulary]
    tok = MultimodalTokenizer(
        tokenizer(vocabulary),
        "default",
        ["<image>", *MARKERS[template]],
        "nvlm",
        chat_template=template,
    )
    encoder = Encoder(tok.describe(), tok, refusal=None)
    assert encoder.load(spans=True) != "reference"
    return tok, encoder


@pytest.mark.parametrize("vocabulary", ["smollm2", "llama3", "mistral"])
@given(batch=st.lists(st.tuples(*[ODD_TEXTS] * 4), max_size=6), split_turns=st.booleans())
def test_the_engine_gives_the_samples_notes_and_errors_of_the_reference(
    vocabulary, batch, split_turns
):
    tok, encoder = _with_engine(vocabulary)
    kind = ConversationSamples(split_turns=split_turns, image_tokens=2)
    records = [{"messages": turns(*texts)} for texts in batch]
    for record, result in zip(records, kind.encode_records(tok, encoder, records), strict=True):
        if isinstance(result, MegatokError):
            with pytest.raises(MegatokError, match=re.escape(str(result))):
                samples_of(kind, tok, record)
            continue
        expected, notes, _ = samples_of(kind, tok, record)
        assert [(each.ids.tolist(), each.mask.tolist()) for each in result.samples] == [
            (each.ids.tolist(), each.mask.tolist()) for each in expected
        ]
        assert result.notes == notes


@pytest.mark.parametrize("vocabulary", ["smollm2", "llama3", "mistral"])
def test_ordinary_conversations_do_not_reach_the_reference(vocabulary):
    tok, encoder = _with_engine(vocabulary)
    records, usage = [{"messages": turns("Où est le 猫?", "Here, x < y.")}] * 20, Counter()
    ConversationSamples().encode_records(tok, encoder, records, usage)
    assert usage
    assert reference_share(usage) is None


def test_a_holdout_sees_one_content_in_every_shape():
    content = ConversationSamples().content
    sharegpt = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 1}]
    expected = content({"messages": turns("Q", "A"), "id": 1})
    assert (
        content({"conversations": sharegpt}) == content({"prompt": "Q", "output": "A"}) == expected
    )
    assert content({"messages": turns([{"type": "text", "text": "Q"}], "A")}) == expected
    assert content({"messages": turns("Q", "B"), "id": 1}) != expected


def test_a_tokenizer_for_documents_is_refused():
    with pytest.raises(ConfigError, match="SFTTokenizer"):
        ConversationSamples().check(tokenizer("bytes"))
