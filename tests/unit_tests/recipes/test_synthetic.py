import json
import pickle
import re
import runpy
from argparse import Namespace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from megatok import MegatokError
from megatok.recipes import synthetic
from megatok.tokenizer import SymbolicTokenizer
from tests.distributed import run_ranks
from tests.synthetic_rules import RULES, mask_of
from tests.vocabularies import BERT, GPT2

ROOT = Path(__file__).parents[3]
DRIVER = {
    "model": "hybrid",
    "num_vocab": 26,
    "num_numbers": 5,
    "p": 0.2,
    "min_train_length": 5,
    "max_train_length": 20,
    "min_eval_length": 10,
    "max_eval_length": 20,
    "sequence_length": 220,
    "train_batch_size": 8,
    "eval_batch_size": 4,
    "num_examples": 40,
}


def arguments(task="var-copy", **changes):
    return Namespace(**DRIVER | {"train_task": task} | changes)


def tokenizer_for(task="var-copy", **changes):
    synthetic.force_args(args := arguments(task, **changes))
    return synthetic.get_tokenizer(args)


def test_the_tasks_and_their_order():
    assert synthetic.task_choices == list(RULES)


def test_the_tokenizer_has_the_scripts_ids_and_attributes():
    tok = tokenizer_for(num_vocab=3, num_numbers=2)
    tokens = ["V0", "V1", "V2", "#5", "#6", "<bos>", "<eos>", "<null>"]
    assert dict(enumerate(tokens)) == tok.TO_STR == tok.symbolic.inv_vocab
    assert dict(zip(tokens, range(8), strict=True)) == tok.TO_TOKEN
    assert dict(enumerate("abc56$._")) == tok.TO_STRING
    assert tok.vocab.tolist() == tokens
    assert (tok.vocab_tokens, tok.number_tokens) == (tokens[:3], tokens[3:5])
    assert (tok.num_vocab, tok.num_numbers, len(tok)) == (3, 2, 8)
    assert (tok.bos_token, tok.eos_token, tok.null) == (5, 6, "<null>")
    assert tok(["#6", "V1"]).dtype == torch.int64
    assert tok.to_string(tok(tokens)) == tok.to_string(tokens, pytorch=False) == "abc56$._"
    assert tokenizer_for("decode-recall").number_tokens == ["#0", "#1"]
    with pytest.raises(KeyError, match="V3") as caught:
        tok(["V3"])
    assert isinstance(caught.value, MegatokError)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_decode_takes_rows_and_batches(kind):
    tok = tokenizer_for(num_vocab=3, num_numbers=2)
    assert tok.decode(kind([0, 3, 99])) == ["V0", "#5", "99"]
    assert tok.decode(kind([[0, 3], [7, -100]])) == [["V0", "#5"], ["<null>", "-100"]]


def test_every_token_has_a_short_form_of_its_own():
    tok = tokenizer_for(num_vocab=30, num_numbers=60)
    assert tok.to_string(["V25", "V26", "#5", "#6", "#56"], pytorch=False) == "z[V26]56[56]"
    assert len(set(tok.TO_STRING.values())) == len(tok)


def test_a_tokenizer_made_by_hand_keeps_its_ids():
    ids = {"<null>": 0, "<bos>": 1, "<eos>": 2, "cat": 7}
    batch = synthetic.EvalDataset(synthetic.Tokenizer(ids, ["cat"], []), "assoc-recall", 3, 2, 2)[0]
    assert batch["input"][0] == ["cat", "cat", "<null>"]
    assert batch["output_ids"][0].tolist() == [0, 7, 0]
    assert batch["labels"][0].tolist() == [-100, 7, -100]


@pytest.mark.parametrize(
    ("task", "words", "expected"),
    [
        ("var-copy", 26, {}),
        ("var-copy-rep", 26, {}),
        ("decode-recall", 26, {"num_vocab": 16, "num_numbers": 2}),
        ("decode-recall-last", 32, {"num_numbers": 2}),
        ("assoc-recall", 26, {"num_numbers": 0}),
        *(
            ("assoc-recall-mk", words, {"num_vocab": forced, "num_numbers": 0})
            for words, forced in [(16, 5), (25, 6), (26, 6), (30, 6), (64, 9)]
        ),
        (
            "addition",
            26,
            {"num_vocab": 2, "num_numbers": 10, "min_train_length": 18, "min_eval_length": 33}
            | {"max_train_length": 63, "max_eval_length": 63},
        ),
    ],
)
def test_forcing_is_in_place_and_a_second_call_changes_nothing(task, words, expected):
    args = arguments(task, num_vocab=words)
    for _ in range(3):
        assert synthetic.force_args(args) is None
        found = {name: getattr(args, name) for name in DRIVER}
        assert found == DRIVER | {"num_vocab": words} | expected
        args = Namespace(**json.loads(json.dumps(vars(args))))


