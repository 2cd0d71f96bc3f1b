from collections import Counter

import numpy as np
import pytest

from megatok import MegatokError
from megatok.data.synthetic.batches import Batches
from megatok.data.synthetic.ragged import Ragged
from megatok.data.synthetic.tasks import TASKS
from megatok.tokenizer import SymbolicTokenizer
from tests.synthetic_rules import RULES, mask_of


def task_of(name, words=26, *, force=True, **options):
    kind = TASKS[name]
    forced, numbers = kind.forced_sizes(words, 5)
    symbols = SymbolicTokenizer(
        num_vocab=forced if force else words, num_numbers=numbers, first_number=kind.first_number
    )
    return kind(symbols, **options)


def batches_of(task, least, most, *, rows, width=None, split="eval", **options):
    sizes = {"sequence_length": width or most + 2, "batch_size": rows}
    return Batches(task=task, split=split, min_length=least, max_length=most, **sizes, **options)


def samples_of(batches):
    """Each sample's input tokens, label tokens and mask, and whether it ends its row."""
    batch, spell = batches.at(0), batches.task.symbols.inv_vocab.get
    for row, segments in enumerate(batch["segment_ids"]):
        for segment in range(1, segments.max() + 1):
            at = segments == segment
            inputs, labels, mask, positions = (
                batch[name][row, at].tolist()
                for name in ("input_ids", "output_ids", "mask", "position_ids")
            )
            assert positions == list(range(len(inputs)))
            yield list(map(spell, inputs)), list(map(spell, labels)), mask, at[-1]


def inputs_of(task, least, most, *, rows):
    return [inputs for inputs, *_ in samples_of(batches_of(task, least, most, rows=rows))]


@pytest.mark.parametrize(
    ("name", "words", "inputs", "labels"),
    [
        ("var-copy", 4, "V0 V1 V2 V3 V0 #5 V1 V2 #6 V3", "_ _ _ _ _ V0 V1 V2 V2 V3"),
        ("var-copy", 4, "V0 V1 #5 V2 V3 V1 V0", "_ _ _ _ _ V0 V1"),
        ("var-copy", 4, "V0 #7 V1", "_ _ _"),
        ("var-copy-rep", 4, "V2 V0 V3 V2 V0 #5 V2 V0", "_ _ _ _ _ V2 V0 V3"),
        ("decode-recall", 4, "V0 V2 V1 V3 #1 V2 #0 V1", "_ V2 V2 V2 V3 V3 #0 #0"),
        ("decode-recall-last", 4, "V2 V1 V2 V3 V0 #1 #0", "_ _ _ _ _ _ V3"),
        ("decode-recall-last", 4, "V2 V1 V2 #1 #0", "_ _ _ _ V1"),
        ("decode-recall-last", 4, "V0 V1 V2 #1 #0", "_ _ _ _ _"),
        ("assoc-recall", 4, "V0 V1 V0 V2 V0 V0 V1", "_ _ V1 _ V2 V0 V0"),
        ("assoc-recall-mk", 16, "V3 V0 V1 V2 V0 V1 V2", "_ _ _ _ _ V2 V0"),
        ("assoc-recall-mk", 16, "V0 V1 V2 V0 V1", "_ _ _ _ V2"),
        ("assoc-recall-mk", 16, "V0 V0 V0 V0", "_ _ V0 V0"),
        ("addition", 2, "#5 #5 V0 #5 #5 V1 #1 #0 _", "_ _ _ _ _ #1 #0 _ _"),
    ],
)
def test_worked_examples(name, words, inputs, labels):
    task = task_of(name, words)
    inputs, labels = (text.replace("_", "<null>") for text in (inputs, labels))
    ids = task.symbols.tokenize(inputs)
    # Twice in a row, because nothing of one sample may reach the next.
    found = task.label(np.array(ids * 2), Ragged(np.array([len(ids)] * 2)))
    assert task.symbols.detokenize(found) == f"{labels} {labels}"
    before, after = (["<bos>"], ["<eos>"]) if task.marked else ([], [])
    assert RULES[name](before + inputs.split() + after, words) == before + labels.split() + after


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize(
    ("words", "p", "most", "rows"), [(26, 0.2, 40, 2000), (4, 0.6, 9, 1000), (300, 0.3, 400, 6)]
)
def test_labels_follow_the_rule(name, words, p, most, rows):
    task = task_of(name, words, p=p)
    samples = list(samples_of(batches_of(task, task.min_length, most, rows=rows)))
    assert len(samples) == rows
    assert any(any(mask) for _, _, mask, _ in samples)
    for inputs, labels, mask, _ in samples:
        assert labels == RULES[name](inputs, task.symbols.num_vocab)
        assert mask == mask_of(labels)


