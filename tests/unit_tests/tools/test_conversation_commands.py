"""`megatok preprocess --conversations` and `megatok encode --conversation`."""

import json
import os
import re

import pytest

from megatok.data import IndexedReader
from megatok.tokenizer import MultimodalTokenizer
from megatok.tools.cli import main
from tests.chat_templates import REASONING, trained_runs, turns
from tests.command import megatok
from tests.vocabularies import tokenizer

TOK = MultimodalTokenizer(
    tokenizer("bytes"),
    "default",
    ["<image>", "<|im_start|>", "<|im_end|>"],
    "",
    chat_template=REASONING,
)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    TOK.save_pretrained(folder)
    return ["--tokenizer-model", folder]


def _write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_preprocess_writes_ids_and_mask_and_counts_what_it_left_out(flags, tmp_path):
    records = [
        {"messages": turns("1", "<think>x</think>A", "2", "B")},
        {"messages": turns("Q" * 200, "A")},
        {"conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "C"}]},
    ]
    source = _write(tmp_path / "chats.jsonl", records)
    done = megatok(
        *("preprocess", *flags, "--conversations", "--input", source, "--workers", 2),
        *("--output-prefix", tmp_path / "out", "--max-length", 100, "--image-tokens", 3),
        *("--template-options", '{"enable_thinking": false}'),
    )
    ids, mask = (IndexedReader(tmp_path / f"out_conversations_{name}") for name in ("ids", "mask"))
    assert [trained_runs(TOK, ids[i], mask[i]) for i in range(len(ids))] == [
        ["A<|im_end|>\n", "B<|im_end|>\n"],
        ["C<|im_end|>\n"],
    ]
    assert "<image>" * 3 in TOK.detokenize(ids[1])
    for note in ("left out with nothing to train on", "turns whose reasoning the template strips"):
        assert re.search(rf"{note}\W+1\b", done.stdout + done.stderr)


def test_split_turns_gives_a_record_several_samples(flags, tmp_path):
    records = [{"instruction": "2", "output": "B", "history": [["1", "<think>x</think>A"]]}]
    source = _write(tmp_path / "chats.jsonl", records)
    arguments = ("--conversations", "--split-turns", "--output-prefix", tmp_path / "out")
    main(["preprocess", *map(str, (*flags, "--input", source, "--workers", 1, *arguments))])
    ids = IndexedReader(tmp_path / "out_conversations_ids")
    assert ids.document_index.tolist() == [0, 2]
    assert [trained_runs(TOK, ids[i], ids.mask[i]) for i in range(2)] == [
        ["<think>x</think>A<|im_end|>\n"],
        ["<think></think>B<|im_end|>\n"],
    ]


def test_a_bad_conversation_is_named_and_nothing_is_written(flags, tmp_path):
    records = [{"messages": turns("Q", "A")}, {"messages": turns("<image>" * 2, "A"), "image": "a"}]
    source = _write(tmp_path / "chats.jsonl", records)
    arguments = ("preprocess", *flags, "--input", source, "--output-prefix", tmp_path / "out")
    error = megatok(*arguments, "--conversations", fails=True).stderr
    assert re.search(r"chats\.jsonl\D+2\b.*2 <image> placeholder", error)
    assert not list(tmp_path.glob("*.bin"))
    assert "without --conversations" in megatok(*arguments, "--max-length", 9, fails=True).stderr


def test_encode_shows_what_is_trained(flags, tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(turns("Q\x1b[2J", "A"), indent=2), encoding="utf-8-sig")
    arguments = ("encode", *flags, "--conversation", path)
    environment = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "FORCE_COLOR")}

    plain = megatok(*arguments, env=environment).stdout
    assert "Q\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[<think></think>A<|im_end|>\n]]" in plain
    coloured = megatok(*arguments, env=environment | {"FORCE_COLOR": "1"}).stdout
    assert re.findall("\x1b\\[1;32m(.*?)\x1b", coloured, re.S) == ["<think></think>A<|im_end|>↵\n"]
    shown = json.loads(megatok(*arguments, "--json").stdout)
    assert shown["trained"] == trained_runs(TOK, shown["ids"], shown["mask"])


def test_encode_reads_what_preprocess_reads(flags, tmp_path, capsys):
    (tmp_path / "chats.csv").write_text("instruction,output\nQ,A\n")
    main(["encode", *map(str, (*flags, "--conversation", tmp_path / "chats.csv", "--json"))])
    assert json.loads(capsys.readouterr().out)["trained"] == ["<think></think>A<|im_end|>\n"]
