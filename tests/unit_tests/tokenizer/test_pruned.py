from functools import cache

import numpy as np
import pytest
from hypothesis import given

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer import PrunedTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.contract import ANY_TEXT, Contract
from tests.pruning import MAP, WORDS, specials_first, word_tokenizer
from tests.vocabularies import tokenizer


def short_tokens(base):
    """A one-to-one map of the special tokens, and of those with at most three characters."""
    kept = [
        old
        for old, token in base.inv_vocab.items()
        if old in base.special_ids or len(token) <= 3 or token.startswith("<0x")
    ]
    return {old: new for new, old in enumerate(kept)}


@cache
def pruned(name):
    if name == "merged":
        return PrunedTokenizer(tokenizer("bert"), specials_first(tokenizer("bert"), together=3))
    if name == "shared":
        kept = {old: new for new, old in enumerate([256, 257, 258, *range(32, 127)])}
        return PrunedTokenizer(tokenizer("bytes"), kept, unmapped="shared")
    return PrunedTokenizer(tokenizer(name), short_tokens(tokenizer(name)), unmapped="resplit")


class TestContract(Contract):
    @pytest.fixture(params=["merged", "shared", "mistral-llama2"])
    def tok(self, request):
        return pruned(request.param)


def test_merged_tokens_share_an_id_and_decode_to_a_representative():
    tok = PrunedTokenizer(word_tokenizer(), MAP)
    assert tok.tokenize_batch(["cat", "cats fish"]) == [[2], [2, 3]]
    assert tok.detokenize([2, 3]) == "cat fish"
    assert tok.vocab == {"[UNK]": 0, "[PAD]": 1, "cat": 2, "fish": 3}
    assert [tok.token_id(word) for word in ("cat", "cats", "fish", "dog")] == [2, 2, 3, None]
    assert tok.offsets([2, 3], "cats fish") == [0, 5]


def test_without_a_map_no_id_changes():
    tok = PrunedTokenizer(word_tokenizer())
    assert (tok.tokenize("bird cats"), tok.vocab_size) == ([6, 3], 7)


@pytest.mark.parametrize(
    "form",
    [
        {str(old): str(new) for old, new in MAP.items()},
        [0, 1, 2, 2, None, 3],
        np.array([0, 1, 2, 2, -1, 3, -1]),
    ],
)
def test_every_form_of_a_map_gives_the_same_tokenizer(form):
    expected = PrunedTokenizer(word_tokenizer(), MAP).fingerprint
    assert PrunedTokenizer(word_tokenizer(), form).fingerprint == expected


def test_the_fingerprint_sees_the_map_and_the_policy():
    base = word_tokenizer()
    variants = [
        PrunedTokenizer(base, MAP),
        PrunedTokenizer(base, MAP | {6: 3}),
        PrunedTokenizer(base, MAP, unmapped="unknown"),
    ]
    assert len({tok.fingerprint for tok in variants}) == 3


@pytest.mark.parametrize(
    ("old_to_new", "message"),
    [
        ({}, "is empty"),
        (MAP | {-1: 0}, "-1, which is no id"),
        (MAP | {4: -2}, "-2, which is no id"),
        (MAP | {"dog": 0}, "'dog', which is no id"),
        (MAP | {4: 1.5}, "1.5, which is no id"),
        (MAP | {4: True}, "True, which is no id"),
        (MAP | {7: 0}, "only 7 old ids"),
        (MAP | {"5": 0}, "sends 5 to 3 and to 0"),
        (MAP | {4: 10**12}, "sends nothing to 4"),
        ("map.json", "Give a dict or a list"),
    ],
)
def test_a_bad_map_is_refused(old_to_new, message):
    with pytest.raises(ConfigError, match=message):
        PrunedTokenizer(word_tokenizer(), old_to_new)


@pytest.mark.parametrize("word", ["dog", "bird"])
def test_by_default_an_unmapped_token_is_an_error_that_names_it(word):
    tok = PrunedTokenizer(word_tokenizer(), MAP)
    for encode in (tok.tokenize, tok.encode_spans):
        with pytest.raises(TokenizationError, match=f"'{word}'"):
            encode(f"cat {word}")


def test_unmapped_tokens_can_become_the_unknown_token_wherever_that_is():
    tok = PrunedTokenizer(word_tokenizer(), {0: 3, 1: 1, 2: 2, 3: 2, 5: 0}, unmapped="unknown")
    assert tok.tokenize("cat dog fish bird") == [2, 3, 0, 3]
    assert (tok.vocab_size, tok.detokenize([3])) == (4, "[UNK]")


