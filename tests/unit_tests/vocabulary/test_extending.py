"""No id moves, every new token can occur, and no text gets longer."""

import json
import random
from functools import cache

import pytest
import regex
import tokenizers
from transformers import AutoTokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tokenizer.extension import extended_ids, extensions, old_pieces
from megatok.tokenizer.loading import as_tokenizer
from megatok.tokenizer.tiktoken import TikTokenizer
from megatok.tools.megatron.resuming import differences
from megatok.vocabulary import base_model, extend, train_bpe
from megatok.vocabulary.pruner import Pruner
from megatok.vocabulary.scripts import Scripts
from tests.corpora import jsonl, write
from tests.vocabularies import OPTIONS, tokenizer
from tests.words import (
    CHINESE,
    ENGLISH,
    ONE_NAME_EACH,
    RUSSIAN,
    TELUGU,
    jumbles,
    prose,
    real_text,
    reference_model,
)

TEXTS = prose(RUSSIAN, TELUGU, CHINESE, ENGLISH, count=600)
UNSEEN = [*prose(RUSSIAN, TELUGU, CHINESE, ENGLISH, count=60, seed=1), *jumbles(200)]
NEW = 90
BASES = [
    "smollm2",
    "tekken-v1-core",
    "mistral-llama2",
    "mistral-specials",
    "mistral as tokenizer.json",
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("corpus") / "a.jsonl", jsonl(TEXTS))


@cache
def base_named(name):
    if name in OPTIONS:
        return tokenizer(name)
    stock = tokenizer("mistral").to_huggingface()  # then spaced as transformers spaces it
    stock.backend_tokenizer.normalizer = None
    stock.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        prepend_scheme="first", split=False
    )
    return as_tokenizer(stock)


@cache
def extension(name, corpus):
    return extend(base_named(name), corpus, new_tokens=NEW, workers=1)


@cache
def english(corpus):
    """A small vocabulary that knows no other script."""
    path = write(corpus.with_name("english.jsonl"), jsonl(real_text()[:1]))
    return train_bpe(path, vocab_size=500, workers=1).tokenizer


@pytest.mark.parametrize("name", BASES)
def test_the_three_promises(name, corpus):
    base, new = base_named(name), extension(name, corpus).tokenizer
    size = base.vocab_size
    assert extended_ids(new) == range(size, size + NEW) == range(size, new.vocab_size)
    assert new.meanings()[:size] == base.meanings()
    assert (new.roles.named(), new.special_ids) == (base.roles.named(), base.special_ids)
    assert (new.prefix, new.chat_template) == (base.prefix, base.chat_template)

    assert list(differences(base, new, has_chatted=True)) == []  # so launch grows a checkpoint

    model = tokenizers.Tokenizer.from_buffer(new.definition).model
    for token_id in extended_ids(new):
        assert [token.id for token in model.tokenize(new.inv_vocab[token_id])] == [token_id]

    pieces = old_pieces(new, size)
    for text in [*UNSEEN, "a".join(base.control_tokens())[:200]]:
        ids = new.tokenize(text)
        assert [old for each in ids for old in pieces.get(each, [each])] == base.tokenize(text)


