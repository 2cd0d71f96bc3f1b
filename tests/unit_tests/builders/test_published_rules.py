"""Whom a HuggingFaceTokenizer follows where tokenizer.json and transformers' class differ."""

import json

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from megatok import build_tokenizer
from megatok.io.locations import locate
from megatok.tokenizer import SFTTokenizer
from tests.transformers_folders import write_byte_level_folder
from tests.vocabularies import OPTIONS, SMOLLM2, T5

TEXTS = ["x =  1", "In 2024,\n\n  12 cats", "20 a e\u0301"]


def options(model, **more):
    return OPTIONS["gpt2"] | {"tokenizer_model": model, **more}


def ids_by_file(path):
    library = tokenizers.Tokenizer.from_file(str(path))
    return [library.encode(text).ids for text in TEXTS]


def test_smollm2_has_the_ids_that_it_was_trained_on(caplog):
    expected = ids_by_file(locate(SMOLLM2).fetch(["tokenizer.json"]))
    by_class = AutoTokenizer.from_pretrained(SMOLLM2)(TEXTS).input_ids  # the same in version 4
    assert build_tokenizer(options(SMOLLM2)).tokenize_batch(TEXTS) == expected
    assert ("--tokenizer-hf-rules transformers" in caplog.text) == (by_class != expected)
    assert SFTTokenizer(SMOLLM2).tokenize_batch(TEXTS) == expected
    as_before = build_tokenizer(options(SMOLLM2, tokenizer_hf_rules="transformers"))
    assert as_before.tokenize_batch(TEXTS) == by_class


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer"])
@pytest.mark.parametrize("setting", [{}, {"add_prefix_space": True}])
def test_a_byte_level_file_decides_also_for_autotokenizer_after_saving(named, setting, tmp_path):
    write_byte_level_folder(tmp_path, tokenizer_class=named)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    tok = build_tokenizer(options(tmp_path))
    tok.save_pretrained(tmp_path / "saved")
    stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
    expected = [list(text.encode()) for text in TEXTS]
    assert tok.tokenize_batch(TEXTS) == stock(TEXTS).input_ids == expected
    assert tok.eod == stock.eos_token_id == 257


def test_a_role_that_only_the_class_supplies_is_kept(tmp_path):
    write_byte_level_folder(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    stock, tok = AutoTokenizer.from_pretrained(tmp_path), build_tokenizer(options(tmp_path))
    assert (tok.eod, tok.vocab_size) == (stock.eos_token_id, len(stock))


def test_a_folder_that_was_saved_with_the_ids_of_the_class_keeps_them(tmp_path):
    write_byte_level_folder(tmp_path, tokenizer_class="GPT2Tokenizer")
    by_class = AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
    tok = build_tokenizer(options(tmp_path, tokenizer_hf_rules="transformers"))
    tok.save_pretrained(tmp_path / "saved")
    assert build_tokenizer(options(tmp_path / "saved")).tokenize_batch(TEXTS) == by_class


def test_a_file_that_agrees_with_its_class_gets_no_warning(caplog):
    build_tokenizer(OPTIONS["gpt2"])
    assert caplog.messages == []


def test_for_another_kind_the_class_decides_and_save_shows_where_the_file_differs(run, tmp_path):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "Hello", "x", "In"]
    library = tokenizers.Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}))
    library.normalizer = normalizers.BertNormalizer(lowercase=False)
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.add_special_tokens(names[:5])
    library.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert build_tokenizer(options(tmp_path)).tokenize("Hello", bos=False, eos=False) == [5]
    by_file = build_tokenizer(options(tmp_path, tokenizer_hf_rules="file"))
    assert by_file.tokenize_batch(TEXTS) == ids_by_file(tmp_path / "tokenizer.json")

    save = ["save", "--output", tmp_path / "saved", "--tokenizer-type", "HuggingFaceTokenizer"]
    save += ["--tokenizer-model", tmp_path]
    differences = json.loads(run(*save, "--json"))["published_file"]["differences"]
    assert "Hello, world!" in [each["text"] for each in differences]
    assert "--tokenizer-hf-rules file" in " ".join(run(*save).split())
    assert "published file" not in run(*save, "--tokenizer-hf-rules", "file")


def test_the_file_that_is_asked_for_also_breaks_ties_between_unigram_splits(caplog):
    library = tokenizers.Tokenizer.from_file(str(locate(T5).fetch(["tokenizer.json"])))
    texts = [sign * count for sign in "-0" for count in range(1, 40)]
    tok = build_tokenizer(options(T5, tokenizer_hf_rules="file"))
    assert tok.tokenize_batch(texts) == [library.encode(text).ids for text in texts]
    assert caplog.messages == []
