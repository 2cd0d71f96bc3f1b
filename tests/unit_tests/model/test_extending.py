"""`megatok extend --model`."""

import json
import math
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from megatok import build_tokenizer
from megatok.model import bits_per_byte, grow_embeddings
from megatok.vocabulary import extend, train_bpe
from tests.motion_models import tables, tiny_llama
from tests.stored_data import write_records

EXAMPLE = Path(__file__).parents[3] / "examples" / "extend_model.py"
OLD, NEW = 300, 20


def corpus(path, letters):
    draw = random.Random(0)
    words = ["".join(draw.choices(letters, k=draw.randint(2, 5))) for _ in range(60)]
    return write_records(path, [{"text": " ".join(draw.choices(words, k=40))} for _ in range(300)])


@pytest.fixture
def base(tmp_path):
    """The folder of a model with spare rows, and its tokenizer."""
    english = corpus(tmp_path / "english.jsonl", "abcde")
    train_bpe(english, vocab_size=OLD, workers=1).tokenizer.save_pretrained(tmp_path / "base")
    tiny_llama(OLD + 5, tied=False).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def by_transformers(folder, texts):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tok, nats = hf.AutoTokenizer.from_pretrained(folder), 0
    for text in texts:
        ids = torch.tensor([[tok.eos_token_id, *tok.encode(text)]])
        nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    return pytest.approx(nats / math.log(2) / len("".join(texts).encode()))


def test_the_grown_model_is_saved_with_rows_from_the_old_pieces(base, run, tmp_path):
    mixed, out = corpus(tmp_path / "mixed.jsonl", "abжук"), tmp_path / "out"
    flags = ["--input", mixed, "--new-tokens", NEW, "--output", out, "--workers", 1, "--json"]
    report = json.loads(run("extend", "--model", base, "--score-bytes", "1M", *flags))

    old, new = (hf.AutoTokenizer.from_pretrained(folder) for folder in (base, out))
    grown = hf.AutoModelForCausalLM.from_pretrained(out)
    before = tables(hf.AutoModelForCausalLM.from_pretrained(base))
    for was, table in zip(before, tables(grown), strict=True):
        assert len(table) == len(new) == OLD + NEW
        assert torch.equal(table[:OLD], was[:OLD])
        assert len(table.unique(dim=0)) == len(table)
        for token_id in range(OLD, OLD + NEW):
            pieces = old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(token_id))
            mean = was[[piece.id for piece in pieces]].mean(0)
            assert torch.cosine_similarity(table[token_id], mean, dim=0) > 0.99

    tok = build_tokenizer({"tokenizer_model": base})
    held_out = extend(tok, mixed, new_tokens=NEW, workers=1).held_out
    assert report["scored_bytes"] == report["held_out_bytes"] > 0
    assert report["bits_per_byte"] == {
        "before": by_transformers(base, held_out),
        "after": by_transformers(out, held_out),
    }

    for tok in (new, build_tokenizer({"tokenizer_model": out})):  # the same, step by step
        model = hf.AutoModelForCausalLM.from_pretrained(base)
        assert grow_embeddings(model, tok, pad=False) == range(OLD, OLD + NEW)
        assert all(map(torch.equal, tables(model), tables(grown)))
        assert not grow_embeddings(grown, tok, pad=False)


def test_a_model_that_knows_nothing_needs_the_bits_of_an_id_for_each_byte():
    model, tok = tiny_llama(), build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
    model.lm_head.weight.data.zero_()
    model.config.max_position_embeddings = 8
    assert bits_per_byte(model, tok, ["longer than a window", "ёж"]) == pytest.approx(
        math.log2(259)
    )


def test_the_example_lowers_the_bits_per_byte_by_the_new_rows_alone(
    base, tmp_path, monkeypatch, capsys
):
    mixed, out = corpus(tmp_path / "mixed.jsonl", "abжук"), tmp_path / "out"
    flags = ["--model", base, "--input", mixed, "--new-tokens", NEW, "--output", out]
    monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, *flags])))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    start, trained = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert trained < start
    before, after = (tables(hf.AutoModelForCausalLM.from_pretrained(each)) for each in (base, out))
    assert all(torch.equal(a[:OLD], b[:OLD]) for a, b in zip(before, after, strict=True))
