"""`tokenize_batch` on an engine. It is held to `tokenize`, which never uses one."""

import copy
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatok import MegatokError
from megatok.errors import MismatchError
from megatok.tokenizer import SFTTokenizer, base
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from megatok.tokenizer.engines.engine import Engine
from tests.families import mixtures
from tests.vocabularies import tokenizer

TEXTS = mixtures(random.Random(0), 300, ["<|endoftext|>", "</s>", "\ud800", "\U0001fae9"])
CHARACTERS = sum(map(len, TEXTS))


@pytest.fixture
def engine_calls(monkeypatch):
    """The number of texts in each call of an engine. One is due with the second batch."""
    calls, encode = [], Engine.encode

    def counted(self, texts, room):
        calls.append(len(texts))
        return encode(self, texts, room)

    monkeypatch.setattr(Engine, "encode", counted)
    monkeypatch.setattr(base, "CHARACTERS_THAT_PAY_FOR_ENGINE", 2 * CHARACTERS)
    return calls


def one_by_one(tok, **options):
    return [tok.tokenize(text, **options) for text in TEXTS]


@pytest.mark.parametrize("name", ["gpt2", "mistral-llama2", "bert"])
def test_an_engine_takes_over_once_enough_text_has_come(name, engine_calls):
    tok = copy.copy(tokenizer(name))
    assert tok.tokenize_batch(TEXTS) == one_by_one(tok)
    assert not engine_calls
    assert tok.tokenize_batch(iter(TEXTS)) == one_by_one(tok)
    assert len(TEXTS) in engine_calls
    assert tok.tokenize_batch(TEXTS, bos=False, eos=True) == one_by_one(tok, bos=False, eos=True)
    engine_calls.clear()
    assert tok.tokenize_batch(["a small batch"]) == [tok.tokenize("a small batch")]
    assert not engine_calls


def test_the_engine_can_be_turned_off(engine_calls):
    tok = ByteLevelTokenizer()
    tok.note(engine="reference")
    assert tok.tokenize_batch(TEXTS * 2) == one_by_one(tok) * 2
    assert not engine_calls


def test_a_subclass_that_encodes_otherwise_gets_no_engine(engine_calls):
    class Lowering(ByteLevelTokenizer):
        def tokenize(self, text, **options):
            return super().tokenize(text.replace("Z", "z"), **options)

    assert Lowering().tokenize_batch(["Z" * 2 * CHARACTERS]) == [[ord("z")] * 2 * CHARACTERS]
    assert not engine_calls


@pytest.mark.usefixtures("engine_calls")
def test_a_large_batch_takes_what_a_small_one_takes():
    tok = SFTTokenizer(ByteLevelTokenizer(), "identity")
    conversation = [{"role": "user", "content": "ab"}]
    assert tok.tokenize_batch([*TEXTS * 2, conversation])[-1] == [97, 98]
    with pytest.raises(MegatokError, match="found NoneType"):
        tok.tokenize_batch([*TEXTS * 2, None])


@pytest.mark.usefixtures("engine_calls")
def test_a_wrong_engine_is_an_error_that_names_the_way_out(monkeypatch):
    tok, encode = ByteLevelTokenizer(), Engine.encode

    def wrong_after_the_probe(self, texts, room):
        return encode(self, [text.replace("xyzzy", "xyzzz") for text in texts], room)

    monkeypatch.setattr(Engine, "encode", wrong_after_the_probe)
    with pytest.raises(MismatchError, match=r"xyzzy.*engine='reference'"):
        tok.tokenize_batch(["xyzzy"] * CHARACTERS)


@pytest.mark.usefixtures("engine_calls")
def test_threads_and_forked_children_share_a_tokenizer():
    tok = copy.copy(tokenizer("gpt2"))
    expected, context = one_by_one(tok), multiprocessing.get_context("fork")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tok.tokenize_batch, [TEXTS] * 6)) == [expected] * 6
        busy = threads.map(tok.tokenize_batch, [TEXTS] * 12)  # the fork comes amid their calls
        results = context.Queue()
        child = context.Process(target=lambda: results.put(tok.tokenize_batch(TEXTS)))
        child.start()
        try:
            assert results.get(timeout=60) == expected
        finally:
            child.kill()
            child.join()
        assert list(busy) == [expected] * 12
