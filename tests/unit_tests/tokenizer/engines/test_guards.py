"""The guards around an engine: what is recognised, the probe, the sample, and memory."""

import io
import multiprocessing
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from megatok import MegatokError
from megatok.data import preprocess
from megatok.errors import TokenizationError
from megatok.tokenizer.engines import choice, encoder, engine
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tokenizer.engines.libraries import Library
from megatok.tokenizer.engines.suspects import unicode_sets
from megatok.tokenizer.formats import tokenizer_json
from scripts.suspects import as_definition, from_definition, revealing_ranks
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.families import engine_share, unsampled
from tests.vocabularies import tokenizer


def split_by(pattern, **settings):
    steps = [
        tokenizer_json.split_on(pattern) | settings,
        tokenizer_json.byte_level(use_regex=False),
    ]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def small(**stages):
    return from_definition(as_definition(revealing_ranks()[:256], [PATTERNS["qwen2"]]) | stages)


@pytest.mark.parametrize(
    "stages",
    [
        {"normalizer": {"type": "Lowercase"}},
        split_by(r"\S+|\s+"),
        split_by(PATTERNS["qwen2"], behavior="MergedWithNext"),
        split_by(PATTERNS["qwen2"], behavior="Removed"),
        split_by(PATTERNS["cl100k"]),  # tokenizers reads it otherwise than tiktoken
        {"pre_tokenizer": tokenizer_json.byte_level(use_regex=True) | {"add_prefix_space": True}},
    ],
)
def test_an_unknown_configuration_goes_to_the_reference(stages):
    chosen = unsampled(small(**stages))
    assert chosen.name == "reference"
    assert "no engine is known" in chosen.reason


def test_a_reference_with_another_unicode_makes_all_new_characters_suspect():
    assert unicode_sets(lambda text: text[0]) == []
    assert "unsettled" in unicode_sets(lambda text: text)
    assert "unsettled" in unicode_sets(lambda text: "")


@pytest.fixture
def tamper(monkeypatch):
    """Has `change` see the texts before the engine. Returns a list that grows with each load."""

    def install(change):
        loads = []

        def tampered_route(description):
            route = choice.route_for(description)

            def load(markers):
                honest = route.load(markers)
                loads.append(markers)
                return Library(
                    lambda texts, room: honest.encode(change(list(texts)), room), honest.pieces
                )

            return replace(route, load=load)

        monkeypatch.setattr(encoder, "route_for", tampered_route)
        return loads

    return install


def lie_about(word):
    return lambda texts: [each.replace(word, word.swapcase()) for each in texts]


@pytest.mark.parametrize("word", ["Hello", "<|endoftext|>"])
def test_an_engine_that_fails_the_probe_is_not_used(tamper, word):
    tamper(lie_about(word))
    assert "on the probe" in unsampled(tokenizer("gpt2")).reason


def test_an_engine_that_lies_later_is_caught_and_its_work_redone(
    tamper, tmp_path, small_parts, caplog
):
    tamper(lie_about("river"))
    tok, texts = tokenizer("gpt2"), ["honest"] * 100 + sentences(100)
    summary = preprocess(write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "o", tok)
    assert pair(summary.prefixes[0]) == megatron_pair(tmp_path, tok, texts, append_eod=False)
    assert (summary.engine, summary.manifests[0].engine) == ("reference", "reference")
    assert "gigatoken gave other ids than the reference" in caplog.text


def test_a_lie_on_standard_input_fails_the_run(tamper, tmp_path, monkeypatch):
    tamper(lie_about("river"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(jsonl(["a river"]).encode())))
    with pytest.raises(MegatokError, match="--engine reference"):
        preprocess("-", tmp_path / "o", small())
    assert list(tmp_path.iterdir()) == []


def test_the_sample_covers_long_texts_and_conversations(tamper):
    tamper(lie_about("river"))
    tok = small()
    with pytest.raises(engine.EngineMismatchError, match="river"):
        encoder.Encoder(tok.describe(), tok).encode(["a river " * 5000])
    with pytest.raises(engine.EngineMismatchError, match="river"):
        encoder.Encoder(tok.describe(), tok).encode_spans(["a river"], [[]])
    with pytest.raises(engine.EngineMismatchError, match="river"):
        encoder.Encoder(tok.describe(), tok).encode_spans(["a river " * 5000], [[]])


def test_surrogates_are_replaced_and_other_types_refused():
    tok = small()
    assert engine_share(tok, ["a \ud800 ", "c"]) == 1
    with pytest.raises(TokenizationError, match="found NoneType"):
        unsampled(tok).encode(["a", None])
    assert unsampled(tok).encode([]).rows() == unsampled(tok).encode_spans([], []).split() == []


@pytest.mark.parametrize(("grows_in_the_engine", "expected_loads"), [(True, 3), (False, 1)])
def test_the_engine_is_renewed_for_its_own_memory_alone(
    tamper, monkeypatch, grows_in_the_engine, expected_loads
):
    resident = [0]

    def grow(texts):
        if grows_in_the_engine and texts == ["new words"]:
            resident[0] += engine.CACHE_BYTES * 0.6
        return texts

    loads, tok = tamper(grow), small()
    monkeypatch.setattr(engine, "_resident_bytes", lambda: resident[0])
    guarded = unsampled(tok)
    for _ in range(5):
        assert engine_share(tok, ["new words"], guarded) == 1
        if not grows_in_the_engine:
            resident[0] += engine.CACHE_BYTES
    assert len(loads) == expected_loads


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bert"])
def test_threads_share_one_engine(tamper, name):
    loads, tok = tamper(list), tokenizer(name)
    shared = unsampled(tok)
    work = [sentences(40, seed=random.Random(seed).random()) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert min(pool.map(lambda texts: engine_share(tok, texts, shared), work)) > 0.9
    assert len(loads) == 1


def test_a_child_forked_while_a_thread_is_in_the_engine_can_encode(tamper):
    inside, leave = threading.Event(), threading.Event()

    def wait(texts):
        if texts == ["wait"]:
            inside.set()
            leave.wait()
        return texts

    def encode_with_a_new_engine():  # the parent's may be in the middle of a change
        assert engine_share(tok, sentences(5), shared) == 1
        assert len(loads) == 2

    loads, tok = tamper(wait), small()
    shared = unsampled(tok)
    threading.Thread(target=shared.encode, args=(["wait"],)).start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=encode_with_a_new_engine, daemon=True
    )
    child.start()
    leave.set()
    child.join(60)
    assert child.exitcode == 0
