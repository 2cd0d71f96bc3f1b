"""Texts in one buffer behave as the list of strings does, and a search on bytes misses nothing."""

import random
import re

import numpy as np
import pytest

from megatok.tokenizer.engines import sieve
from megatok.tokenizer.engines.encoded import deleted, inserted
from megatok.tokenizer.engines.families import FAMILIES
from megatok.tokenizer.engines.suspects import matches
from megatok.tokenizer.engines.texts import Texts
from tests.families import ATOMS, mixtures


def as_bytes_alone(strings):
    texts = Texts.of(strings)
    return Texts(bytes(texts.utf8), texts.offsets)


def test_texts_are_chosen_and_joined_as_a_list_is():
    draw = random.Random(0)
    for count in range(40):
        strings = mixtures(draw, count)
        texts, is_kept = as_bytes_alone(strings), np.array([draw.random() < 0.6 for _ in strings])
        cut, dropped = draw.randint(0, count), np.flatnonzero(is_kept == 0).tolist()
        kept = [text for n, text in enumerate(strings) if n not in dropped]
        assert list(Texts.joined([texts[cut:], texts[:cut]])) == strings[cut:] + strings[:cut]
        assert list(texts.select(is_kept.astype(bool))) == kept
        assert list(texts.blanked(dropped)) == [
            "" if n in dropped else text for n, text in enumerate(strings)
        ]


def test_the_sieve_keeps_every_text_that_holds_a_string(monkeypatch):
    draw = random.Random(0)
    for block_bytes in [1, 5, 64, 1 << 18] * 15:
        monkeypatch.setattr(sieve, "_BLOCK_BYTES", block_bytes)
        wanted = ["".join(draw.choices(ATOMS, k=draw.randint(1, 3))) for _ in range(12)]
        if draw.random() < 0.3:
            wanted = [f"<|{each}" for each in wanted[: draw.randint(1, 12)]]
        strings = [text[:20] for text in mixtures(draw, 10, wanted)]
        found = sieve.Sieve(map(str.encode, wanted)).candidates(as_bytes_alone(strings))
        assert {n for n, text in enumerate(strings) if any(w in text for w in wanted)} <= {*found}


def test_the_sieve_rules_out_neighbours_in_the_same_script():
    texts = as_bytes_alone(["తెలుగు భాష", "a < b | c", "తె\u0c5c", "<|im|>", "猫🦊"])
    assert sieve.Sieve(["\u0c5c".encode(), b"<|im|>", b"[MASK]"]).candidates(texts) == [2, 3]


def test_a_familys_pattern_finds_the_same_places_from_bytes():
    strings = mixtures(random.Random(0), 500, ["'ſ", "'Sя", "'ll", "a'"])
    for pattern in filter(None, (family.differs_at for family in FAMILIES)):
        expected = [
            (n, *found.span())
            for n, text in enumerate(strings)
            for found in re.finditer(pattern, text)
        ]
        assert list(matches(pattern, as_bytes_alone(strings))) == expected != []


@pytest.mark.parametrize("count", [0, 1, 2, 5000])
@pytest.mark.parametrize(("before", "after"), [(b"", b"]"), (b"[", b""), (b"[[", b"]")])
def test_texts_are_framed_alike_however_many_they_are(count, before, after):
    strings = random.Random(0).choices(["", "a", "猫 and more"], k=count)
    expected = b"".join(before + each.encode() + after for each in strings)
    assert Texts.of(["left out", *strings])[1:].framed(before, after) == expected


@pytest.mark.parametrize("size", [10, 10_000])
@pytest.mark.parametrize("places", [[], [0], [9], [0, 1, 5]])
def test_ids_are_inserted_and_deleted_as_numpy_does(size, places):
    ids, places = np.arange(size, dtype=np.uint16), np.array(places, np.int64)
    assert deleted(ids, places).tolist() == np.delete(ids, places).tolist()
    twice = np.append(places.repeat(2), size)
    assert inserted(ids, twice, 7).tolist() == np.insert(ids, twice, 7).tolist()