@pytest.mark.parametrize("name", BASES)
def test_the_result_runs_on_the_engine_and_in_transformers(name, corpus, tmp_path):
    new = extension(name, corpus).tokenizer
    expected = list(map(new.tokenize, UNSEEN))
    encoder = Encoder(new.describe(), new)
    assert encoder.load() == "gigatoken", encoder.reason
    assert encoder.encode(UNSEEN).rows(new.prefix) == expected
    new.save_pretrained(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock(UNSEEN).input_ids == expected
    assert stock.init_kwargs["megatok_extensions"] == [[new.vocab_size - NEW, new.vocab_size]]


def test_the_held_out_text_is_not_learned_from_and_gets_shorter(corpus, tmp_path):
    base, result = base_named("smollm2"), extension("smollm2", corpus)
    size = sum(len(text.encode()) for text in result.held_out)
    assert 0.04 < size / len("".join(TEXTS).encode()) <= 0.05
    for each, figure in [
        (base, result.bytes_per_token_before),
        (result.tokenizer, result.bytes_per_token_after),
    ]:
        assert figure == size / sum(len(each.tokenize(text)) for text in result.held_out)
    assert result.bytes_per_token_after > 1.5 * result.bytes_per_token_before


def test_going_on_gives_the_merges_of_training_further(tmp_path):
    texts = real_text()[0].split("\n")
    path = write(tmp_path / "a.jsonl", jsonl(texts))
    bytes_alone = train_bpe(path, vocab_size=257, workers=1).tokenizer
    first = extend(bytes_alone, path, new_tokens=100, workers=1)
    second = extend(first.tokenizer, path, new_tokens=200, workers=1).tokenizer
    assert first.held_out
    learned_from = [text for text in texts if text not in first.held_out]
    expected = reference_model(learned_from, "llama3", 300)["merges"]
    assert second.parsed_definition()["model"]["merges"] == expected
    assert extensions(second) == [range(257, 357), range(357, 557)]
    assert extensions(as_tokenizer(second.to_huggingface())) == extensions(second)
    assert extensions(Pruner(second, target_size=400).prune([1] * 557).tokenizer) == []


def test_one_long_text_is_held_out_in_passages(corpus, tmp_path):
    path = write(tmp_path / "book.txt", "".join(prose(RUSSIAN, count=2000)))
    result = extend(english(corpus), path, new_tokens=20, workers=1)
    assert result.bytes_per_token_after > result.bytes_per_token_before


@pytest.mark.usefixtures("small_parts")
def test_workers_order_and_engine_do_not_matter(corpus, tmp_path, monkeypatch):
    expected = extend(english(corpus), corpus, new_tokens=NEW, workers=1)
    shuffled = write(tmp_path / "b.jsonl", jsonl(random.Random(0).sample(TEXTS, len(TEXTS))))
    monkeypatch.setattr(base_model, "_WORDS_THAT_PAY_FOR_ENGINE", 0)
    found = extend(english(corpus), shuffled, new_tokens=NEW, workers=3)
    assert found.tokenizer.definition == expected.tokenizer.definition
    assert found.held_out == expected.held_out


@pytest.mark.parametrize("name", ["english", "mistral"])
def test_with_scripts_other_text_keeps_its_ids(name, corpus):
    base = english(corpus) if name == "english" else tokenizer(name)
    new = extend(base, corpus, new_tokens=70, scripts=["Telugu", "han"], workers=1).tokenizer
    others = [text for text in UNSEEN if not regex.search(r"[\p{Telugu}\p{Han}]", text)]
    assert list(map(new.tokenize, others)) == list(map(base.tokenize, others))
    for text in (TELUGU, CHINESE):
        assert len(new.tokenize(text)) < 0.9 * len(base.tokenize(text))


def test_scripts_allow_letters_and_the_steps_to_them():
    allows = Scripts(["Cyrillic", "Han"]).allows
    assert all(map(allows, [" я".encode(), "猫".encode()[:2], "a猫".encode(), b"\xb1\xd0\xb1"]))
    assert not any(map(allows, [b" a", b" \xd0", b"\xe7", "。".encode(), "。".encode()[:2]]))
    for name in ("Klingon", "Common", "Han}|{"):
        with pytest.raises(MegatokError, match="no script of Unicode"):
            Scripts([name])


def test_russian_does_not_get_longer_on_llama_3(corpus):
    base = tokenizer("llama3")
    texts = [*prose(RUSSIAN), *["ользова"] * 300]
    path = write(corpus.with_name("russian.jsonl"), jsonl(texts))
    new = extend(base, path, new_tokens=5, scripts=["Cyrillic"], workers=1).tokenizer
    assert len(new.tokenize("ользова")) == 1
    assert new.tokenize(" пользователя") == base.tokenize(" пользователя")
    assert len(base.tokenize(" пользователя")) == 1
    assert len(new.tokenize(RUSSIAN)) < len(base.tokenize(RUSSIAN))


def test_telugu_words_become_pieces_of_mistral_s_model(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(prose(TELUGU)))
    base = tokenizer("mistral")
    with pytest.raises(MegatokError, match=r"gives only \d+ new tokens of these scripts") as error:
        extend(base, path, new_tokens=1000, scripts=["Telugu"], workers=1)
    every = int(regex.search(r"only (\d+)", str(error.value))[1])
    new = extend(base, path, new_tokens=every, scripts=["Telugu"], workers=1).tokenizer
    assert [new.inv_vocab[each] for each in new.tokenize(TELUGU)] == [
        f"▁{word}" for word in TELUGU.split()
    ]


def test_the_command_reports_and_saves(run, corpus, tmp_path):
    english(corpus).save_pretrained(tmp_path / "base")
    flags = ["--tokenizer-model", tmp_path / "base", "--input", corpus, "--workers", 1, "--json"]
    report = json.loads(run("extend", *flags, "--new-tokens", 50, "--output", tmp_path / "out"))
    assert report["vocab_size"] == {"before": 500, "after": 550}
    assert report["bytes_per_token"]["after"] > report["bytes_per_token"]["before"]
    saved = build_tokenizer({"tokenizer_model": tmp_path / "out", "add_special_tokens": ["<t>"]})
    assert extended_ids(saved) == range(500, 550)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bert", "it is a WordPiece model"),
        ("t5-sentencepiece", "is not BPE"),
        ("null", "no form as a tokenizer.json"),
    ],
)
def test_other_kinds_are_refused_before_the_corpus_is_read(name, reason):
    with pytest.raises(MegatokError, match=f"Cannot extend .*{reason}"):
        extend(tokenizer(name), "missing.jsonl", new_tokens=1)