def test_forcing_follows_later_changes():
    synthetic.force_args(args := arguments("addition"))
    args.max_train_length = 7
    synthetic.force_args(args)
    assert (args.min_train_length, args.max_train_length) == (18, 24)
    args.train_task = "decode-recall"
    synthetic.force_args(args)
    assert (args.num_vocab, args.min_train_length, args.max_train_length) == (16, 5, 7)


@pytest.mark.parametrize("task", RULES)
def test_the_drivers_defaults_work(task):
    args = arguments(task, min_train_length=6 if task == "decode-recall-last" else 5)
    synthetic.force_args(args)
    tok = synthetic.get_tokenizer(args)
    train = synthetic.get_train_dataset(args, tok)
    held_out = synthetic.get_eval_dataset(args, tok, args.min_eval_length, args.max_eval_length)
    for data, rows in ((train, 8), (held_out, 4)):
        assert len(data) == len(list(data)) == 40
        for batch in data:
            for name in ("input_ids", "output_ids", "mask", "labels"):
                assert (batch[name].shape, batch[name].dtype) == ((rows, 220), torch.int64)
        assert tok.decode(batch["input_ids"]) == batch["input"]
        assert tok.decode(batch["output_ids"]) == batch["output"]
        assert batch["labels"].equal(batch["output_ids"].masked_fill(batch["mask"] == 0, -100))


@pytest.mark.parametrize("task", RULES)
def test_one_sample_follows_the_rule_and_numpys_seed(task):
    tok = tokenizer_for(task)

    def draw():
        np.random.seed(3)
        return [synthetic.generate_seq_and_mask(tok, 30, task) for _ in range(2)]

    (inputs, labels, mask), other = draw()
    assert len(inputs) == (32 if task.startswith("var-copy") else 30)
    assert (labels, mask) == (RULES[task](inputs, tok.num_vocab), mask_of(labels))
    assert draw() == [(inputs, labels, mask), other]
    assert other[0] != inputs


def test_plain_and_repetitive_draws():
    np.random.seed(0)
    tok = tokenizer_for()
    assert set(synthetic.rand_seq(tok, 200, 2, 2)) == {"V0", "V1", "#5", "#6"}
    assert set(synthetic.rand_seq(tok, 200, 2, 0, 0.9)) == {"V0", "V1"}
    cycle = synthetic.rand_seq_special(tok, 30, 26, 5, 0)
    assert cycle == cycle[:3] * 10


def test_the_default_task_is_valid_and_an_unknown_one_lists_the_names():
    assert synthetic.Dataset(SymbolicTokenizer(first_number=5))[0]["input"][0][0] == "<bos>"
    with pytest.raises(MegatokError, match=", ".join(RULES)):
        synthetic.Dataset(tokenizer_for(), "var_copy")
    with pytest.raises(MegatokError, match="no num_vocab"):
        synthetic.get_tokenizer(Namespace(train_task="addition"))


def key(batch):
    return batch["input_ids"].numpy().tobytes()


def test_a_batch_depends_on_seed_split_and_index_alone():
    tok, full_rows = tokenizer_for(), {"sequence_length": 22, "max_subseq_length": 20}
    data = synthetic.Dataset(tok, num_examples=5, **full_rows)
    first = key(data[0])
    np.random.seed(1)
    assert key(data[0]) == key(data[-5]) == key(pickle.loads(pickle.dumps(data))[0]) == first
    assert key(synthetic.Dataset(tok, strings=False, **full_rows)[0]) == first
    others = [
        data[1],
        synthetic.Dataset(tok, seed=1, **full_rows)[0],
        synthetic.EvalDataset(tok, **full_rows)[0],
    ]
    assert len({first, *map(key, others)}) == 4
    seeded = [synthetic.get_train_dataset(arguments(seed=seed), tok)[0] for seed in (1, 2)]
    assert key(seeded[0]) != key(seeded[1])
    with pytest.raises(IndexError):
        data[5]


