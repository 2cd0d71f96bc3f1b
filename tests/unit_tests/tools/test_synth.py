import json

import pytest

from megatok import build_tokenizer
from megatok.data import IndexedReader
from tests.command import megatok
from tests.synthetic_rules import RULES, mask_of


def test_samples_are_printed_in_columns():
    lengths = ("--min-length", 2, "--max-length", 2)
    samples = megatok("synth", "--task", "addition", *lengths).stdout.split("\n\n")
    assert len(samples) == 3
    for sample in samples:
        rows = sample.replace("_", "<null>").splitlines()
        inputs, labels, mask = (row.split()[1:] for row in rows)
        assert inputs.index("V0") == 2
        assert labels == RULES["addition"](inputs, 2)
        assert list(map(int, mask)) == mask_of(labels)


def test_json_lines_follow_the_rule_and_can_be_preprocessed(tmp_path):
    path, folder = tmp_path / "samples.jsonl", tmp_path / "symbols"
    command = ("synth", "--task", "decode-recall", "--seed", 7)
    megatok(*command, "--samples", 1000, "--output", path, "--save-tokenizer", folder)
    samples = list(map(json.loads, path.read_text().splitlines()))
    assert len({sample["input"] for sample in samples}) == 1000
    tok = build_tokenizer({"tokenizer_model": folder})
    for sample in samples:
        labels = RULES["decode-recall"](sample["input"].split(), 16)
        assert (sample["output"].split(), sample["mask"]) == (labels, mask_of(labels))
        assert sample["output_ids"] == tok.tokenize(sample["output"])
        scored = zip(sample["output_ids"], sample["mask"], strict=True)
        assert sample["labels"] == [each if kept else -100 for each, kept in scored]
    printed = megatok(*command, "--output", "-").stdout
    assert list(map(json.loads, printed.splitlines())) == samples[:3]

    corpus = ("--input", path, "--json-keys", "input", "--output-prefix", tmp_path / "out")
    megatok("preprocess", "--tokenizer-model", folder, *corpus, "--append-eod")
    data = IndexedReader(tmp_path / "out_input_document")
    expected = [[*sample["input_ids"], 19] for sample in samples]
    assert [data[place].tolist() for place in range(len(data))] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--min-length", 3], "at least 6"), (["--samples", -1], "--samples is -1")],
)
def test_bad_flags_write_nothing(tmp_path, flags, message):
    outputs = ("--output", tmp_path / "samples.jsonl", "--save-tokenizer", tmp_path / "symbols")
    done = megatok("synth", "--task", "decode-recall-last", *flags, *outputs, fails=True)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
