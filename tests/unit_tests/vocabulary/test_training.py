"""Our merges are the reference trainer's."""

import gzip
import json
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.formats.tokenizer_json import spell_bytes
from megatok.vocabulary import count_words, train_bpe
from megatok.vocabulary.merges import Words, _Queue, _Text, learn_merges
from tests.corpora import jsonl, write
from tests.words import ONE_NAME_EACH, RUSSIAN, jumbles, prose, real_text, reference_model

BYTES = sorted((bytes([byte]) for byte in range(256)), key=spell_bytes)


def merges_of(tokenizer):
    return tokenizer.parsed_definition()["model"]["merges"]


def trained(texts, tmp_path, merges, **options):
    corpus = write(tmp_path / "corpus.jsonl", jsonl(texts))
    return train_bpe(corpus, vocab_size=257 + merges, workers=1, **options).tokenizer


def counts_file(path, counts):
    pq.write_table(pa.table({"word": list(counts), "count": list(counts.values())}), path)
    return path


@pytest.mark.parametrize("bound", [1, 3, 1000])
def test_random_words_of_few_letters_merge_as_in_the_reference(bound, monkeypatch):
    """Few letters make ties, runs such as aaaa, and pairs that overlap."""
    monkeypatch.setattr("megatok.vocabulary.merges._MOST_IN_HEAP", bound)
    monkeypatch.setattr("megatok.vocabulary.merges._PLACES_IN_STEP", 10 * bound)
    monkeypatch.setattr("megatok.vocabulary.merges._PAIRS_AT_ONCE", 10 * bound)
    for seed in range(150):
        draw = random.Random(seed)
        letters = "abcdef"[: draw.randint(1, 6)]
        words = list(dict.fromkeys(filter(None, jumbles(40, seed=seed, atoms=letters))))
        counts = [draw.choice([1, 1, 2, 7]) for _ in words]
        symbols = np.array([BYTES.index(letter.encode()) for letter in "".join(words)])
        given = Words(symbols, np.array(list(map(len, words))), np.array(counts))
        tokens, found = list(BYTES), []
        for merge in learn_merges(given, BYTES, 500):
            found.append([tokens[merge.left].decode(), tokens[merge.right].decode()])
            tokens.append(tokens[merge.left] + tokens[merge.right])
        texts = [word for word, count in zip(words, counts, strict=True) for _ in range(count)]
        assert found == reference_model(texts, "gpt2", 500)["merges"], seed


@pytest.mark.parametrize("pattern", ONE_NAME_EACH)
def test_each_pattern_gives_the_reference_s_model_and_runs_on_the_engine(pattern, tmp_path):
    texts = [*real_text(), *jumbles(500)]
    tokenizer, expected = (
        trained(texts, tmp_path, 1500, pattern=pattern),
        reference_model(texts, pattern, 1500),
    )
    assert merges_of(tokenizer) == expected["merges"]
    assert tokenizer.vocab == expected["vocab"] | {"<|endoftext|>": 1756}
    encoder, unseen = Encoder(tokenizer.describe(), tokenizer), jumbles(300, seed=9)
    assert encoder.load() == "gigatoken", encoder.reason
    assert encoder.encode(unseen).rows() == list(map(tokenizer.tokenize, unseen))


def test_a_pair_may_occur_over_two_billion_times(tmp_path):
    counts = {"ab": 3 << 30, "abx": 3 << 30, "cd": (1 << 32) + 1, "ef": 1 << 31, "gh": 7}
    tokenizer = train_bpe(counts=[counts_file(tmp_path / "c", counts)], vocab_size=262).tokenizer
    assert merges_of(tokenizer) == [["a", "b"], ["c", "d"], ["ab", "x"], ["e", "f"], ["g", "h"]]


