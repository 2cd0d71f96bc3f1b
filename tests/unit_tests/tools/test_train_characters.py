import gzip
import json

import pytest

from megatok import build_tokenizer
from megatok.data import IndexedReader
from megatok.vocabulary import train_characters
from tests.command import megatok
from tests.words import jumbles

TEXTS = ["cab[SEP]", "bab 猫", "c"]


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl.gz"
    lines = "".join(json.dumps({"body": text}) + "\n" for text in TEXTS)
    path.write_bytes(gzip.compress(lines.encode()))
    return "--input", path, "--json-keys", "body"


def test_a_trained_folder_preprocesses_its_corpus(corpus, tmp_path):
    folder = tmp_path / "characters"
    done = megatok("train-characters", *corpus, "--output", folder, "--min-count", 2)
    assert "2 (22.2222% of the text)" in done.stdout
    output = ("--output-prefix", tmp_path / "out", "--append-eod")
    megatok("preprocess", *corpus, "--tokenizer-model", folder, *output)
    data = IndexedReader(tmp_path / "out_body_document")
    rows = [data[place].tolist() for place in range(len(data))]
    assert rows == [[5, 6, 7, 4, 3], [7, 6, 7, 0, 0, 3], [5, 3]]


def test_a_capped_vocabulary_with_bytes_loses_nothing(corpus, tmp_path):
    options = ("--max-size", 263, "--byte-fallback", "--order", "sorted")
    megatok("train-characters", *corpus, "--output", tmp_path / "characters", *options)
    tok = build_tokenizer({"tokenizer_model": tmp_path / "characters"})
    assert (tok.vocab_size, tok.tokenize("ab")) == (263, [5, 6])
    assert [tok.detokenize(ids) for ids in tok.tokenize_batch(TEXTS)] == TEXTS


def test_nothing_is_saved_from_an_empty_corpus_or_an_impossible_cap(corpus, tmp_path):
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n')
    command = ("train-characters", "--output", tmp_path / "characters")
    done = megatok(*command, "--input", tmp_path / "empty.jsonl", fails=True)
    assert "no characters" in done.stderr
    done = megatok(*command, *corpus, "--max-size", 100, "--byte-fallback", fails=True)
    assert "at least 261" in done.stderr
    assert not (tmp_path / "characters").exists()


@pytest.mark.usefixtures("small_parts")
def test_characters_are_numbered_as_they_appear_record_by_record(tmp_path):
    rare = map(chr, range(0x4E00, 0x9000))
    records = [{"a": text + next(rare), "b": [next(rare)]} for text in jumbles(300)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    tok = train_characters(tmp_path / "in.jsonl", json_keys=["a", "b"], workers=3)
    text = "".join(record["a"] + record["b"][0] for record in records)
    assert list(tok.inv_vocab.values())[5:] == list(dict.fromkeys(text))
