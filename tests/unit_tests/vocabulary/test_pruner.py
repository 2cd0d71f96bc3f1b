import json
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatok.errors import ConfigError
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.vocabulary.pruner import Pruner
from tests.contract import ANY_TEXT, Contract
from tests.pruning import TEXTS, word_tokenizer
from tests.vocabularies import tokenizer

# Byte-level BPE; BPE with several merges for a token; unigram; WordPiece with appended tokens.
KINDS = ["gpt2", "tekken-v1-core", "t5", "bert", "bert-files"]


def count(base, texts):
    ids = [each for text in texts for each in base.tokenize(text)]
    return np.bincount(ids, minlength=base.vocab_size).tolist()


@cache
def pruning(name):
    return Pruner(tokenizer(name), min_count=1).prune(count(tokenizer(name), TEXTS))


def of_model(model, **stages):
    definition = tokenizer_json.define(model, specials={}, **stages)
    return HuggingFaceTokenizer(definition=json.dumps(definition).encode(), roles={})


def split(tok, text):
    return [tok.inv_vocab[each] for each in tok.tokenize(text)]


class TestContract(Contract):
    @pytest.fixture
    def tok(self):
        return pruning("gpt2").tokenizer


@pytest.mark.parametrize("name", KINDS)
def test_text_of_kept_tokens_is_split_as_before_also_by_stock_transformers(name, tmp_path):
    base, (pruned, old_to_new) = tokenizer(name), pruning(name)
    assert pruned.vocab_size < base.vocab_size / 8
    expected = [[old_to_new[old] for old in ids] for ids in base.tokenize_batch(TEXTS)]
    assert pruned.tokenize_batch(TEXTS) == expected
    pruned.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))
    stock = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    assert stock(TEXTS).input_ids == expected
    assert len(stock) == pruned.vocab_size


@pytest.mark.parametrize("name", KINDS)
def test_special_tokens_keep_their_roles_and_spellings(name):
    base, (pruned, old_to_new) = tokenizer(name), pruning(name)
    assert pruned.roles.named() == {role: old_to_new[i] for role, i in base.roles.named().items()}
    assert pruned.control_tokens().keys() == base.control_tokens().keys()
    text = "a".join(base.control_tokens())
    assert pruned.detokenize(pruned.tokenize(text)) == base.detokenize(base.tokenize(text))


@pytest.mark.parametrize("name", KINDS)
@given(text=ANY_TEXT, data=st.data())
def test_whatever_the_base_could_encode_still_encodes(name, text, data):
    base, pruned = tokenizer(name), pruning(name).tokenizer
    text += base.detokenize(data.draw(st.lists(st.integers(0, base.vocab_size - 1), max_size=30)))
    assert pruned.detokenize(pruned.tokenize(text)) == base.detokenize(base.tokenize(text))


@given(text=ANY_TEXT)
def test_a_sentencepiece_bpe_model_is_cut_through_its_merge_list(text):
    base, (pruned, old_to_new) = tokenizer("mistral-llama2"), pruning("mistral-llama2")
    assert pruned.vocab_size < base.vocab_size
    expected = [[old_to_new[old] for old in ids] for ids in base.tokenize_batch(TEXTS)]
    assert pruned.tokenize_batch(TEXTS) == expected
    decoded = pruned.detokenize(pruned.tokenize(text), skip_special_tokens=True)
    assert decoded == base.detokenize(base.tokenize(text))


def test_a_token_brings_only_the_ancestors_that_it_is_made_from():
    vocab = {token: at for at, token in enumerate(["a", "b", "c", "ab", "bc", "abc"])}
    merges = [("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc")]
    base = of_model({"type": "BPE", "vocab": vocab, "merges": merges})
    pruned = Pruner(base, min_count=1).prune(count(base, ["abc"])).tokenizer
    assert list(pruned.inv_vocab.values()) == ["a", "b", "c", "bc", "abc"]
    assert split(pruned, "abcab") == ["abc", "a", "b"]


@pytest.mark.parametrize(
    "affixes", [{"continuing_subword_prefix": "##"}, {"end_of_word_suffix": "</w>"}]
)
def test_bpe_with_marked_word_parts(affixes):
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.train_from_iterator(
        TEXTS, tokenizers.trainers.BpeTrainer(show_progress=False, **affixes)
    )
    base = HuggingFaceTokenizer(definition=library.to_str().encode(), roles={})
    pruned = Pruner(base, min_count=1).prune(count(base, TEXTS[:1])).tokenizer
    assert split(pruned, TEXTS[0]) == split(base, TEXTS[0])
    spelled = "".join(split(pruned, " ".join(TEXTS))).replace(*affixes.values(), "")
    assert spelled == "".join(" ".join(TEXTS).split()).replace(*affixes.values(), "")
    assert pruned.vocab_size < base.vocab_size


def test_byte_fallback_is_kept():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "aa"]
    vocab = {token: at for at, token in enumerate(tokens)}
    base = of_model({"type": "BPE", "vocab": vocab, "merges": ["a a"], "byte_fallback": True})
    pruned = Pruner(base, min_count=1).prune(count(base, ["a"])).tokenizer
    assert split(pruned, "aaé") == ["a", "a", "<0xC3>", "<0xA9>"]


def test_a_piece_is_kept_if_nothing_else_can_spell_it():
    pieces = [("<unk>", 0.0), ("a", -9.0), ("aa", -2.0), ("aé", -3.0)]
    base = of_model({"type": "Unigram", "vocab": pieces, "unk_id": 0})
    pruned = Pruner(base, min_count=1).prune(count(base, ["a"])).tokenizer
    assert split(pruned, "aaaé") == ["a", "a", "aé"]


def test_the_target_size_is_met_with_the_most_frequent_tokens():
    bert = tokenizer("bert")
    smallest = Pruner(bert, min_count=1).prune([0] * bert.vocab_size).tokenizer
    counts = count(bert, ["zebra zebra zebra violin violin the"])
    pruned = Pruner(bert, target_size=smallest.vocab_size + 2).prune(counts).tokenizer
    assert pruned.vocab.keys() - smallest.vocab.keys() == {"zebra", "violin"}
    pruned = Pruner(bert, min_count=3, keep=[bert.vocab["oboe"]]).prune(counts).tokenizer
    assert pruned.vocab.keys() - smallest.vocab.keys() == {"zebra", "oboe"}


@pytest.mark.parametrize("size", [257, 300, 4096])
def test_ancestors_count_towards_the_target_size(size):
    gpt2 = tokenizer("gpt2")
    assert Pruner(gpt2, target_size=size).prune(count(gpt2, TEXTS)).tokenizer.vocab_size == size


def test_a_target_below_the_alphabet_is_refused():
    with pytest.raises(ConfigError, match="take 257 ids"):
        Pruner(tokenizer("gpt2"), target_size=256)


def test_other_kinds_of_vocabulary_are_refused():
    for base in (word_tokenizer(), tokenizer("null"), tokenizer("t5-sentencepiece")):
        with pytest.raises(ConfigError, match="no BPE, unigram or WordPiece"):
            Pruner(base, min_count=1)
