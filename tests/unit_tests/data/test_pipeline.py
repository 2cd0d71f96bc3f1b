"""The bytes of `preprocess`: Megatron's, whatever does the work."""

import gzip
import json
import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatok import MegatokError, build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.data.reading.input_files import InputFile
from megatok.data.reading.json_records import SURROGATES_NOTE
from megatok.data.run.executors.local import LocalExecutor
from megatok.data.run.schedule import PARTS_AHEAD
from megatok.data.store.merge import merge
from megatok.data.store.writer import PairWriter
from megatok.tokenizer.engines.encoder import CONTROL_NOTE
from tests.corpora import byte_texts, jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

AWKWARD = [
    "",
    " ",
    [],
    ["", ""],
    ["First one.", "", "Second one."],
    "a<|endoftext|>b </s> <s> [MASK] <EOD> <SPECIAL_20> <fim>",
    "new in Unicode 17: \u088f, private: \ue000, x² \x04",
]
VALUES = [*sentences(20), *AWKWARD, *sentences(20, seed=1), ""]
ENGINES = {
    "bytes": "numpy",
    "gpt2": "gigatoken",
    "gpt2-files": "gigatoken",
    "gpt2-extra": "gigatoken",
    "smollm2": "gigatoken",
    "tekken": "gigatoken",
    "llama3": "gigatoken",
    "mistral-llama2": "gigatoken",
    "mistral-specials": "gigatoken",
    "t5": "tokie",
    "bert-files": "tokie",
    "bert-cased-core": "tokie",
    "tekken-v1-core": "gigatoken",
    "t5-sentencepiece": "reference",
}


@pytest.mark.parametrize("name", ENGINES)
def test_the_bytes_are_megatrons_on_either_engine(name, tmp_path, small_parts):
    tok, corpus = tokenizer(name), write(tmp_path / "in.jsonl", jsonl(VALUES))
    expected = megatron_pair(tmp_path, tok, VALUES, append_eod=True)
    for engine, used in (("auto", ENGINES[name]), ("reference", "reference")):
        summary = preprocess(corpus, tmp_path / engine, tok, append_eod=True, engine=engine)
        assert summary.engine == used
        assert summary.prefixes == [f"{tmp_path / engine}_text_document"]
        assert pair(summary.prefixes[0]) == expected


@given(
    values=st.lists(st.text(max_size=3) | st.lists(st.text(max_size=3), max_size=3), min_size=1),
    append_eod=st.booleans(),
)
def test_empty_texts_and_lists_are_laid_out_as_by_megatron(values, append_eod, tmp_path):
    tok, corpus = tokenizer("bytes"), write(tmp_path / "in.jsonl", jsonl(values))
    if not any(map("".join, values)):
        with pytest.raises(MegatokError, match="are empty"):
            preprocess(corpus, tmp_path / "out", tok, append_eod=append_eod, workers=1)
        return
    summary = preprocess(corpus, tmp_path / "out", tok, append_eod=append_eod, workers=1)
    assert pair(summary.prefixes[0]) == megatron_pair(tmp_path, tok, values, append_eod=append_eod)


@pytest.mark.parametrize("name", ["bytes", "mistral-llama2", "t5"])
def test_long_documents_are_laid_out_as_by_megatron(name, tmp_path):
    long = " ".join(sentences(400))
    values = [long, "", [long[:5000], "", long], []]
    tok, corpus = tokenizer(name), write(tmp_path / "in.jsonl", jsonl(values))
    summary = preprocess(corpus, tmp_path / "out", tok, append_eod=True, engine="reference")
    assert pair(summary.prefixes[0]) == megatron_pair(tmp_path, tok, values, append_eod=True)


@pytest.mark.parametrize(("workers", "shards"), [(1, 1), (2, 3), (3, 12)])
def test_workers_and_shards_do_not_change_the_bytes(workers, shards, tmp_path, small_parts):
    import pyarrow.parquet

    texts = sentences(300)
    write(tmp_path / "in/a.jsonl", jsonl(texts[:120]))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(jsonl(texts[120:180]).encode()))
    table = pyarrow.table({"text": texts[180:]})
    pyarrow.parquet.write_table(table, tmp_path / "in/c.parquet", row_group_size=10)
    tok, options = tokenizer("bytes"), {"append_eod": True, "workers": workers}
    for index in range(shards):
        preprocess(tmp_path / "in", tmp_path / "out/p", tok, shard=(index, shards), **options)
    merge([str(tmp_path / "out/p")], str(tmp_path / "whole"))
    assert pair(tmp_path / "whole") == megatron_pair(tmp_path, tok, texts, append_eod=True)
    assert IndexedReader(tmp_path / "whole").manifest.counts.records == 300


