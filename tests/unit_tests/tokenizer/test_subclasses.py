"""Users' own classes: they are restored as themselves, and their faults are not the text's."""

import pickle

import pytest

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import CharacterTokenizer, MotionTokenizer, base
from megatok.tokenizer.byte_level import ByteLevelTokenizer

VOCAB = {"a": 0}


@pytest.fixture(autouse=True)
def own_backends(monkeypatch):
    monkeypatch.setattr(base, "BACKENDS", dict(base.BACKENDS))


class LowerCasing(CharacterTokenizer):
    def _encode_plain(self, text):
        return super()._encode_plain(text.lower())


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_subclass_without_a_backend_is_neither_saved_nor_sent(is_wrapped, tmp_path):
    tok = LowerCasing(VOCAB)
    if is_wrapped:
        tok = MotionTokenizer(tok, codebook_size=1)
    for store in (lambda: tok.save_pretrained(tmp_path), tok.to_files):
        with pytest.raises(MegatokError, match="LowerCasing names no backend"):
            store()
    assert list(tmp_path.iterdir()) == []
    assert pickle.loads(pickle.dumps(tok)).tokenize("A") == [0]


def test_a_subclass_with_a_backend_is_restored_as_itself(tmp_path):
    class Named(LowerCasing):
        backend = "lower-casing"

    Named(VOCAB).save_pretrained(tmp_path)
    restored = build_tokenizer({"tokenizer_model": tmp_path})
    assert restored.tokenize("A") == [0]
    assert restored.fingerprint != CharacterTokenizer(VOCAB).fingerprint
    assert CharacterTokenizer.from_pretrained(tmp_path).tokenize("A") == [0]
    with pytest.raises(MegatokError, match="no form"):  # a tokenizer.json would not lower-case
        restored.to_huggingface()


@pytest.mark.parametrize("name", ["bytes", "symbolic", "mine"])
def test_a_backends_name_cannot_be_taken(name):
    type("First", (ByteLevelTokenizer,), {"backend": "mine"})
    holder = base.BACKENDS[name]
    with pytest.raises(MegatokError, match=f"{name!r} belongs to"):
        type("Second", (ByteLevelTokenizer,), {"backend": name})
    assert base.BACKENDS[name] == holder


@pytest.mark.parametrize("fault", [AttributeError, TypeError, KeyError, NotImplementedError])
def test_a_fault_in_a_backends_code_is_not_blamed_on_the_text(fault):
    class Faulty(ByteLevelTokenizer):
        def _encode_plain(self, text):
            raise fault("misspelt")

    for tok in (Faulty(), MotionTokenizer(Faulty(), codebook_size=1)):
        for encode in (tok.tokenize, tok.encode_spans):
            with pytest.raises(fault, match="misspelt"):
                encode("a")
        with pytest.raises(fault, match="misspelt"):
            tok.tokenize_batch(["a"])
