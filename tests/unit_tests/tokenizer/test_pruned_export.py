import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from transformers import AutoTokenizer, BertConfig

from megatok import build_tokenizer
from megatok.tokenizer import PrunedTokenizer
from megatok.vocabulary.pruner import Pruner
from tests.pruning import MAP, TEXTS, WORDS, specials_first, word_tokenizer
from tests.vocabularies import BERT, SMOLLM2, tokenizer


def exported(tok, folder):
    tok.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture(scope="module")
def merged():
    return PrunedTokenizer(tokenizer("bert"), specials_first(tokenizer("bert"), together=3))


@pytest.fixture(scope="module")
def folder(merged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    merged.save_pretrained(folder)
    BertConfig().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def shipped(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_a_one_to_one_map_is_a_standard_file(name, tmp_path):
    base = tokenizer(name)
    moved = specials_first(base)
    PrunedTokenizer(base, moved).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))
    stock = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    expected = [[moved[old] for old in ids] for ids in base.tokenize_batch(TEXTS)]
    assert stock(TEXTS).input_ids == expected
    assert stock.unk_token_id == moved[base.unk]


def test_dropping_whole_words_is_a_standard_file(tmp_path):
    tok = PrunedTokenizer(word_tokenizer(), {0: 1, 1: 0, 5: 2}, unmapped="unknown")
    tok.save_pretrained(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    assert stock("cat fish [PAD]").input_ids == [1, 2, 0]


def test_an_added_token_that_moves_before_the_model_keeps_its_id(tmp_path):
    base = build_tokenizer(
        {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": BERT}
        | {"megatron_compat": "core", "special_tokens": ["<new>"]}
    )
    moved = specials_first(base)
    loaded = exported(PrunedTokenizer(base, moved), tmp_path)
    assert loaded("a <new>").input_ids == [2, moved[base.vocab["a"]], 5, 3]


def test_the_shipped_class_gives_the_same_ids_and_text(shipped, merged):
    rows = merged.tokenize_batch(TEXTS)
    assert shipped(TEXTS).input_ids == rows
    assert shipped.batch_decode(rows) == [merged.detokenize(ids) for ids in rows]


def test_the_shipped_class_has_one_id_space(shipped, merged):
    encoding = shipped("Hello, wide world!")
    assert encoding.input_ids[0] == shipped.cls_token_id == 2
    assert encoding.encodings[0].ids == encoding.input_ids
    assert shipped.convert_tokens_to_ids(encoding.tokens()) == encoding.input_ids
    assert encoding.word_ids() == [None, 0, 1, 2, 3, 4, None]
    assert len(shipped) == shipped.vocab_size == merged.vocab_size
    assert shipped.get_vocab() == merged.vocab
    assert sorted(shipped.added_tokens_decoder) == sorted(shipped.all_special_ids) == [*range(5)]


def test_both_ways_to_pad_insert_the_new_pad_id(tmp_path):
    base = word_tokenizer(["[UNK]", *WORDS[2:], "[PAD]"])
    loaded = exported(PrunedTokenizer(base, {0: 0, 6: 1, 1: 2, 2: 2, 4: 3}), tmp_path)
    texts = ["cat", "cats fish"]
    assert loaded(texts).input_ids == [[2], [2, 3]]
    assert loaded(texts, padding=True).input_ids == [[2, 1], [2, 3]]
    assert loaded.pad(loaded(texts)).input_ids == [[2, 1], [2, 3]]
    array = loaded(texts, padding=True, return_tensors="np").input_ids
    assert isinstance(array, np.ndarray)
    assert array.tolist() == [[2, 1], [2, 3]]
    windows = loaded("cat fish cats", truncation=True, max_length=2, return_overflowing_tokens=True)
    assert windows.input_ids == [[2, 3], [2]]


@pytest.mark.parametrize(("policy", "expected"), [("unknown", 0), ("shared", 4), ("error", None)])
def test_the_shipped_class_follows_the_policy(policy, expected, tmp_path):
    loaded = exported(PrunedTokenizer(word_tokenizer(), MAP, unmapped=policy), tmp_path)
    if expected is None:
        with pytest.raises(ValueError, match="'bird'"):
            loaded("cats bird")
    else:
        assert loaded("cats bird").input_ids == [2, expected]


def test_tokens_added_to_the_shipped_class_get_the_next_new_ids(tmp_path):
    loaded = exported(PrunedTokenizer(word_tokenizer(), MAP), tmp_path / "first")
    assert loaded.add_tokens(["eel", "dog", "cats"]) == 2
    loaded.save_pretrained(tmp_path / "second")
    again = AutoTokenizer.from_pretrained(tmp_path / "second", trust_remote_code=True)
    ours = build_tokenizer(
        {"tokenizer_type": "PrunedTokenizer", "tokenizer_model": tmp_path / "second"}
    )
    text, expected = "eel cats dog", [4, 2, 5]
    assert loaded(text).input_ids == again(text).input_ids == ours.tokenize(text) == expected
    assert len(again) == ours.vocab_size == 6


def test_the_shipped_class_saves_itself_whole(shipped, tmp_path):
    expected = dict(AutoTokenizer.from_pretrained(BERT)("a", "b"))
    expected["input_ids"] = shipped("a", "b").input_ids
    assert expected["token_type_ids"] == [0, 0, 0, 1, 1]
    shipped.save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    for each in (shipped, again, pickle.loads(pickle.dumps(shipped))):
        assert dict(each("a", "b")) == expected


def test_the_shipped_class_renders_a_chat_in_the_new_ids(tmp_path):
    base = tokenizer("smollm2")
    moved = specials_first(base, together=2)
    chat = [{"role": "user", "content": "Hello there"}]
    old_ids = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(chat, return_dict=False)
    loaded = exported(PrunedTokenizer(base, moved), tmp_path)
    ids = loaded.apply_chat_template(chat, return_dict=False, return_tensors="pt")
    assert ids.tolist() == [[moved[old] for old in old_ids]]


def test_saving_with_a_prefix_works(shipped, tmp_path):
    paths = [Path(path) for path in shipped.save_pretrained(tmp_path, filename_prefix="v2")]
    assert tmp_path / "v2-tokenizer.json" in paths
    assert "auto_map" in (tmp_path / "v2-tokenizer_config.json").read_text()
    assert (tmp_path / "mapped_tokenizer.py").exists()


def test_unigram_scores_stay_exact_since_their_last_bit_breaks_ties(tmp_path):
    def scores(library):
        return dict(json.loads(library.to_str())["model"]["vocab"])

    t5 = tokenizer("t5")
    expected = scores(tokenizers.Tokenizer.from_buffer(t5.definition))
    cut = Pruner(t5, target_size=8000).prune([0] * t5.vocab_size).tokenizer
    assert scores(exported(cut, tmp_path / "cut").backend_tokenizer).items() < expected.items()
    moved = exported(PrunedTokenizer(t5, specials_first(t5)), tmp_path / "moved")
    assert scores(moved.backend_tokenizer) == expected

    merged = PrunedTokenizer(t5, specials_first(t5, together=2))
    exported(merged, tmp_path / "merged").save_pretrained(tmp_path / "again")
    again = AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert scores(again.backend_tokenizer.base) == expected
    options = {"tokenizer_type": "PrunedTokenizer", "tokenizer_model": tmp_path / "again"}
    ours = build_tokenizer(options)
    assert scores(tokenizers.Tokenizer.from_buffer(ours.base.definition)) == expected


LOADERS = {
    "auto": lambda folder: AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
    "fast": lambda folder: transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    "bert": lambda folder: transformers.BertTokenizerFast.from_pretrained(folder),
    "library": lambda folder: tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_that_would_ignore_the_map_fails(loader, folder):
    with pytest.raises(Exception, match="trust_remote_code=True"):
        LOADERS[loader](folder)


@pytest.mark.parametrize("loader", LOADERS)
def test_what_cannot_be_exported_fails_in_every_loader(loader, tmp_path):
    PrunedTokenizer(word_tokenizer(), MAP, unmapped="resplit").save_pretrained(tmp_path)
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(Exception, match="only megatok"):
        LOADERS[loader](tmp_path)