def test_shards_of_a_plain_file_are_balanced_by_bytes(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["x" * 88] * 1000))
    runs = [preprocess(corpus, tmp_path / "p", tokenizer("bytes"), shard=(i, 4)) for i in range(4)]
    assert [run.manifests[0].counts.written for run in runs] == [250] * 4


@pytest.mark.parametrize(("size", "dtype"), [(65498, np.uint16), (65499, np.int32)])
def test_the_dtype_changes_where_megatrons_does(size, dtype, tmp_path):
    tok = build_tokenizer({"tokenizer_type": "NullTokenizer", "vocab_size": size})
    corpus = write(tmp_path / "in.jsonl", jsonl(["1 65000"]))
    prefix = preprocess(corpus, tmp_path / "out", tok).prefixes[0]
    assert IndexedReader(prefix).dtype == dtype
    assert pair(prefix) == megatron_pair(tmp_path, tok, ["1 65000"], append_eod=False)


def test_megatron_reads_the_files_and_draws_samples(tmp_path):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    tok = build_tokenizer({"tokenizer_type": "NullTokenizer", "vocab_size": 99})
    corpus = write(tmp_path / "in.jsonl", jsonl(["1 2", "3"]))
    prefix = preprocess(corpus, tmp_path / "out", tok, append_eod=True).prefixes[0]
    indexed = IndexedDataset(prefix)
    assert [indexed[number].tolist() for number in range(len(indexed))] == [[1, 2, 99], [3, 99]]

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        blend=([prefix], None),
        split="1,0,0",
        tokenizer=tok,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=True,
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [1, 0, 0], lambda: True, config).build()[0]
    sample = dataset[0]
    assert sample["tokens"].tolist() in ([1, 2, 99, 3], [3, 99, 1, 2])
    assert sample["loss_mask"].tolist() == [float(each != 99) for each in sample["tokens"]]


def test_several_keys_are_written_in_one_pass(tmp_path):
    records = [
        {"a": "x", "m": {"t": "y"}, "p.q": "literal"},
        {"a": "", "m": {"t": "z"}, "p.q": "2"},
    ]
    corpus = write(tmp_path / "in.jsonl", "".join(json.dumps(each) + "\n" for each in records))
    summary = preprocess(corpus, tmp_path / "o", tokenizer("bytes"), json_keys=["a", "m.t", "p.q"])
    assert summary.prefixes == [f"{tmp_path}/o_{key}_document" for key in ("a", "m.t", "p.q")]
    assert list(map(byte_texts, summary.prefixes)) == [["x", ""], ["y", "z"], ["literal", "2"]]
    assert [each.counts.empty for each in summary.manifests] == [1, 0, 0]


def test_no_output_replaces_another_keys_or_a_corpus(tmp_path):
    corpus = write(tmp_path / "o_text_document.json", '{"text": "a", "a/b": "1", "a_b": "2"}')
    with pytest.raises(MegatokError, match="one file name"):
        preprocess(corpus, tmp_path / "o", tokenizer("bytes"), json_keys=["a/b", "a_b"])
    with pytest.raises(MegatokError, match="not a manifest"):
        preprocess(corpus, tmp_path / "o", tokenizer("bytes"))
    assert list(tmp_path.iterdir()) == [corpus]


@pytest.mark.parametrize("name", ["bytes", "gpt2", "tekken", "mistral", "t5-sentencepiece"])
def test_a_lone_surrogate_becomes_the_replacement_character(name, tmp_path):
    tok = tokenizer(name)
    corpus = write(tmp_path / "in.jsonl", '{"text":"a"}\n{"text":"tea\\udc07pot"}\n{"text":"b"}\n')
    summary = preprocess(corpus, tmp_path / "out", tok)
    expected = list(map(tok.tokenize, ["a", "tea\ufffdpot", "b"]))
    assert [row.tolist() for row in IndexedReader(summary.prefixes[0])] == expected
    assert tok.tokenize("tea\udc07pot") == expected[1]
    assert summary.manifests[0].notes == {SURROGATES_NOTE: 1}


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_documents_that_spell_a_control_token_are_counted(engine, tmp_path):
    texts = ["a</s>b</s>", "<SPECIAL_999>", "<SPECIAL_1000> is none", "plain"]
    corpus = write(tmp_path / "in.jsonl", jsonl(texts))
    summary = preprocess(corpus, tmp_path / "out", tokenizer("tekken"), engine=engine)
    assert summary.manifests[0].notes == {CONTROL_NOTE: 2}


