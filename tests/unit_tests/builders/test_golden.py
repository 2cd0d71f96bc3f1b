"""Ids, sizes and special ids as recorded from Megatron-LM's two tokenizer systems."""

import json
from argparse import Namespace
from pathlib import Path

import pytest

from megatok import build_tokenizer
from tests.vocabularies import package_file, tekken_list

GOLDEN = Path(__file__).parents[2] / "golden" / "ids.jsonl"
ROWS = [json.loads(line) for line in GOLDEN.read_text().splitlines()]


def locate(value):
    if not isinstance(value, str):
        return value
    if value.endswith("#vocab"):
        return tekken_list()
    if value.startswith("mistral-common:"):
        return package_file("mistral_common", "data/" + value.partition(":")[2])
    return value.removeprefix("hub:")


@pytest.mark.parametrize(
    "row", ROWS, ids=lambda row: "{tokenizer_type}-{megatron_compat}".format(**row["args"])
)
def test_it_matches_megatron(row):
    args = Namespace(**{name: locate(value) for name, value in row["args"].items()})
    tok = build_tokenizer(args)
    assert {text: tok.tokenize(text) for text in row["ids"]} == row["ids"]
    assert (tok.vocab_size, args.padded_vocab_size) == (row["vocab_size"], row["padded_vocab_size"])
    assert {role: getattr(tok, role) for role in row["special_ids"]} == row["special_ids"]
