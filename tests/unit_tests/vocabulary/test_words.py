"""Word counts are those of the reference's splitting."""

import os
import pickle
import sys
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from megatok.errors import RunError
from megatok.tokenizer.engines.families import FAMILIES
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.vocabulary import count_words
from megatok.vocabulary.words.counts import Sum, WordCounts, count_in
from megatok.vocabulary.words.splitting import Splitting
from tests.corpora import jsonl, write
from tests.words import ONE_NAME_EACH, jumbles, real_text, reference_words, untrained

BYTE_LEVEL = tokenizer_json.byte_level(use_regex=False)
GPT2 = tokenizer_json.byte_level(use_regex=True)
DIGITS = {"type": "Digits", "individual_digits": True}
[DEEPSEEK] = (family for family in FAMILIES if family.first)
OWN_RULES = {
    "SmolLM2": ([], [DIGITS, GPT2]),
    "GPT-NeoX": ([{"type": "NFC"}], [GPT2]),
    "Qwen": ([{"type": "NFC"}], Splitting.named("qwen2").steps),
    "digits, then Llama 3": ([], [DIGITS, *Splitting.named("llama3").steps]),
    "DeepSeek": (
        [],
        [*map(tokenizer_json.split_on, [*DEEPSEEK.first, DEEPSEEK.pattern]), BYTE_LEVEL],
    ),
    "no family": ([{"type": "Lowercase"}], [{"type": "Punctuation"}, GPT2]),
}


def counted(texts, splitting):
    return count_in([Texts.of(texts)], splitting, table_bytes=1 << 30).as_dict()


def definition(normalizers, steps, **model):
    return tokenizer_json.define(
        {"type": "BPE", "vocab": {}, "merges": [], **model},
        specials={},
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
    )


def table(counts):
    return WordCounts(pa.array(counts, pa.large_string()), np.array([*counts.values()]))


@pytest.mark.parametrize("pattern", ONE_NAME_EACH)
def test_a_pattern_gives_the_words_of_the_reference(pattern):
    texts = [*jumbles(3000), *real_text()]
    assert counted(texts, Splitting.named(pattern)) == reference_words(untrained(pattern), texts)


@pytest.mark.parametrize("name", OWN_RULES)
def test_a_tokenizer_s_own_rules_give_the_words_of_the_reference(name):
    content, texts = definition(*OWN_RULES[name]), jumbles(3000, seed=1)
    library = tokenizers.Tokenizer.from_buffer(tokenizer_json.encode(content))
    splitting = Splitting.of(content)
    assert (splitting.family is None) == (name == "no family")
    assert counted(texts, splitting) == reference_words(library, texts)
    assert counted(texts, pickle.loads(pickle.dumps(splitting))) == reference_words(library, texts)


def test_sentencepiece_s_words_keep_letters_symbols_and_digits_apart():
    spacing = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    splitting = Splitting.of(definition([], [spacing], byte_fallback=True))
    words = ["Hi", ",", " మంచి", " ", ' ("', "x", "\n", "1", "2"]
    assert counted(["".join(words)], splitting) == dict.fromkeys(words, 1)
    texts = jumbles(2000)
    expected = Counter(word for text in texts for word in splitting.reference_words(text))
    assert counted(texts, splitting) == expected


def test_every_code_point_splits_as_in_the_reference():
    """Kimi's pattern has every class. `python -m scripts.word_sweep` tries all patterns."""
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    rows = range(0, len(characters), 512)
    texts = ["".join(characters[start : start + 512]) for start in rows]
    assert counted(texts, Splitting.named("kimi")) == reference_words(untrained("kimi"), texts)


def test_every_kind_of_white_space_may_stand_beside_a_cut():
    spaces = [chr(code) for code in range(0x3001) if unicodedata.category(chr(code))[0] in "ZC"]
    spaces = [each for each in spaces if unicodedata.category(each) != "Cn"]
    texts = [f"a{each}  b\n{each}\n{each}\nc {each}x" for each in spaces]
    for pattern in ("gpt2", "llama3"):
        words = counted(texts, Splitting.named(pattern))
        assert words == reference_words(untrained(pattern), texts)


def test_special_tokens_are_no_words_and_part_of_none(tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl(["a<|endoftext|>b<tool>>", "<tool>", "<to"]))
    words = count_words(corpus, special_tokens=["<tool>"], workers=1).counted.as_dict()
    assert words == {"a": 1, "b": 1, ">": 1, "<to": 1}
    assert count_words(corpus, special_tokens="<tool>", workers=1).counted.as_dict() == words
    stripping = definition([], [GPT2])
    stripping["added_tokens"] = [tokenizer_json.added_token("<m>", 0, special=True)]
    stripping["added_tokens"][0]["lstrip"] = True
    assert counted(["a  <m> b"], Splitting.of(stripping)) == {"a": 1, " b": 1}


def test_the_rarest_and_longest_words_make_way():
    words = table({"common": 9, "ab": 1, "cd": 1, "long": 1, "twice": 2})
    assert words.within(24) is words
    assert words.within(23).as_dict() == {"common": 9, "ab": 1, "cd": 1, "twice": 2}
    smaller = words.within(18)  # it has room for one of two equals
    assert smaller.as_dict() == {"common": 9, "twice": 2}
    assert smaller.dropped_share == 8 / (54 + 8 + 10)


def test_a_sum_holds_twice_its_limit_at_most_and_accounts_for_all_text():
    total = Sum(1000)
    for part in range(50):
        total.add(table({"the": 5, **{f"{part:03}{word:03}": 1 for word in range(50)}}))
        assert total.held_bytes <= 2000
    whole = total.total()
    assert whole.as_dict()["the"] == 250
    assert whole.text_bytes + whole.dropped_bytes == 50 * (15 + 300)


@pytest.mark.usefixtures("small_parts")
def test_the_tables_of_shards_add_up(run, tmp_path):
    texts = jumbles(1500)
    corpus, total = write(tmp_path / "a.jsonl", jsonl(texts)), Counter()
    for shard in range(3):
        output = tmp_path / f"{shard}.parquet"
        run("count-words", "--input", corpus, "--shard", f"{shard}/3", "--output", output)
        columns = pq.read_table(output)
        assert columns.schema.field("count").type == pa.int64()
        total.update(dict(zip(*columns.to_pydict().values(), strict=True)))
    assert total == reference_words(untrained("llama3"), texts)
    error = run("count-words", "--input", corpus, "--shard", "0/3", "--output", output, fails=True)
    assert "holds the counts of shard 2/3" in error
    assert "no table" in run("count-words", "--input", corpus, "--output", corpus, fails=True)


def test_the_reading_flags_apply(run, tmp_path):
    corpus = write(tmp_path / "a.csv", "lang,body\nen,one two\nde,eins\n")
    flags = ["--rename", "body=text", "--where", "lang==en", "--workers", 1]
    run("count-words", "--input", corpus, *flags, "--output", tmp_path / "counts.parquet")
    assert pq.read_table(tmp_path / "counts.parquet")["word"].to_pylist() == [" two", "one"]


def test_a_count_whose_worker_dies_does_not_promise_to_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(Splitting, "chunks", lambda *_: os._exit(9))
    with pytest.raises(RunError, match=r"exit code 9.* Then run the same command again\.$"):
        count_words(write(tmp_path / "a.jsonl", jsonl(["a"])), workers=1)
