"""Each family gets an engine, which gives the reference's ids.

The sweeps try the edges of each range of like characters. MEGATOK_FULL_SWEEP=1 tries them all.
"""

import os
import random
import unicodedata
from functools import cache, partial
from itertools import groupby

import pytest
import tiktoken
import tiktoken_ext.openai_public as openai
from llama_models.llama3.tokenizer import Tokenizer as Llama3
from llama_models.llama4.tokenizer import Tokenizer as Llama4
from transformers.models.qwen2 import tokenization_qwen2

from megatok import build_tokenizer
from megatok.tokenizer.engines.choice import route_for
from megatok.tokenizer.engines.cuts import Cuts
from megatok.tokenizer.engines.families import FAMILIES, GPT2, PATTERNS, family_of
from megatok.tokenizer.engines.libraries import JOINT
from megatok.tokenizer.engines.suspects import CodePoints
from megatok.tokenizer.formats.tokenizer_json import byte_level, define
from scripts import suspects as sweep
from tests import families
from tests.corpora import sentences
from tests.families import engine_share, engine_share_of_spans, mixtures, unsampled
from tests.vocabularies import tokenizer

CASED = "google-bert/bert-base-multilingual-cased"
AROUND_CUTS = [*",;7\rZαЯאبहกア한", "'s"]
SPELLING = families.byte_level_families(stand_in_size=8000) | families.BYTE_FALLBACK_FAMILIES
NORMALISING = {
    **{name: partial(tokenizer, name) for name in ("t5", "xlmr", "bert", "bert-files")},
    "bert-cased": partial(families.hub, CASED),
    "bert-files-cased": partial(
        build_tokenizer, {"tokenizer_type": "BertWordPieceCase", "vocab_file": CASED}
    ),
}


@cache
def code_points():
    if os.environ.get("MEGATOK_FULL_SWEEP"):
        return sweep.EVERYTHING
    runs = (list(run) for _, run in groupby(sweep.EVERYTHING, sweep.category))
    return sorted({*range(256), *(code for run in runs for code in (run[0], run[-1]))})


def hard_texts(tok, count):
    markers = list(tok.all_markers())
    return mixtures(random.Random(0), count, [*markers[:6], *markers[-30:], "\u088f", "\U0001fae9"])


def assert_cuts_change_nothing(tok, texts):
    cuts = Cuts(route_for(tok.describe()), tok.describe())
    encode = partial(tok.tokenize, bos=False, eos=False)
    cut = {text: parts for text in texts if len(parts := cuts.every(text, 1)) > 1}
    assert len(cut) > len(texts) / 50
    for text, stretches in cut.items():
        assert [each for part in stretches for each in encode(part.text)] == encode(text), text


@pytest.mark.parametrize("family", SPELLING)
def test_a_vocabulary_gives_the_references_ids_and_spans(family):
    tok = SPELLING[family]()
    encoder, texts = unsampled(tok), hard_texts(tok, 600)
    assert encoder.name == "gigatoken", encoder.reason
    assert engine_share(tok, [f"    {text}\n\n" for text in sentences(50)], encoder) == 1
    assert engine_share(tok, texts, encoder) > 0.4
    assert engine_share_of_spans(tok, texts[:200], encoder=encoder) > 0.3
    assert_cuts_change_nothing(tok, texts)


@pytest.mark.parametrize("family", NORMALISING)
def test_a_normalising_vocabulary_agrees_on_code_points_and_on_runs(family):
    tok = NORMALISING[family]()
    encoder, texts = unsampled(tok), hard_texts(tok, 600)
    assert encoder.name == "tokie", encoder.reason
    characters, vacant = [], []
    for c in map(chr, code_points()):
        is_vacant = unicodedata.category(c) in ("Cn", "Co")
        (vacant if is_vacant else characters).append(f"a{c}B {c}'s1{c}\n")
    assert engine_share(tok, characters, encoder) > 0.2
    engine_share(tok, vacant, encoder)  # their ids must agree too, but most go to the reference
    assert engine_share(tok, texts, encoder) > 0.3
    assert_cuts_change_nothing(tok, texts)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.names[0])