def test_the_folder_has_just_that_many_ids_and_loads_in_transformers(run, tmp_path):
    texts = [*prose(RUSSIAN), "<tool>" * 500 + "<|reserved_special_token_1|>" * 500]
    corpus, folder = write(tmp_path / "a.jsonl", jsonl(texts)), tmp_path / "out"
    flags = ["--vocab-size", 300, "--add-special-tokens", "<tool>", "--reserve", 2, "--workers", 1]
    assert "40 merges" in run("train-bpe", "--input", corpus, *flags, "--output", folder)
    ours, stock = (
        build_tokenizer({"tokenizer_model": folder}),
        AutoTokenizer.from_pretrained(folder),
    )
    assert ours.vocab_size == len(stock) == 300
    assert ours.eod == stock.eos_token_id == 296
    assert ours.tokenize("<tool><|reserved_special_token_1|>") == [297, 299]
    assert not any("to" in left + right for left, right in merges_of(ours))
    for text in jumbles(100):
        assert stock(text).input_ids == ours.tokenize(text)
        assert stock.decode(ours.tokenize(text)) == text
    again = run("train-bpe", "--input", corpus, *flags, "--output", folder, fails=True)
    assert "not an empty folder" in again


def test_a_learned_token_never_takes_a_special_token_s_spelling(tmp_path):
    counts = [counts_file(tmp_path / "c", {" a": 9, "bc": 1})]
    tokenizer = train_bpe(counts=counts, vocab_size=259, special_tokens=["Ġa"]).tokenizer
    assert merges_of(tokenizer) == [["b", "c"]]
    assert tokenizer.vocab_size == 259


def test_a_weight_stands_for_repeats_of_the_text(run, tmp_path):
    corpora = {"ru": prose(RUSSIAN, count=40), "en": real_text()[1:2]}
    for name, texts in corpora.items():
        corpus = write(tmp_path / f"{name}.jsonl", jsonl(texts))
        count_words(corpus, pattern="o200k", workers=1).save(tmp_path / name)
    weighted = [f"1.5:{tmp_path / 'ru'}", tmp_path / "en"]
    run("train-bpe", "--counts", *weighted, "--vocab-size", 457, "--output", tmp_path / "out")
    expected = reference_model(3 * corpora["ru"] + 2 * corpora["en"], "o200k", 200)["merges"]
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["merges"] == expected
    with pytest.raises(MegatokError, match="pattern o200k, but --pattern is gpt2"):
        train_bpe(counts=[tmp_path / "ru"], pattern="gpt2", vocab_size=300)


def test_another_tool_s_words_are_split_by_the_pattern(tmp_path):
    counts = [counts_file(tmp_path / "c", {"a,b": 9, "cd": 1})]
    tokenizer = train_bpe(counts=counts, pattern="gpt2", vocab_size=258).tokenizer
    assert merges_of(tokenizer) == [["c", "d"]]


def test_a_special_token_among_another_tool_s_words_is_cut_out(tmp_path):
    counts = [counts_file(tmp_path / "c", {"<tool>": 9, "ab<tool>": 2, "ab": 2, "cd": 3})]
    tokenizer = train_bpe(counts=counts, special_tokens=["<tool>"], vocab_size=260).tokenizer
    assert merges_of(tokenizer) == [["a", "b"], ["c", "d"]]


def test_a_special_token_that_was_counted_as_text_is_refused(run, tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl(["<tool>ab<tool>"]))
    counting = ["count-words", "--input", corpus, "--workers", 1, "--output", tmp_path / "c"]
    options = {"counts": [tmp_path / "c"], "special_tokens": "<tool>", "reserve": 1}
    run(*counting)
    with pytest.raises(MegatokError, match="counted with '<tool>' as text"):
        train_bpe(vocab_size=260, **options)
    run(*counting, "--add-special-tokens", "<tool>")
    assert merges_of(train_bpe(vocab_size=260, **options).tokenizer) == [["a", "b"]]
    assert "add_tokens needs a tokenizer" in run(*counting, "--add-tokens", "ab", fails=True)


@pytest.mark.usefixtures("small_parts")
def test_past_the_bound_the_result_is_the_same_for_any_workers(tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl([*real_text()[0].split("\n"), *jumbles(3000)]))
    one, three = (
        train_bpe(corpus, vocab_size=400, table_bytes=2000, workers=workers) for workers in (1, 3)
    )
    assert one.tokenizer.definition == three.tokenizer.definition
    assert 0 < one.dropped_share == three.dropped_share < 1