@pytest.mark.parametrize(
    ("name", "words"),
    [("decode-recall", 1), ("decode-recall", 6), ("decode-recall", 26), ("assoc-recall-mk", 70000)],
)
def test_labels_follow_the_rule_with_unforced_sizes(name, words):
    task = task_of(name, words, force=False, p=0.7)
    for inputs, labels, *_ in samples_of(batches_of(task, 1, 120, rows=60)):
        assert labels == RULES[name](inputs, words)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("separators", [False, True])
def test_packed_samples_follow_the_rule_and_a_cut_one_is_not_scored(name, separators):
    task = task_of(name)
    batches = batches_of(task, 8, 20, rows=60, width=100, split="train", separators=separators)
    assert batches.at(0)["segment_ids"].all()
    for inputs, labels, mask, ends_row in samples_of(batches):
        if ends_row and not any(mask):
            continue
        if separators and not task.marked:
            assert (inputs.pop(), labels.pop(), mask.pop()) == ("<eos>", "<eos>", 0)
        assert 8 <= len(inputs) - 2 * task.marked <= 20
        assert labels == RULES[name](inputs, task.symbols.num_vocab)
        assert mask == mask_of(labels)


@pytest.mark.parametrize(("width", "last"), [(10, [0, 0]), (12, [0, 1, 1, 1])])
def test_a_sample_is_scored_only_if_it_fits_but_keeps_its_labels(width, last):
    batch = batches_of(task_of("assoc-recall", 1), 4, 4, rows=2, width=width, split="train").at(0)
    mask = [0, 1, 1, 1] * 2 + last
    assert batch["mask"].tolist() == [mask] * 2
    assert batch["labels"].tolist() == [[0 if each else -100 for each in mask]] * 2
    assert batch["output_ids"].tolist() == [([3, 0, 0, 0] * 3)[:width]] * 2
    assert batch["segment_ids"].tolist() == [([1] * 4 + [2] * 4 + [3] * 4)[:width]] * 2


def test_evaluation_rows_are_padded():
    batch = batches_of(task_of("assoc-recall", 1), 3, 3, rows=1, width=6).at(0)
    assert {name: rows[0].tolist() for name, rows in batch.items()} == {
        "input_ids": [0, 0, 0, 3, 3, 3],
        "output_ids": [3, 0, 0, 3, 3, 3],
        "mask": [0, 1, 1, 0, 0, 0],
        "labels": [-100, 0, 0, -100, -100, -100],
        "segment_ids": [1, 1, 1, 0, 0, 0],
        "position_ids": [0, 1, 2, 0, 0, 0],
    }


def assert_shares(found, expected):
    """Every count lies within five standard deviations of its expected share."""
    counts = Counter(found)
    assert counts.keys() == expected.keys()
    for key, share in expected.items():
        mean = share * counts.total()
        assert abs(counts[key] - mean) < 5 * (mean * (1 - share)) ** 0.5, key


@pytest.mark.parametrize(("p", "chance"), [(0.2, 0.2), (-1, 5 / 8)])
def test_the_plain_draw_and_the_lengths_are_uniform(p, chance):
    rows = [row[1:-1] for row in inputs_of(task_of("var-copy", 3, p=p), 5, 8, rows=3000)]
    assert_shares(map(len, rows), dict.fromkeys(range(5, 9), 1 / 4))
    words = {f"V{each}": (1 - chance) / 3 for each in range(3)}
    numbers = {f"#{each}": chance / 5 for each in range(5, 10)}
    assert_shares((token for row in rows for token in row), words | numbers)