def test_append_eod_without_an_eod_fails_before_any_output(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["a"]))
    with pytest.raises(MegatokError, match="no eod token"):
        preprocess(corpus, tmp_path / "out/p", tokenizer("bert"), append_eod=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_text_that_the_library_gives_up_on_is_a_named_bad_record(engine, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["fine", " " * 1_000_000]))
    with pytest.raises(MegatokError, match=r"in\.jsonl, line 2: .*1,000,000 characters"):
        preprocess(corpus, tmp_path / "out", tokenizer("tekken"), engine=engine)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["ranges", "a lone archive"])
def test_workers_stay_a_fixed_number_of_parts_ahead_of_the_joining(
    pack, tmp_path, small_parts, monkeypatch
):
    submitted, leads = [], []
    submit, add_pair = LocalExecutor.submit, PairWriter.add_pair
    monkeypatch.setattr(LocalExecutor, "submit", lambda *a: submitted.append(1) or submit(*a))
    monkeypatch.setattr(
        PairWriter, "add_pair", lambda *a: leads.append(len(submitted) - len(leads)) or add_pair(*a)
    )
    corpus = write(tmp_path / "in.jsonl", pack(jsonl(sentences(900)).encode()))
    preprocess(corpus, tmp_path / "out", tokenizer("bytes"), workers=2)
    assert len(leads) > 20
    assert max(leads) == 2 * PARTS_AHEAD + 1
    assert multiprocessing.active_children() == []


def test_the_main_process_opens_none_of_many_archives(tmp_path, small_parts, monkeypatch):
    def open_in_a_worker(file):
        assert multiprocessing.parent_process() is not started_by
        return original(file)

    texts, original, started_by = sentences(800), InputFile.open, multiprocessing.parent_process()
    for number in range(4):
        write(tmp_path / f"in/{number}.jsonl.gz", gzip.compress(jsonl(texts).encode()))
    monkeypatch.setattr(InputFile, "open", open_in_a_worker)
    summary = preprocess(tmp_path / "in", tmp_path / "o", tokenizer("bytes"), workers=2)
    assert byte_texts(summary.prefixes[0]) == texts * 4


def test_shards_of_a_file_that_changed_between_them_do_not_merge(tmp_path):
    texts = [f"document {number:04}" for number in range(1000)]
    for index, order in enumerate([texts, texts[::-1]]):
        corpus = write(tmp_path / "in.jsonl", jsonl(order))
        preprocess(corpus, tmp_path / "out/p", tokenizer("bytes"), shard=(index, 2))
    with pytest.raises(MegatokError, match="shards"):
        merge([str(tmp_path / "out/p")], str(tmp_path / "whole"))


def test_each_shard_may_read_its_own_copy_of_the_files(tmp_path):
    texts = sentences(50)
    for index in range(2):
        corpus = write(tmp_path / f"node{index}/in.jsonl", jsonl(texts))
        preprocess(corpus, tmp_path / "out/p", tokenizer("bytes"), shard=(index, 2))
    merge([str(tmp_path / "out/p")], str(tmp_path / "whole"))
    assert byte_texts(tmp_path / "whole") == texts


class TestSentences:
    TEXT = "Dr. Ray came home.\n\nHe slept. Then he woke."

    @pytest.fixture(autouse=True)
    def punkt_model(self, tmp_path, monkeypatch):
        """NLTK's own models are not in any package, so this one knows just an abbreviation."""
        import nltk
        from nltk.tokenize import punkt

        parameters = punkt.PunktParameters()
        parameters.abbrev_types.add("dr")
        folder = tmp_path / "nltk/tokenizers/punkt_tab/testish"
        folder.mkdir(parents=True)
        monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
        punkt.save_punkt_params(parameters, str(folder))

    @pytest.mark.parametrize(
        ("keep_newlines", "expected"),
        [
            (False, ["Dr. Ray came home.", "He slept.", "Then he woke."]),
            (True, ["Dr. Ray came home.\n\n", "He slept. ", "Then he woke."]),
        ],
    )
    def test_each_sentence_is_a_sequence(self, keep_newlines, expected, tmp_path):
        tok, corpus = tokenizer("bytes"), write(tmp_path / "in.jsonl", jsonl([self.TEXT, ""]))
        options = {"split_sentences": True, "keep_newlines": keep_newlines, "lang": "testish"}
        preprocess(corpus, tmp_path / "o", tok, append_eod=True, **options)
        wanted = megatron_pair(tmp_path, tok, [expected, []], append_eod=True)
        assert pair(tmp_path / "o_text_sentence") == wanted

    def test_a_missing_model_says_how_to_get_it(self, tmp_path):
        with pytest.raises(MegatokError, match=r"nltk\.downloader punkt_tab"):
            preprocess("-", tmp_path / "o", tokenizer("bytes"), split_sentences=True, lang="elvish")