def ranks_with(*tokens, pattern, specials):
    return TikTokenizer(
        tokens=[*(bytes([byte]) for byte in range(256)), *tokens],
        pattern=PATTERNS.get(pattern, pattern),
        specials=specials,
        specials_first=False,
        parse_special=False,
    )


@pytest.mark.parametrize("pattern", ONE_NAME_EACH)
def test_a_rank_that_is_spelled_like_a_special_token_keeps_its_id(pattern, corpus):
    """As <unk>, <s> and </s> are in Qwen's ranks."""
    twins = ["<s>", "[X]", "<|a|>"]
    base = ranks_with(b"<s", b"s>", *map(str.encode, twins), pattern=pattern, specials=twins)
    new = extend(base, corpus, new_tokens=5, scripts=["Telugu"], workers=1).tokenizer
    assert new.meanings()[: base.vocab_size] == base.meanings()
    texts = jumbles(200, atoms=[*twins, *"<s> \n'"])
    for stock in (base.to_huggingface(), new.to_huggingface()):
        assert stock(texts).input_ids == list(map(base.tokenize, texts))
        assert stock.decode([258, 259, 260, 261], skip_special_tokens=True) == "<s>[X]<|a|>"


@pytest.mark.parametrize(
    ("token", "special", "pattern"),
    [(b"<>", "<>", "qwen2"), (b" a", "Ġa", "qwen2"), (b"<s>", "<s>", r"\S+|\s+")],
)
def test_such_a_rank_that_a_text_can_give_is_not_exported(token, special, pattern):
    base = ranks_with(token, pattern=pattern, specials=[special])
    with pytest.raises(MegatokError, match="is spelled like id 256"):
        base.to_huggingface()


def test_the_base_may_be_a_folder_or_one_of_transformers(corpus, tmp_path):
    base = english(corpus)
    base.save_pretrained(tmp_path)
    expected = extend(base, corpus, new_tokens=5, workers=1).tokenizer.vocab
    for given in (tmp_path, base.to_huggingface()):
        assert extend(given, corpus, new_tokens=5, workers=1).tokenizer.vocab == expected