def test_three_words_take_turns_and_numbers_do_not_shift_them():
    rows = [row[1:-1] for row in inputs_of(task_of("var-copy-rep", 2), 30, 32, rows=1500)]
    cycles = [[{each for each in row[at::3] if each[0] == "V"} for at in range(3)] for row in rows]
    assert {len(words) for cycle in cycles for words in cycle} == {1}
    triples = ("".join(words.pop()[1] for words in cycle) for cycle in cycles)
    assert_shares(triples, {f"{each:03b}": 1 / 8 for each in range(8)})
    assert_shares((token[0] for row in rows for token in row), {"V": 0.8, "#": 0.2})


def test_every_digit_count_and_digit_is_equally_likely():
    rows = inputs_of(task_of("addition"), 6, 12, rows=3000)
    assert {len(row) for row in rows} == set(range(6, 13))
    assert_shares((row.index("V0") for row in rows), dict.fromkeys([1, 2, 3], 1 / 3))
    operands = (token for row in rows for token in row[: row.index("V1")] if token != "V0")
    assert_shares(operands, {f"#{digit}": 0.1 for digit in range(10)})


@pytest.mark.parametrize(("force", "unanswered"), [(False, (15 / 16) ** 15), (True, 0)])
def test_an_answer_can_be_forced_and_targets_stay_uniform(force, unanswered):
    task = task_of("decode-recall-last", 16, force_answer=force)
    samples = list(samples_of(batches_of(task, 20, 20, rows=2000)))
    assert all(labels == RULES[task.name](inputs, 16) for inputs, labels, *_ in samples)
    found = np.mean([not any(mask) for _, _, mask, _ in samples])
    assert found == pytest.approx(unanswered, rel=0.12)
    targets = ("".join(bit[1] for bit in inputs[-4:]) for inputs, *_ in samples)
    assert_shares(targets, {f"{each:04b}": 1 / 16 for each in range(16)})


@pytest.mark.parametrize(
    ("name", "least", "most", "options", "message"),
    [
        ("assoc-recall", 4, 12, {"width": 8}, "takes 12 positions"),
        ("assoc-recall", 4, 12, {"width": 8, "split": "train"}, "takes 12 positions"),
        ("assoc-recall", 4, 8, {"width": 8, "separators": True}, "takes 9 positions"),
        ("var-copy", 4, 8, {"width": 8, "split": "train"}, "takes 10 positions"),
        ("decode-recall-last", 5, 9, {}, "at least 6"),
        ("addition", 4, 9, {}, "at least 5"),
        ("assoc-recall", 0, 9, {}, "at least 1"),
        ("assoc-recall", 9, 8, {}, "at least 9"),
        ("assoc-recall", 4, 8.5, {}, "whole number"),
        ("assoc-recall", 4, 8, {"seed": -1}, "seed is -1"),
        ("assoc-recall", 4, 8, {"width": 10**12}, "sequence_length"),
    ],
)
def test_impossible_sizes_are_refused_at_once(name, least, most, options, message):
    with pytest.raises(MegatokError, match=message):
        batches_of(task_of(name), least, most, rows=8, **options)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "message"),
    [
        ("decode-recall-last", (6, 2, 0), {}, "power of two"),
        ("decode-recall-last", (1, 2, 0), {}, "power of two"),
        ("decode-recall", (16, 5, 0), {}, "#0 and #1"),
        ("decode-recall", (16, 2, 5), {}, "#0 and #1"),
        ("addition", (1, 10, 0), {}, "two words"),
        ("addition", (2, 5, 0), {}, "#0 to #9"),
        ("var-copy", (26, 5, 5), {"p": 1.5}, "p is 1.5"),
        ("var-copy", (26, 5, 5), {"p": float("nan")}, "p is nan"),
        ("var-copy", (26, 5, 5), {"force_answer": True}, "cannot force"),
    ],
)
def test_symbols_and_options_that_do_not_suit_the_task_are_refused(name, sizes, options, message):
    symbols = SymbolicTokenizer(num_vocab=sizes[0], num_numbers=sizes[1], first_number=sizes[2])
    with pytest.raises(MegatokError, match=message):
        TASKS[name](symbols, **options)
