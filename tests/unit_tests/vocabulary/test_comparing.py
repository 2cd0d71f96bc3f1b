import json

import pytest

from megatok import MegatokError
from megatok.tokenizer.engines.encoder import Encoder, EngineMismatchError
from megatok.tokenizer.engines.texts import Texts
from megatok.vocabulary import compare, train_bpe
from megatok.vocabulary.measuring import count_spaced_words
from tests.corpora import jsonl, write
from tests.vocabularies import tokenizer
from tests.words import ENGLISH, RUSSIAN, TELUGU, jumbles, prose

TEXTS = [
    *prose(RUSSIAN, TELUGU, ENGLISH, count=100),
    *jumbles(200),
    "a</s> b",
    "[CLS]",
    "\x04",
]  # SmolLM2 drops it


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, words in {"ru": RUSSIAN, "en": ENGLISH}.items():
        corpus = write(tmp_path / f"{name}.jsonl", jsonl(prose(words)))
        train_bpe(corpus, vocab_size=300, workers=1).tokenizer.save_pretrained(f"{name}-bpe")
    return ["ru-bpe", "en-bpe"]


def is_broken(content):
    return "\ufffd" in content.decode(errors="replace")


def test_words_are_cut_at_white_space_as_python_cuts_them():
    texts = [*jumbles(2000), *(f"a{chr(code)}b" for code in range(0x3100))]
    assert count_spaced_words(Texts.of(texts)) == sum(len(text.split()) for text in texts)


@pytest.mark.usefixtures("small_parts")
def test_the_measures_are_those_of_encoding_each_text(tmp_path):
    named = {name: tokenizer(name) for name in ("smollm2", "mistral-specials", "bert")}
    corpus = write(tmp_path / "a.jsonl", jsonl(TEXTS))
    found = compare(named, {"all": corpus}, engine="reference", workers=2)
    for measures, (name, tok) in zip(found, named.items(), strict=True):
        rows = [tok.tokenize(text, bos=False, eos=False) for text in TEXTS]
        ids = [each for row in rows for each in row]
        assert (measures.tokenizer, measures.source, measures.documents) == (
            name,
            "all",
            len(TEXTS),
        )
        assert measures.bytes_per_token == len("".join(TEXTS).encode()) / len(ids)
        assert measures.tokens_per_word == len(ids) / len(" ".join(TEXTS).split())
        assert measures.vocabulary_in_use == len(set(ids)) / tok.vocab_size
        assert measures.unknown_tokens == ids.count(tok.unk)
        assert measures.byte_tokens == sum(
            tok.inv_vocab[each].startswith("<0x") or is_broken(tok.piece(each).inside)
            for each in ids
        )
        changed = sum(tok.detokenize(row) != text for row, text in zip(rows, TEXTS, strict=True))
        assert measures.documents_changed == changed > 0
    assert next(iter(found[0].worst_words)).strip() in TELUGU


def test_json_has_a_line_for_each_tokenizer_and_source(run, folders, tmp_path):
    write(tmp_path / "lang=x/a.jsonl", jsonl(["a b"]))
    inputs = ["both=ru.jsonl", "en.jsonl", "both=en.jsonl", "lang=x/a.jsonl"]
    printed = run("compare", *folders, "--input", *inputs, "--json", "--workers", 1)
    lines = [json.loads(line) for line in printed.splitlines()]
    sources = ["both", "en.jsonl", "lang=x/a.jsonl"]
    assert [(line["source"], line["tokenizer"]) for line in lines] == [
        (source, name) for source in sources for name in folders
    ]
    assert [line["documents"] for line in lines[::2]] == [600, 300, 1]
    assert lines[3]["bytes_per_token"] == lines[3]["bytes"] / lines[3]["tokens"] > 2
    assert lines[2]["tokens_per_word"] > lines[3]["tokens_per_word"]
    assert all("".join(pieces) == word for word, pieces in lines[2]["worst_words"].items())


def test_the_table_has_bars_and_a_text_stays_text(run, folders, monkeypatch):
    flags = ["--input", "\x1b[2J=ru.jsonl", "--text", "имя\x1b[2J", "--workers", 1]
    printed = run("compare", *folders, *flags)
    ru, en = (line.count("#") for line in printed.splitlines()[2:4])
    assert ru == 16 > en > 0
    assert "split worst" in printed
    assert "\x1b" not in printed
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[30;48" in run("compare", *folders, "--text", "имя")


def test_nothing_to_compare_on_is_an_error(run, folders, tmp_path):
    assert "Add --input or --text" in run("compare", *folders, fails=True)
    write(tmp_path / "empty.jsonl", jsonl([""]))
    assert "holds no text" in run("compare", *folders, "--input", "empty.jsonl", fails=True)


def test_an_engine_that_is_caught_gives_way_to_the_reference(folders, monkeypatch):
    def encode(encoder, texts):
        if encoder.name != "reference":
            raise EngineMismatchError("It differs.")
        return original(encoder, texts)

    expected, original = compare(folders, {"ru": "ru.jsonl"}, workers=1), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", encode)
    assert compare(folders, {"ru": "ru.jsonl"}, workers=1) == expected


def test_a_misspelt_engine_is_refused(folders):
    with pytest.raises(MegatokError, match="engine is 'referenc'"):
        compare(folders, {"ru": "ru.jsonl"}, engine="referenc")


def test_other_forms_of_tokenizers_and_sources_get_a_remedy(folders, tmp_path):
    with pytest.raises(MegatokError, match="Give a dict such as"):
        compare(folders, "ru.jsonl")
    with pytest.raises(MegatokError, match="need names"):
        compare([tokenizer("bytes")], {"ru": "ru.jsonl"})
    with pytest.raises(MegatokError, match="megatok save"):
        compare(write(tmp_path / "a.model", b"\n\xff"), {"ru": "ru.jsonl"})