def test_order_and_format_of_the_input_do_not_matter(tmp_path):
    texts = prose(RUSSIAN)
    packed = write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(texts[::-1]).encode()))
    other = train_bpe(packed, vocab_size=300, workers=1).tokenizer
    assert other.definition == trained(texts, tmp_path, 43).definition


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({"ab": 1}, {"vocab_size": 300}, "only 1 merges.* Lower --vocab-size to 258"),
        ({"ab": 1}, {"vocab_size": 258, "reserve": 2}, "--vocab-size is 258.* from 259"),
        ({"ab": 1}, {"special_tokens": ["a"]}, "one of the 256 bytes"),
        ({"ab": 1}, {"pattern": "llama9"}, "Give one of v1"),
        ({"ab": 1}, {"inputs": "a.jsonl"}, "either --input or --counts"),
        ({"ab": -1}, {}, "negative count"),
        ({"ab": 0.5}, {}, "no table of word counts"),
        ({"ab": 1 << 62}, {}, "past 64 bits"),
    ],
)
def test_what_cannot_work_is_refused(counts, options, message, tmp_path):
    with pytest.raises(MegatokError, match=message):
        train_bpe(counts=[counts_file(tmp_path / "c", counts)], **{"vocab_size": 258, **options})


def test_an_empty_corpus_is_refused(tmp_path):
    with pytest.raises(MegatokError, match="only 0 merges"):
        trained([""], tmp_path, 1)


def test_no_table_may_be_missing_or_come_twice(run, tmp_path):
    def train(*names, fails=True):
        flags = ["--vocab-size", 260, "--output", tmp_path / "out"]
        return run("train-bpe", "--counts", *(tmp_path / n for n in names), *flags, fails=fails)

    counted = count_words(write(tmp_path / "a.jsonl", jsonl(prose(RUSSIAN))), workers=1)
    for name in ("ru0", "ru1", "en0", "en1"):
        replace(counted, shard=(int(name[-1]), 2)).save(tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "ru0")
    assert "shard 1/2 is missing" in train("ru0")
    assert "shard 0/2 is missing" in train("ru0", "ru1", "en1")
    assert "twice" in train("ru0", "ru1", "ru0")
    assert "twice" in train("ru0", "ru1", "link")
    assert "3 merges" in train("en1", "ru0", "ru1", "en0", fails=False)
    with pytest.raises(MegatokError, match="Save it, and give its file"):
        train_bpe(counts=counted, vocab_size=260)


def test_no_option_is_passed_over_beside_counts(tmp_path):
    counts = [counts_file(tmp_path / "c", {"ab": 1})]
    with pytest.raises(TypeError, match="add_special_tokens"):
        train_bpe(counts=counts, vocab_size=258, add_special_tokens=["<a>"])
    for option in ({"where": "lang==ru"}, {"shard": (0, 2)}):
        with pytest.raises(MegatokError, match="cannot filter --counts"):
            train_bpe(counts=counts, vocab_size=258, **option)


def test_tied_pairs_do_not_all_become_python_objects(monkeypatch):
    monkeypatch.setattr("megatok.vocabulary.merges._MOST_IN_HEAP", 10)
    symbols = np.array([(left, right) for left in range(30) for right in range(30)]).ravel()
    queue = _Queue(_Text(Words(symbols, np.full(900, 2), np.ones(900, int)), symbols=30).pairs)
    assert queue.refresh()
    assert [(key >> 31, key & 255) for _, key, _ in queue._heap] == [(0, n) for n in range(10)]


def test_a_step_takes_a_bounded_number_of_places(monkeypatch):
    def merge(text, pairs, **options):
        steps.append(len(pairs))
        original(text, pairs, **options)

    steps, original = [], _Text.merge
    monkeypatch.setattr(_Text, "merge", merge)
    monkeypatch.setattr("megatok.vocabulary.merges._PLACES_IN_STEP", 10)
    learn_merges(Words(np.arange(60), np.full(30, 2), np.ones(30, int)), BYTES, 30)
    assert steps == [10, 10, 10]