def test_unmapped_tokens_can_share_one_further_id():
    tok = PrunedTokenizer(word_tokenizer(), MAP, unmapped="shared")
    assert tok.tokenize("cat dog fish bird zebra") == [2, 4, 3, 4, 0]
    assert (tok.vocab_size, tok.special_ids) == (5, {0, 1})
    assert PrunedTokenizer(word_tokenizer(), range(7), unmapped="shared").vocab_size == 7


@pytest.mark.parametrize("name", ["gpt2", "mistral-llama2"])
@given(text=ANY_TEXT)
def test_unmapped_tokens_can_be_split_again_without_losing_text(name, text):
    tok = pruned(name)
    text += " extraordinary"
    ids, old_ids = tok.tokenize(text), tok.base.tokenize(text)
    assert tok.detokenize(ids) == tok.base.detokenize(old_ids)
    assert len(ids) > len(old_ids)


def test_splitting_again_takes_the_fewest_tokens_and_keeps_word_boundaries():
    bert = tokenizer("bert")
    kept = ["[CLS]", "[SEP]", "pl", "play", "##ay", "##i", "##in", "##ing", "##g", "ing"]
    tok = PrunedTokenizer(
        bert, {bert.vocab[token]: new for new, token in enumerate(kept)}, unmapped="resplit"
    )
    assert [kept[new] for new in tok.tokenize("playing")] == ["[CLS]", "play", "##ing", "[SEP]"]
    with pytest.raises(TokenizationError, match=r"'played'.*cannot spell"):
        tok.tokenize("played")


def test_a_policy_that_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="error, unknown, shared, resplit"):
        PrunedTokenizer(word_tokenizer(), MAP, unmapped="zero")
    with pytest.raises(ConfigError, match="none in the map"):
        PrunedTokenizer(word_tokenizer(), {2: 0}, unmapped="unknown")
    with pytest.raises(ConfigError, match="also ends documents"):
        PrunedTokenizer(tokenizer("gpt2"), {50256: 0}, unmapped="unknown")


def test_special_ids_are_new_ids():
    tok = pruned("merged")
    assert (tok.pad, tok.unk, tok.cls, tok.sep, tok.mask) == (0, 1, 2, 3, 4)
    assert tok.tokenize("[MASK]") == [2, 4, 3]
    assert tok.control_tokens()["[CLS]"] == tok.vocab["[CLS]"] == 2
    assert tok.layout.special == (range(5),)


def test_a_special_token_represents_its_group():
    words = [*WORDS[2:], "[UNK]", "[PAD]"]
    tok = PrunedTokenizer(word_tokenizer(words), [0, 1, 1, 1, 1, 0, 2])
    assert tok.inv_vocab == {0: "[UNK]", 1: "cats", 2: "[PAD]"}


def test_a_role_that_the_map_lacks_is_absent_but_every_text_keeps_its_frame():
    assert PrunedTokenizer(word_tokenizer(), {0: 0, 2: 1}, unmapped="unknown").pad == -1
    with pytest.raises(ConfigError, match=r"'\[SEP\]'.*every text"):
        PrunedTokenizer(tokenizer("bert"), {100: 0, 101: 1}, unmapped="unknown")


@pytest.mark.parametrize("policy", ["error", "resplit"])
def test_tokens_added_later_follow_the_new_ids(policy):
    base = PrunedTokenizer(word_tokenizer(), MAP, unmapped=policy)
    tok = ExtendedTokenizer(base, tokens=["<new>", "dog"])
    assert tok.tokenize("cats <new> dog fish") == [2, 4, 5, 3]
    assert b"only megatok" in tok.to_files(for_other_tools=True)["tokenizer.json"]


def test_an_engine_is_told_the_whole_map():
    inner = PrunedTokenizer(word_tokenizer(), MAP)
    assert list(inner.describe().id_map) == [0, 1, 2, 2, -1, 3, -1]
    outer = PrunedTokenizer(inner, {0: 1, 1: 0, 3: 2}, unmapped="unknown")
    assert list(outer.describe().id_map) == [1, 0, 1, 1, -1, 2, -1]
    assert outer.describe().markers == {"[UNK]", "[PAD]"}
