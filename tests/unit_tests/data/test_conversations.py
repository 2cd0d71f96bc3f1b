"""Records of conversations as samples, and those samples as Megatron's packed rows."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from megatok.data import ConversationSamples, IndexedReader, PackedSFTDataset, preprocess
from megatok.data.samples.sft_dataset import MegatronPackedSFTDataset
from megatok.errors import ConfigError, FileError, MegatokError, MismatchError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.chat_templates import CHATML, REASONING, TOOLS, chat, tool_use, trained_runs, turns
from tests.vocabularies import tokenizer

PLAIN = SFTTokenizer(tokenizer("bytes"), "identity")  # one id for each character
VISION = MultimodalTokenizer(tokenizer("bytes"), "identity", ["<image>"], "internvl")


def _samples(tok, record, **options):
    notes = Counter()
    samples = list(ConversationSamples(**options).samples(tok, record, notes))
    return [(tok.detokenize(ids), trained_runs(tok, ids, mask)) for ids, mask in samples], notes


def _preprocess(folder, conversations, tok=PLAIN):
    source = folder / "chats.jsonl"
    source.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    samples = ConversationSamples()
    return preprocess([source], folder / "out", tok, samples=samples, workers=1).prefixes[0]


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


def test_a_tokenizer_for_documents_is_refused():
    with pytest.raises(ConfigError, match="SFTTokenizer"):
        ConversationSamples().check(tokenizer("bytes"))


def test_rows_are_shifted_and_packed(tmp_path):
    prefix = _preprocess(tmp_path, [turns("a", "BC"), turns("de", "FG")])
    (row,) = PackedSFTDataset(prefix, PLAIN, sequence_length=9)
    pad = PLAIN.pad
    assert {key: (value.tolist(), value.dtype) for key, value in row.items()} in [
        {
            "tokens": ([*tokens, pad, pad], torch.int64),
            "labels": ([*labels, pad, pad], torch.int64),
            "loss_mask": ([*mask, 0, 0], torch.float32),
            "position_ids": ([*range(first), *range(9 - first)], torch.int64),
            "cu_seqlens": ([0, first, *[9] * 8], torch.int32),
            "max_seqlen": (9 - first, torch.int32),
        }
        for first, tokens, labels, mask in [  # in either order
            (3, b"aBCdeFG", [*b"BC", pad, -100, *b"FG", pad], [1, 1, 0, 0, 1, 1, 0]),
            (4, b"deFGaBC", [-100, *b"FG", pad, *b"BC", pad], [0, 1, 1, 0, 1, 1, 0]),
        ]
    ]


def test_the_loss_mask_goes_by_position_where_pad_is_also_eos(tmp_path):
    prefix = _preprocess(tmp_path, [turns("q", "7<eod>8<eod>")])
    same_pad = ExtendedTokenizer(PLAIN, tokens=[], roles={"pad": "<eod>"})
    (row,) = PackedSFTDataset(prefix, same_pad, sequence_length=6, check_tokenizer=False)
    assert row["labels"].tolist() == [ord("7"), 256, ord("8"), 256, 256, 256]
    assert row["loss_mask"].tolist() == [1, 1, 1, 1, 0, 0]


CONVERSATIONS = [turns(f"{number}?", "A" * (number * 7 % 23 + 1)) for number in range(60)]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return _preprocess(tmp_path_factory.mktemp("chats"), CONVERSATIONS)


def _texts_in(rows):
    texts = []
    for row in rows:
        sizes = row["cu_seqlens"].unique_consecutive().diff().tolist()
        assert row["max_seqlen"] == max(sizes)
        texts += [PLAIN.detokenize(each, True) for each in row["tokens"].split(sizes)]
    return texts


@given(rooms=st.integers(7, 30), multiple=st.sampled_from([1, 2, 4]), seed=st.integers(0, 9))
def test_each_epoch_holds_every_sample_once_and_whole(prefix, rooms, multiple, seed):
    options = {"sequence_length": 4 * rooms, "multiple": multiple, "seed": seed}
    epoch = len(PackedSFTDataset(prefix, PLAIN, **options))
    rows = list(PackedSFTDataset(prefix, PLAIN, num_samples=2 * epoch, **options))
    expected = sorted(asked["content"] + said["content"] for asked, said in CONVERSATIONS)
    assert sorted(_texts_in(rows[:epoch])) == sorted(_texts_in(rows[epoch:])) == expected
    assert _texts_in(rows[:epoch]) != _texts_in(rows[epoch:])
    assert sum(row["loss_mask"].sum() for row in rows) == 2 * "".join(expected).count("A")
    assert all((row["cu_seqlens"] % multiple == 0).all() for row in rows)
    # Best-fit decreasing is known to need at most 11/9 of the fewest rows, and one more.
    needed = sum(-(-len(text) // multiple) * multiple for text in expected) / (4 * rooms)
    assert epoch <= needed * 11 / 9 + 1


def test_rows_stack_into_batches_and_the_dataset_pickles(prefix):
    dataset = PackedSFTDataset(prefix, PLAIN, sequence_length=64)
    batch = next(iter(torch.utils.data.DataLoader(pickle.loads(pickle.dumps(dataset)), 3)))
    assert (batch["cu_seqlens"].shape, batch["max_seqlen"].shape) == ((3, 65), (3,))
    assert torch.equal(batch["tokens"][2], dataset[2]["tokens"])


def test_megatrons_builder_splits_and_aligns_it(prefix):
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=64,
        blend=([str(prefix)], None),
        split="3,1,0",
        tokenizer=PLAIN,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        context_parallel_size=2,
    )
    builder = BlendedMegatronDatasetBuilder(
        MegatronPackedSFTDataset, [100, None, None], lambda: True, config
    )
    train, valid, _ = builder.build()
    assert len(train) == 100
    assert {int(text.split("?")[0]) for text in _texts_in(train)} == set(range(45))
    assert sorted(int(text.split("?")[0]) for text in _texts_in(valid)) == list(range(45, 60))
    assert all((row["cu_seqlens"] % 4 == 0).all() for row in valid)


def test_a_sample_that_fits_no_row_and_another_tokenizer_are_refused(prefix):
    with pytest.raises(ConfigError, match="--max-length 16"):
        PackedSFTDataset(prefix, PLAIN, sequence_length=16)
    with pytest.raises(MismatchError):
        PackedSFTDataset(prefix, tokenizer("null"), sequence_length=64)


def test_ids_without_their_own_mask_are_refused(prefix, tmp_path):
    other = Path(_preprocess(tmp_path, CONVERSATIONS[:5]))
    assert len(IndexedReader(other)) == 5
    for path in Path(prefix).parent.glob("*_mask.*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(FileError, match="is not the mask of"):
        PackedSFTDataset(other, PLAIN, sequence_length=64)
    for path in tmp_path.glob("*_mask.*"):
        path.unlink()
    with pytest.raises(FileError, match="no loss mask"):
        PackedSFTDataset(other, PLAIN, sequence_length=64)
