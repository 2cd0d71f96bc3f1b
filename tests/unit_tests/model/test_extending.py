"""`megatok extend --model`."""

import json
import math
import random
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

from megatok import build_tokenizer
from megatok.data import IndexedReader, PackedSFTDataset, preprocess, to_dataset
from megatok.data.records.pretokenized import PretokenizedSamples
from megatok.data.store.checks.verify import verify
from megatok.errors import MismatchError
from megatok.model import (
    bits_per_byte,
    grow_embeddings,
    load_adapter,
    save_adapter,
    train_only_rows,
)
from megatok.tokenizer import SFTTokenizer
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
        assert grow_embeddings(grown, tok, pad=False) == range(OLD, OLD + NEW)
        assert all(map(torch.equal, tables(model), tables(grown)))


def extended(run, model, letters, out):
    text = corpus(out.with_suffix(".jsonl"), letters)
    flags = ["--input", text, "--new-tokens", NEW, "--workers", 1, "--score-bytes", 0]
    run("extend", "--model", model, "--output", out, *flags)
    return out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_ids_of_a_grown_folder_are_new_until_they_are_trained(dtype, base, run, tmp_path):
    once = extended(run, base, "жук", tmp_path / "once")
    twice = extended(run, once, "γάτα", tmp_path / "twice")
    tok = build_tokenizer({"tokenizer_model": twice, "add_special_tokens": ["<tool>"]})

    def new_ids(trained):
        model = hf.AutoModelForCausalLM.from_pretrained(twice, dtype=dtype)
        model.get_input_embeddings().weight.data[trained] += 0.01
        return grow_embeddings(model, tok)

    end = OLD + 2 * NEW
    assert new_ids(slice(0)) == range(OLD, end + 1)
    assert new_ids(slice(OLD, OLD + NEW)) == range(OLD + NEW, end + 1)
    assert new_ids(slice(OLD, end)) == range(end, end + 1)


def test_lora_on_a_grown_folder_trains_its_rows_and_saves_its_stops(base, run, tmp_path):
    grown = extended(run, base, "жук", tmp_path / "grown")
    plain = build_tokenizer({"tokenizer_model": grown})
    tok = SFTTokenizer(plain, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert tok.pad == OLD + NEW
    own_stop = 7
    hf.GenerationConfig(eos_token_id=own_stop).save_pretrained(grown)
    model = hf.AutoModelForCausalLM.from_pretrained(grown)
    assert tok.stop_ids not in ([], [own_stop])

    new_ids = grow_embeddings(model, tok)
    assert new_ids == range(OLD, OLD + NEW)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    train_only_rows(model, new_ids)
    ids = torch.tensor([new_ids])
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    save_adapter(model, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "checkpoint")

    for folder in (tmp_path / "adapter", tmp_path / "checkpoint"):
        stops = hf.GenerationConfig.from_pretrained(folder)
        for served in (
            peft.AutoPeftModelForCausalLM.from_pretrained(folder, generation_config=stops),
            load_adapter(hf.AutoModelForCausalLM.from_pretrained(grown), folder),
        ):
            torch.testing.assert_close(served(ids).logits, model.eval()(ids).logits)
            for stop in (*tok.stop_ids, own_stop):
                bias = [[[stop], 99.0]]
                said = served.generate(input_ids=ids, max_new_tokens=3, sequence_bias=bias)
                assert said[0, NEW:].tolist() == [stop]


def test_data_from_before_an_extension_is_refused_if_its_text_gets_new_ids(base, run, tmp_path):
    grown = extended(run, base, "жук", tmp_path / "grown")
    old, new = (build_tokenizer({"tokenizer_model": each}) for each in (base, grown))
    marked = build_tokenizer({"tokenizer_model": base, "add_special_tokens": ["<tool>"]})
    ids = old.tokenize("жук кук")
    masked = [{"input_ids": ids, "labels": ids}]
    for name, inputs, samples in (
        ("russian", grown.with_suffix(".jsonl"), None),
        ("english", tmp_path / "english.jsonl", None),
        ("masked", write_records(tmp_path / "m.jsonl", masked), PretokenizedSamples(masked=True)),
    ):
        preprocess(inputs, tokenizer=old, output_dir=tmp_path / name, samples=samples, workers=1)

    def verified(name, tok):
        return verify(IndexedReader(name).dataset, tok)

    def rows(name, tok):
        return to_dataset(name, tokenizer=tok, cache_dir=tmp_path / "cache")

    def packed(name, tok):
        return PackedSFTDataset(name, tok, sequence_length=256)

    for use, name in ((verified, "russian"), (rows, "russian"), (packed, "masked")):
        assert len(use(tmp_path / name, marked))
        with pytest.raises(MismatchError, match=f"before the ids from {OLD} were added"):
            use(tmp_path / name, new)
    assert "tokenizer" in verified(tmp_path / "english", new)
    assert len(rows(tmp_path / "english", new)) == 300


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