def test_a_missing_seed_is_reported(caplog):
    tok = tokenizer_for()
    synthetic.get_train_dataset(arguments(seed=0), tok)
    synthetic.get_train_dataset(arguments(), tok, seed=3)
    assert not caplog.text
    synthetic.get_train_dataset(arguments(), tok)
    synthetic.get_eval_dataset(arguments(), tok, 10, 20)
    assert caplog.text.count("Set args.seed") == 2


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_each_epoch_takes_the_next_batches_of_the_stream(options, caplog):
    data = synthetic.Dataset(tokenizer_for(), num_examples=3)
    loader, found = DataLoader(data, batch_size=None, **options), []
    assert data[0]["input"]  # a look at the first batch
    for epoch in range(3):
        data.set_epoch(epoch)
        found += map(key, loader)
    assert found == list(map(key, islice(data.stream(), 9)))
    assert len(set(found)) == 9
    assert not caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_a_repeated_training_epoch_is_reported_once(workers, caplog):
    held_out = synthetic.EvalDataset(tokenizer_for(), num_examples=3)
    assert list(map(key, held_out)) == list(map(key, held_out))
    data = synthetic.Dataset(tokenizer_for(), num_examples=3)
    first = list(map(key, DataLoader(data, batch_size=None, num_workers=workers)))
    assert not caplog.text
    assert first == list(map(key, data))
    assert "set_epoch" in caplog.text
    assert first == list(map(key, data))
    assert len(caplog.records) == 1


def test_ranks_and_workers_share_the_endless_stream_without_repeats():
    tok = tokenizer_for()
    expected = list(map(key, synthetic.Dataset(tok, num_examples=18)))
    assert len(set(expected)) == 18
    data = synthetic.Dataset(tok, num_examples=2)
    for rank, workers in enumerate([0, 1, 2]):
        stream = data.stream(start=1, rank=rank, world_size=3)
        loader = DataLoader(stream, batch_size=None, num_workers=workers)
        assert list(map(key, islice(loader, 5))) == expected[3 + rank :: 3]
    with pytest.raises(MegatokError, match="rank is 3"):
        data.stream(rank=3, world_size=3)


def _first_batches(rank):
    return list(map(key, islice(synthetic.Dataset(tokenizer_for()).stream(), 2)))


def test_the_stream_finds_its_rank_in_torch_distributed():
    expected = list(map(key, synthetic.Dataset(tokenizer_for(), num_examples=4)))
    assert run_ranks(_first_batches, 2) == [expected[0::2], expected[1::2]]


@pytest.mark.parametrize("model", [GPT2, BERT])
def test_each_symbol_gets_one_id_of_a_pretrained_vocabulary(model):
    sizes = {"num_vocab": 40, "num_numbers": 7}
    tok = tokenizer_for(model="pretrained", pretrained_model=model, **sizes)
    ids = list(tok.TO_TOKEN.values())
    assert len(set(ids) - set(tok.pretrained.all_special_ids)) == 50
    assert len(tok) == len(tok.pretrained)
    shown = tok(["V0", "V25", "#5", "#11", "<eos>"]).tolist()
    assert tok.pretrained.convert_ids_to_tokens(shown) == ["a", "z", "5", "11", "."]
    batch, plain = synthetic.Dataset(tok)[0], synthetic.Dataset(tokenizer_for(**sizes))[0]
    assert tok.decode(batch["input_ids"]) == plain["input"]
    assert tok.decode(batch["output_ids"]) == plain["output"]
    assert batch["labels"].equal(batch["output_ids"].masked_fill(plain["mask"] == 0, -100))


def test_accuracy_counts_scored_labels_and_whole_samples():
    batch = {
        "output_ids": torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]),
        "mask": torch.tensor([[0, 1, 1, 1, 0], [1, 1, 0, 0, 0]]),
        "segment_ids": torch.tensor([[1, 1, 2, 2, 3], [1, 1, 1, 0, 0]]),
    }
    predicted = torch.tensor([[0, 2, 3, 0, 0], [1, 2, 0, 0, 0]])
    found = synthetic.accuracy(predicted, batch)
    assert (found.per_token, found.per_sequence) == (4 / 5, 2 / 3)
    logits = torch.nn.functional.one_hot(predicted).float().requires_grad_()
    assert synthetic.accuracy(logits, batch) == found
    total = found + synthetic.accuracy(batch["output_ids"], batch)
    assert (total.per_token, total.per_sequence) == (9 / 10, 5 / 6)
    assert np.isnan(synthetic.Accuracy().per_token)
    with pytest.raises(MegatokError, match="not shifted"):
        synthetic.accuracy(predicted[:, 1:], batch)


def test_the_example_learns_well_above_chance(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example"])
    runpy.run_path(str(ROOT / "examples" / "train_var_copy.py"), run_name="__main__")
    per_token, _, chance = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert per_token > 4 * chance > 0