def test_a_splitting_rule_agrees_on_code_points_and_on_runs(family):
    """On a vocabulary whose ids show every split."""
    swept = list(map(sweep.among_classes, code_points()))
    for pattern in (family.pattern, *family.variants):
        for tok in sweep.forms(family, pattern):
            encoder, texts = unsampled(tok), hard_texts(tok, 600)
            assert engine_share(tok, texts, encoder) > 0.4, encoder.reason
            assert_cuts_change_nothing(tok, texts)
            assert_cuts_change_nothing(tok, mixtures(random.Random(0), 150, AROUND_CUTS))
            if pattern == family.pattern:
                assert engine_share(tok, swept, encoder) > 0.95


def test_the_step_for_digits_agrees_after_every_kind_of_space_and_in_markers():
    definition = sweep.as_definition(sweep.revealing_ranks(), [GPT2.pattern])
    steps = [{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)]
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    markers, size = ["<a1>", "<  2>", " 3x", "猫4"], len(definition["model"]["vocab"])
    specials = {marker: size + place for place, marker in enumerate(markers)}
    definition["added_tokens"] = define({}, specials=specials)["added_tokens"]
    tok, draw = sweep.from_definition(definition), random.Random(0)
    atoms = [*"0919 \n\t\r\x1c\x7f\x85\xa0\u3000a.猫", "  ", "'s", *markers]
    texts = ["".join(draw.choices(atoms, k=draw.randint(0, 7))) for _ in range(5000)]
    assert engine_share(tok, texts) > 0.3
    assert engine_share_of_spans(tok, texts[:500]) > 0.3
    assert engine_share(tok, [f"a{c}{c}1 {c}2{c}" for c in map(chr, code_points())]) > 0.8


def test_a_marker_cannot_take_the_start_of_the_joint_between_two_texts():
    definition = sweep.as_definition(sweep.revealing_ranks(), [GPT2.pattern])
    specials = {f"a{JOINT[0]}": len(definition["model"]["vocab"])}
    definition["added_tokens"] = define({}, specials=specials)["added_tokens"]
    texts = ["Some text that ends in a", "b", f"a{JOINT[0]}", "a"] * 500
    assert engine_share(sweep.from_definition(definition), texts) > 0.8


def test_nfc_agrees_on_code_points():
    tok = sweep.from_definition(
        sweep.as_definition(sweep.revealing_ranks(), [GPT2.pattern]) | families.NFC
    )
    newer = [unicodedata.normalize("NFD", "\U00011938"), "\U000105d2\u0307", "\U00016d67" * 2]
    assert engine_share(tok, [*map(sweep.among_accents, code_points()), *newer]) > 0.9


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.names[0])
def test_no_code_point_is_routed_on_which_the_engine_agrees(family):
    routed = CodePoints(family.names[:1]).table.nonzero()[0].tolist()
    # The ideographs are one long range.
    some = [code for code in routed if code < 0x20000 or code % 64 == 0]
    tok = next(sweep.forms(family, family.pattern))
    assert list(sweep.differences(tok, some, sweep.among_classes)) == some != []


def test_the_patterns_are_their_makers(monkeypatch):
    monkeypatch.setattr(openai, "load_tiktoken_bpe", lambda *_, **__: {})
    assert PATTERNS["cl100k"] == openai.cl100k_base()["pat_str"]
    assert PATTERNS["o200k"] == openai.o200k_base()["pat_str"]
    assert family_of([openai.r50k_base()["pat_str"]]) is GPT2
    assert (PATTERNS["llama3"], PATTERNS["llama4"]) == (Llama3.pat_str, Llama4.O200K_PATTERN)
    assert PATTERNS["qwen2"] == tokenization_qwen2.PRETOKENIZE_REGEX


def test_a_named_pattern_gives_tiktokens_ids():
    ranks = {token: rank for rank, token in enumerate(families.ranks(families.QWEN_RANKS))}
    pattern = tokenization_qwen2.PRETOKENIZE_REGEX
    right = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    text = " ".join(sentences(5))
    assert families.rank_file(families.QWEN_RANKS, "qwen3").tokenize(text) == right.encode(text)
