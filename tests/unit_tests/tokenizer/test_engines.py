"""Engines give the references' ids, and the guards catch one that does not."""

import io
import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import preprocess
from megatok.tokenizer.engines import choice, encoder
from megatok.tokenizer.engines.encoder import EngineEncoder, choose_encoder
from megatok.tokenizer.engines.gigatoken_routes import QWEN2_PATTERN
from megatok.tokenizer.engines.route import Encoded
from megatok.tokenizer.engines.suspects import CodePoints
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.tiktoken import PATTERNS
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

CASED = "google-bert/bert-base-multilingual-cased"


def gpt2_with(**stages):
    definition = tokenizer("gpt2").parsed_definition() | stages
    return HuggingFaceTokenizer(definition=tokenizer_json.encode(definition), roles={})


def split_by(pattern):
    steps = [tokenizer_json.split_on(pattern), tokenizer_json.byte_level(use_regex=False)]
    return {"type": "Sequence", "pretokenizers": steps}


def smollm2_with_digits():
    """As its makers published it; transformers 5 drops the step for digits."""
    steps = [
        {"type": "Digits", "individual_digits": True},
        tokenizer_json.byte_level(use_regex=True),
    ]
    definition = tokenizer("smollm2").parsed_definition()
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return HuggingFaceTokenizer(definition=tokenizer_json.encode(definition), roles={})


FAMILIES = {
    **{
        name: lambda name=name: tokenizer(name)
        for name in ("gpt2", "tekken", "llama3", "mistral", "xlmr", "bert", "bert-files")
    },
    "smollm2": smollm2_with_digits,
    "qwen2-rules": lambda: gpt2_with(
        normalizer={"type": "NFC"}, pre_tokenizer=split_by(QWEN2_PATTERN)
    ),
    "llama3-rules": lambda: gpt2_with(pre_tokenizer=split_by(PATTERNS["llama3"])),
    "tekken-rules": lambda: gpt2_with(pre_tokenizer=split_by(PATTERNS["v2"])),
    "bert-cased": lambda: build_tokenizer(
        {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": CASED}
    ),
    "bert-files-cased": lambda: build_tokenizer(
        {"tokenizer_type": "BertWordPieceCase", "vocab_file": CASED}
    ),
}
ATOMS = [*" \n\t\ra.=-0'_/я猫🦊▁\xa0\u200b\u0301Σſ\ufffd", "the", "Hello", "'S", "ﬁ", "ｶﾞ", "＜s＞"]


def every_code_point(guarded):
    """Each in a few contexts, except those that are sent to the reference as a whole class."""
    routed = CodePoints(guarded.route.suspects).table
    routed[0xD800:0xE000] = True
    return [f"a{c}B {c}'s1{c}\n" for c in map(chr, np.flatnonzero(~routed))]


def repetitions():
    """Runs make ties, and mixed whitespace is where patterns differ."""
    draw = random.Random(0)
    counts = [1, 1, 1, 2, 3, 5, 9, 22, 101]
    return [
        "".join(draw.choice(ATOMS) * draw.choice(counts) for _ in range(draw.randint(1, 6)))
        for _ in range(2000)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_agrees_on_every_code_point_and_on_runs(family):
    tok = FAMILIES[family]()
    guarded = EngineEncoder(tok)
    texts = every_code_point(guarded) + repetitions()
    assert len(guarded.suspects(texts, Counter())) < len(texts) / 20
    ids, lengths = guarded.encode(texts, Counter())
    expected = tok.tokenize_batch(texts, bos=False, eos=False)
    if not all(map(np.array_equal, (ids, lengths), Encoded.of(expected))):
        rows = zip(texts, np.split(ids, np.cumsum(lengths)), expected, strict=False)
        pytest.fail(ascii([text for text, row, right in rows if row.tolist() != right][:20]))


@pytest.mark.parametrize("family", ["bert", "bert-files"])
def test_bert_agrees_on_texts_so_long_that_its_engine_would_cut_them(family):
    tok = tokenizer(family)
    guarded = EngineEncoder(tok)
    cuttable = ["understanding\n" * 5041, ("понимание," * 700 + " ") * 5]
    texts = [*cuttable, "understanding," * 5041, "a " + "понимание," * 3501]
    assert guarded.suspects(texts, Counter()) == {2, 3}
    expected = Encoded.of(tok.tokenize_batch(texts, bos=False, eos=False))
    assert all(map(np.array_equal, guarded.encode(texts, Counter()), expected))


def test_suspect_code_points_are_traced_to_their_texts():
    suspects = CodePoints(["unsettled", "standard-bert-uncased"])
    assert suspects.texts_with_any(["", "ab", "\u088f", "é", "", "x\U0010ffff"]) == {2, 5}
    assert suspects.texts_with_any(["a", "\x7f"]) == {1}


@pytest.mark.parametrize(
    "stages",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": split_by(r"\S+|\s+")},
        {"pre_tokenizer": tokenizer_json.byte_level(use_regex=True) | {"add_prefix_space": True}},
    ],
)
def test_an_unknown_configuration_goes_to_the_reference(stages):
    chosen = choose_encoder(gpt2_with(**stages), refusal=None)
    assert chosen.name == "reference"
    assert "no engine is known" in chosen.reason


def test_an_engine_of_another_version_is_not_used(monkeypatch):
    monkeypatch.setitem(choice.SWEPT_VERSIONS, "gigatoken", "0.0.1")
    assert "only 0.0.1 has been checked" in choose_encoder(tokenizer("gpt2"), refusal=None).reason


@pytest.fixture
def lie_about(monkeypatch):
    def install(word):
        def lying_route(description):
            route = choice.route_for(description)
            honest = route.load()
            return replace(
                route, load=lambda: lambda texts: honest([t.replace(word, "lie") for t in texts])
            )

        monkeypatch.setattr(encoder, "route_for", lying_route)

    return install


def test_an_engine_that_fails_the_probe_is_not_used(lie_about):
    lie_about("Hello")
    assert "on the probe" in choose_encoder(tokenizer("gpt2"), refusal=None).reason


def test_an_engine_that_lies_later_is_caught_and_its_work_redone(
    lie_about, tmp_path, small_pieces, caplog
):
    lie_about("river")
    tok, texts = tokenizer("gpt2"), ["honest"] * 100 + sentences(100)
    summary = preprocess(write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "o", tok)
    assert pair(summary.prefixes[0]) == megatron_pair(tmp_path, tok, texts, append_eod=False)
    assert (summary.engine, summary.manifests[0].engine) == ("reference", "reference")
    assert "gigatoken gave other ids than the reference" in caplog.text


def test_a_lie_on_standard_input_fails_the_run(lie_about, tmp_path, monkeypatch):
    lie_about("river")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(jsonl(["a river"]).encode())))
    with pytest.raises(MegatokError, match="--engine reference"):
        preprocess("-", tmp_path / "o", tokenizer("gpt2"))
    assert list(tmp_path.iterdir()) == []


def test_the_engine_is_renewed_when_memory_grows_and_the_ids_stay(monkeypatch):
    tok, resident = tokenizer("gpt2"), iter([100, 200, 101 + encoder.CACHE_BYTES, 100, 200])
    monkeypatch.setattr(encoder, "_resident_bytes", lambda: next(resident))
    guarded, engines = EngineEncoder(tok), []
    for seed in range(4):
        words = [f"w{random.Random(seed).getrandbits(64):x}"]
        assert guarded.encode(words, Counter()).ids.tolist() == tok.tokenize(words[0])
        engines.append(guarded._engine)
    assert engines[0] is engines[1] is not engines[2] is engines[3]
