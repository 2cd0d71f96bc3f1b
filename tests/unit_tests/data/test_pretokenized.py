"""Records that hold ids already, and the BOS that `preprocess` puts first."""

import pyarrow.parquet
import pytest

from megatok import MegatokError
from megatok.data import IndexedReader, PretokenizedSamples, preprocess
from tests.corpora import jsonl, pair, write
from tests.stored_data import BYTES, EOD, by_megatron, rows, write_records
from tests.vocabularies import tokenizer


def read(tmp_path, records, **options):
    corpus = write_records(tmp_path / "in.jsonl", records)
    samples = PretokenizedSamples(masked=options.pop("masked", False))
    return preprocess(corpus, tmp_path / "o", tokenizer("bytes"), samples=samples, **options)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_plain_ids_give_megatrons_bytes(suffix, run, tmp_path):
    ids, corpus = [[1, 2, 3], [4, EOD]], tmp_path / f"in.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids, "labels": ids}), corpus)
    else:
        cells = "".join(f'7,"{each}"\n' for each in ids)
        write(corpus, jsonl(ids, "input_ids") if suffix == "jsonl" else f"id,input_ids\n{cells}")
    flags = ["--pretokenized", "--append-eod", "--workers", 1, *BYTES]
    run("preprocess", "--input", corpus, "--output-prefix", tmp_path / "o", *flags)
    expected = pair(by_megatron(tmp_path / "m", [[1, 2, 3, EOD], [4, EOD]]))
    assert pair(tmp_path / "o_input_ids_document") == expected
    run("preprocess", "--input", tmp_path / "o", "--output-prefix", tmp_path / "copy", *flags[2:])
    assert pair(tmp_path / "copy_input_ids_document") == expected


def test_every_spelling_of_a_mask_is_read_and_padding_is_dropped(tmp_path):
    records = [
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
        {"input_ids": [1.0, 2.0, 3.0], "loss_mask": [0.0, 1.0, 1.0]},
        {"input_ids": [1, 2, 3], "mask": [False, True, True]},
        {"input_ids": [1, 2, 3], "completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 1]},
        {"input_ids": [0, 1, 2, 3], "labels": [0, -100, 2, 3], "attention_mask": [0, 1, 1, 1]},
    ]
    ids = IndexedReader(read(tmp_path, records, masked=True, append_eod=True).prefixes[0])
    assert (rows(ids), rows(ids.mask)) == ([[1, 2, 3, EOD]] * 5, [[0, 1, 1, 1]] * 5)


@pytest.mark.parametrize(
    ("record", "masked", "complaint"),
    [
        ({"input_ids": [1, 100_000]}, False, "the id 100000 is not in the vocabulary"),
        ({"input_ids": [-100]}, False, "the id -100 is not"),
        ({"input_ids": [1.5]}, False, "not a list of whole numbers"),
        ({"input_ids": [True]}, False, "not a list of whole numbers"),
        ({"input_ids": [2**70]}, False, "not a list of whole numbers"),
        ({"input_ids": [[1], [2]]}, False, "not a list of whole numbers"),
        ({"ids": [1]}, False, r"the keys there are \['ids'\]"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, False, "--pretokenized masked"),
        ({"input_ids": [1, 2]}, True, "neither 'labels' nor"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, True, "unshifted"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, True, "1 values for 2 ids"),
        ({"input_ids": [1, 2], "loss_mask": [1, 0.5]}, True, "other values than 0 and 1"),
        ({"input_ids": [1, 2], "position_ids": [0, 0]}, False, "packed"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, False, "packed"),
    ],
)
def test_ids_that_would_train_wrongly_are_bad_records(record, masked, complaint, tmp_path):
    with pytest.raises(MegatokError, match=f"line 1: .*{complaint}"):
        read(tmp_path, [record], masked=masked, workers=1)


def test_equal_ids_stay_on_one_side_of_a_holdout(tmp_path):
    records = [{"input_ids": [number % 50], "id": number} for number in range(100)]
    summary = read(tmp_path, records, holdout=0.5, holdout_output=tmp_path / "held")
    names = summary.prefixes[0], summary.held_out_prefixes[0]
    kept, held = (set(IndexedReader(name).tokens.tolist()) for name in names)
    assert kept and held and kept.isdisjoint(held)


class TestPrependingBos:
    @pytest.mark.parametrize("name", ["mistral", "mistral-llama2", "mistral-specials", "gpt2"])
    def test_each_document_starts_with_exactly_one(self, name, tmp_path):
        tok = tokenizer(name)
        spelled = tok.inv_vocab[tok.bos]
        values = ["one", f"{spelled}two", f"{spelled}{spelled}three", ["four", "five"]]
        corpus = write(tmp_path / "in.jsonl", jsonl(values))
        preprocess(corpus, tmp_path / "o", tok, prepend_bos=True, engine="reference", workers=1)
        expected = []
        for text in [*values[:3], "four"]:
            ids = tok.tokenize(text)
            while ids[0] == tok.bos:
                del ids[0]
            expected.append([tok.bos, *ids])
        assert rows(IndexedReader(tmp_path / "o")) == [*expected, tok.tokenize("five")]

    def test_the_eod_stays_where_it_is_also_the_bos(self, tmp_path):
        tok, both = tokenizer("gpt2"), "<|endoftext|>"
        corpus = write(tmp_path / "in.jsonl", jsonl([both, both * 2, [both, both], f"{both}a"]))
        preprocess(corpus, tmp_path / "o", tok, prepend_bos=True, append_eod=True, workers=1)
        bos = eod = 50256
        expected = [[bos, eod], [bos, eod], [bos], [bos, eod], [bos, *tok.tokenize("a"), eod]]
        assert rows(IndexedReader(tmp_path / "o")) == expected

    def test_an_empty_document_stays_empty(self, tmp_path):
        corpus = write(tmp_path / "in.jsonl", jsonl(["", "a"]))
        summary = preprocess(corpus, tmp_path / "o", tokenizer("mistral"), prepend_bos=True)
        assert IndexedReader(summary.prefixes[0]).document(0) == []

    def test_a_tokenizer_without_one_is_refused(self, tmp_path):
        with pytest.raises(MegatokError, match="--bos-token"):
            preprocess("-", tmp_path / "o", tokenizer("null"), prepend_bos=True)
