"""Preference pairs: two samples with one prompt, from every shape of record."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatok.data import IndexedReader, PackedSFTDataset, PreferenceSamples
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer import SFTTokenizer
from megatok.tools.cli import main
from tests.chat_templates import CALL, CHATML, chat, samples_of, trained_runs, trl_chat, turns
from tests.vocabularies import tokenizer

PLAIN = SFTTokenizer(tokenizer("bytes"), "identity")  # one id for each character
Q, A, R, B = turns(*"QARB")
X = B | {"content": "X"}


def _pair(record, tok=PLAIN, **options):
    samples, notes, _ = samples_of(PreferenceSamples(**options), tok, record)
    return [(tok.detokenize(ids), trained_runs(tok, ids, mask)) for ids, mask, *_ in samples], notes


def _sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [Q, A, R], "chosen": [B], "rejected": [X]},
        {"prompt": [Q, A, R], "chosen": "B", "rejected": "X"},
        {"chosen": [Q, A, R, B], "rejected": [Q, A, R, X]},
        {"chosen": json.dumps([Q, A, R, B]), "rejected": json.dumps([Q, A, R, X])},
        {"prompt": "Q", "chosen": [Q, A, R, B], "rejected": [Q, A, R, X]},
        {"messages": [Q, A, R, B], "chosen": [Q, A, R, B], "rejected": [Q, A, R, X]},
        {"messages": [Q, A, R, B], "chosen": "B", "rejected": "X"},
        {"messages": [Q, A, R, B], "rejected_response": "X"},
        {
            "conversations": list(map(_sharegpt, (Q, A, R))),
            "chosen": _sharegpt(B),
            "rejected": _sharegpt(X),
        },
        {"instruction": "R", "history": [["Q", "A"]], "chosen": "B", "rejected": "X"},
        {"chosen": f"{HH} B", "rejected": f"{HH} X"},
        {"prompt": HH, "chosen": " B", "rejected": " X"},
    ],
)
def test_every_shape_gives_the_chosen_side_and_then_the_rejected(record):
    assert _pair(record) == ([("QARB", ["B"]), ("QARX", ["X"])], {})
    assert PreferenceSamples().content(record) == PreferenceSamples().content(
        {"prompt": [Q, A, R], "chosen": "1", "rejected": "2"}
    )


@pytest.mark.parametrize(
    ("answers", "options", "kept", "note"),
    [
        (("ab", "xyzw"), {"max_length": 4}, ["QQab", "QQxy"], "cut to max_length"),
        (("ab", "xyzw"), {"max_length": 4, "too_long": "drop"}, [], "left out for max_length"),
        (("ab", "x" * 9999), {"max_length": 4, "too_long": "drop"}, [], "left out for max_length"),
        (("ab", "xy"), {"max_length": 2}, [], "left out with nothing to train on"),
        (("ab", ""), {}, [], "left out with nothing to train on"),
        (("ab", "ab"), {}, [], "pairs left out, as their sides come out equal"),
        (("abc", "abx"), {"max_length": 4}, [], "pairs left out, as their sides come out equal"),
    ],
)
def test_a_pair_is_kept_cut_or_left_out_whole(answers, options, kept, note):
    found, notes = _pair({"prompt": "QQ", "chosen": answers[0], "rejected": answers[1]}, **options)
    assert ([text for text, _ in found], notes) == (kept, {note: 1})


TEXTS = st.lists(st.sampled_from(["Oban", " tide", "\n", " ", "猫", "<|im_end|>"]), max_size=3)


@given(texts=st.tuples(*[TEXTS.map("".join)] * 3))
def test_the_prompts_ids_are_the_same_on_both_sides(texts):
    tok, record = (
        chat("smollm2", CHATML),
        dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)),
    )
    sides = samples_of(PreferenceSamples(), tok, record).samples
    assert len(sides) == (0 if texts[1] == texts[2] else 2)
    assert len({tuple(side.ids[: side.mask.argmax()]) for side in sides}) <= 1
    for side, answer in zip(sides, texts[1:], strict=False):
        assert side.ids.tolist() == tok.encode_conversation(turns(texts[0], answer)).ids.tolist()
        assert side.mask[side.mask.argmax() :].all()


def test_reasoning_on_one_side_alone_leaves_one_prompt():
    record = {"prompt": [Q], "chosen": [A | {"reasoning_content": "Why"}], "rejected": [X]}
    tok = SFTTokenizer(trl_chat("glm5"), special_tokens=["<think>", "</think>"])
    (chosen, rejected), _ = _pair(record, tok)
    assert (chosen[1], rejected[1]) == (["<think>Why</think>A<|user|>"], ["</think>X<|user|>"])


def test_a_prompt_that_the_template_rewrites_for_one_side_is_refused():
    call = {"role": "assistant", "reasoning_content": "Why", "tool_calls": [CALL]}
    prompt = [Q, call, {"role": "tool", "content": "1"}]
    with pytest.raises(MegatokError, match="writes the prompt differently"):
        _pair({"prompt": prompt, "chosen": [A], "rejected": [X, R, B]}, trl_chat("qwen3"))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, A]}, "no rejected answer"),
        ({"chosen": [Q, A], "rejected": [R, X]}, "part at turn 1, a user turn"),
    ],
)
def test_what_is_no_pair_is_refused(record, message):
    with pytest.raises(MegatokError, match=message):
        _pair(record)


def test_the_commands_write_and_show_pairs_and_sft_refuses_them(tmp_path, capsys, monkeypatch):
    records = [
        {"prompt": "Port?", "chosen": each, "rejected": "No\nidea"} for each in ("Oban", "No\nidea")
    ]
    (tmp_path / "in.json").write_text(json.dumps(records))
    PLAIN.save_pretrained(tmp_path / "tok")
    flags, name = ["--tokenizer-model", f"{tmp_path}/tok"], f"{tmp_path}/out_preferences_ids"
    files = ["--input", f"{tmp_path}/in.json", "--output-prefix", f"{tmp_path}/out", "--workers=1"]
    assert main(["preprocess", *flags, *files, "--conversations", "--preferences"]) == 0
    assert IndexedReader(name).document_index.tolist() == [0, 2, 2]
    capsys.readouterr()
    monkeypatch.setenv("COLUMNS", "43")
    assert main(["inspect", name, "--document", "0", *flags]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Port?",
        f"{'chosen':20} | rejected",
        f"{'Oban':20} | No",
        f"{'':20} | idea",
    ]
    with pytest.raises(ConfigError, match="rejected answers too"):
        PackedSFTDataset(name, PLAIN, sequence_length=64)
