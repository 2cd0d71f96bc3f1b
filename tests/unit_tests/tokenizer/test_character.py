import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import CharacterTokenizer, MotionTokenizer
from tests.contract import ANY_TEXT, Contract
from tests.vocabularies import GPT2

SPECIALS = {"[UNK]": 0, "[PAD]": 1, "[BOS]": 2, "[EOS]": 3, "[SEP]": 4}
CORPUS = ["Hello, wide world! 0123\r\n", "Мир 🦊 <s>[]"]
CUSTOM = {
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "mask_token": "<mask>",
    "additional_special_tokens": ["<tool>"],
    "added_tokens": ["word", "12"],
    "add_bos": True,
    "add_eos": True,
    "add_sep": True,
    "padding_side": "left",
    "model_max_length": 77,
    "chat_template": "{{ messages[0].content }}",
}
KINDS = {
    "plain": {},
    "bytes": {"byte_fallback": True},
    "literal": {"parse_special": False, "added_tokens": ["word"]},
    "custom": CUSTOM,
}
MARKED_TEXT = st.lists(
    ANY_TEXT | st.sampled_from(["[SEP]", "[UNK]", "[EOS", "<tool>", "<0x41>"]), max_size=3
).map("".join)


def trained(texts=("abc", "ba d"), **options):
    return CharacterTokenizer(**options).train(texts, verbose=False)


def characters(tok):
    return "".join(token for token in tok.vocab if len(token) == 1)


@pytest.fixture(scope="module", params=KINDS)
def tok(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("characters")
    trained(CORPUS, **KINDS[request.param]).save_pretrained(folder)
    return build_tokenizer({"tokenizer_type": "CharacterTokenizer", "tokenizer_model": folder})


@pytest.fixture(scope="module")
def exports(tok, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    tok.save_pretrained(folder)
    return [tok.to_huggingface(), AutoTokenizer.from_pretrained(folder)]


class TestContract(Contract):
    texts = MARKED_TEXT


def test_training_gives_the_scripts_ids_and_the_current_size(capsys):
    tok = CharacterTokenizer()
    assert (tok.vocab, len(tok), tok.tokenize("a")) == (SPECIALS, 5, [0])
    before = tok.fingerprint
    assert tok.train(["xyz"]).train(iter(["abc", "ba d"])) is tok
    assert capsys.readouterr().out.splitlines()[-1] == "Vocabulary size: 10"
    assert tok.vocab == SPECIALS | {"a": 5, "b": 6, "c": 7, " ": 8, "d": 9}
    assert (len(tok), tok.vocab_size, tok.inv_vocab[9]) == (10, 10, "d")
    assert tok.fingerprint != before
    assert tok.tokenize("abz[SEP]🦊") == [5, 6, 0, 4, 0]
    assert tok.detokenize([5, 8, 0]) == "a [UNK]"
    assert tok.convert_ids_to_tokens([5, 999]) == ["a", "[UNK]"]
    assert tok.convert_tokens_to_string(["a", " ", "[EOS]"]) == "a [EOS]"
    tok.get_vocab().clear()
    assert len(tok.get_vocab()) == 10


def test_training_adds_nothing_for_a_special_token():
    assert characters(trained(["a[SEP]b"])) == "ab"
    assert characters(trained(["a[SE", "P]b"])) == "a[SEP]b"
    assert characters(trained(["a[SEP]b"], parse_special=False)) == "a[SEP]b"


def test_counts_sizes_and_sorted_order():
    texts = ["dccbb", "aaa", "e"]

    def kept(texts, **options):
        return characters(CharacterTokenizer().train(texts, **options))

    assert kept(texts, min_count=2) == "cba"
    assert kept(texts, max_size=7) == "ba"
    assert kept(texts, order="sorted") == kept(texts[::-1], order="sorted") == "abcde"
    assert len(CharacterTokenizer(byte_fallback=True).train(texts, max_size=263)) == 263
    long = trained(["b" * 2**20, "ab" * 2**19, "c"])
    assert list(long.character_counts.items()) == [("b", 3 * 2**19), ("a", 2**19), ("c", 1)]


def test_training_that_fails_leaves_the_vocabulary():
    tok = trained()
    for texts, options in [(["x", None], {}), (["x"], {"max_size": 4}), (["x"], {"order": "any"})]:
        with pytest.raises(MegatokError):
            tok.train(texts, **options)
    assert characters(tok) == "abc d"


@given(text=st.text())
def test_each_code_point_is_its_id_or_unknown_or_its_bytes(text):
    plain, with_bytes = (trained(CORPUS, byte_fallback=flag) for flag in (False, True))
    text += "é猫H"
    assert plain.tokenize(text) == [plain.vocab.get(each, 0) for each in text]
    tokens = [
        token
        for each in text
        for token in ([each] if each in plain.vocab else [f"<0x{b:02X}>" for b in each.encode()])
    ]
    ids = with_bytes.tokenize(text)
    assert with_bytes.convert_ids_to_tokens(ids) == tokens
    assert with_bytes.detokenize(ids) == with_bytes.convert_tokens_to_string(tokens) == text


def test_offsets_count_characters():
    for fallback, expected in [(False, [0, 1, 2, 7]), (True, [0, 1, 1, 1, 2, 7])]:
        tok = trained(["é!"], byte_fallback=fallback)
        assert tok.offsets(tok.tokenize("é猫[SEP]!"), "é猫[SEP]!") == expected


def test_a_lone_surrogate_is_the_replacement_character(tmp_path):
    tok = trained(["a\udc07"])
    tok.save_pretrained(tmp_path)
    loaded = CharacterTokenizer.from_pretrained(tmp_path)
    assert characters(loaded) == "a\ufffd"
    assert loaded.tokenize("\ud800a[SEP]\udc07") == [6, 5, 4, 6]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [[5, 6, 7], [5]]),
        ({"add_special_tokens": True, "padding": True}, [[2, 5, 6, 7, 3], [2, 5, 3, 1, 1]]),
        ({"add_special_tokens": True, "padding": True, "max_length": 3}, [[2, 5, 3], [2, 5, 3]]),
        ({"add_special_tokens": True, "max_length": 2}, [[2, 3], [2, 3]]),
        ({"max_length": 2}, [[5, 6], [5]]),
        ({"max_length": 4, "padding": True}, [[5, 6, 7, 1], [5, 1, 1, 1]]),
        ({"max_length": 2, "truncation": False}, [[5, 6, 7], [5]]),
        ({"max_length": 2, "truncation": False, "padding": True}, [[5, 6, 7], [5, 1, 1]]),
    ],
)
def test_batch_encode(options, rows):
    assert trained().batch_encode(["abc", "a"], **options) == rows
    assert trained().batch_encode([], **options) == []


def test_batch_encode_pads_on_the_chosen_side_and_needs_room_for_its_markers():
    tok = trained(padding_side="left", add_bos=True)
    assert tok.batch_encode(["ab", ""], padding=True) == [[5, 6], [1, 1]]
    assert tok.batch_encode(["ab", "a"], True, True) == [[2, 5, 6, 3], [1, 2, 5, 3]]
    with pytest.raises(MegatokError, match="max_length is 1"):
        tok.batch_encode(["a"], add_special_tokens=True, max_length=1)


def test_the_template_is_empty_unless_asked_for():
    assert trained().encode("a", "b") == [5, 6]
    tok = trained(add_bos=True, add_eos=True, add_sep=True)
    assert tok.encode("a") == tok.tokenize("a") == [2, 5, 3]
    assert tok.encode("a", "b") == [2, 5, 4, 6, 3]
    assert tok.encode("a", "b", add_special_tokens=False) == [5, 6]


def test_added_tokens_have_ids_of_their_own_before_and_after_training():
    tok = CharacterTokenizer()
    assert tok.add_tokens("<x>") == 1
    tok.train(["a<x>b"])
    assert tok.add_tokens(["<y>", "<z>", "<y>", "a", "<x>"]) == 2
    assert tok.add_tokens(["<end>"], special_tokens=True) == 1
    assert tok.tokenize("ab<x><y><z><end>") == [5, 6, 7, 8, 9, 10]
    assert tok.detokenize([5, 7, 10], skip_special_tokens=True) == "a<x>"


def test_missing_special_tokens_are_appended():
    tok = CharacterTokenizer.from_vocab({"a": 0, "b": 1})
    assert tok.batch_encode(["az", "b"], padding=True) == [[0, 2], [1, 3]]
    assert CharacterTokenizer({"a": 9}, pad_token="[EOS]").vocab_size == 14


@pytest.mark.parametrize(
    "options",
    [
        {"vocab": {"a": 0, "b": 0}},
        {"vocab": {"a": -1}},
        {"vocab": {"a": 10**12}},
        {"vocab": {"a": "0"}},
        {"vocab": {"": 0}},
        {"vocab": {"\udc07": 0}},
        {"vocab": "vocab.json"},
        {"unk_token": None},
        {"added_tokens": "<x>"},
        {"padding_side": "middle"},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(MegatokError):
        CharacterTokenizer(**options)


@given(text=MARKED_TEXT, pair=MARKED_TEXT.filter(bool))
def test_transformers_gives_the_same_ids_offsets_and_text(tok, exports, text, pair):
    ids, bare = tok.tokenize(text), tok.encode_spans(text)
    for exported in exports:
        assert dict(exported(text)) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
        assert exported(text, pair).input_ids == tok.encode(text, pair)
        encoding = exported(text, add_special_tokens=False, return_offsets_mapping=True)
        assert encoding.offset_mapping == bare.spans
        assert exported.decode(ids) == tok.detokenize(ids)


def settings(tok):
    return tok.fingerprint, tok.padding_side, tok.model_max_length, tok.chat_template


def test_every_setting_survives_saving_here_and_in_transformers(tok, exports, tmp_path):
    tok.save_pretrained(tmp_path / "ours")
    assert settings(CharacterTokenizer.from_pretrained(tmp_path / "ours")) == settings(tok)
    (tmp_path / "ours" / "megatok.json").unlink()
    assert settings(CharacterTokenizer.from_pretrained(tmp_path / "ours")) == settings(tok)
    for place, exported in enumerate(exports):
        assert (len(exported), exported.pad_token_id) == (len(tok), tok.pad)
        exported.save_pretrained(tmp_path / str(place))
        assert settings(CharacterTokenizer.from_pretrained(tmp_path / str(place))) == settings(tok)


def test_the_vocabulary_alone_is_saved_and_found(tmp_path):
    tok, folder = trained(["añ猫"], byte_fallback=True), tmp_path / "new"
    path = folder / "run-vocab.json"
    assert tok.save_vocabulary(folder, "run") == (str(path),)
    assert json.loads(path.read_text("utf-8")) == tok.vocab
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    built = build_tokenizer({"tokenizer_type": "CharacterTokenizer", "vocab_file": path})
    for loaded in (tok.from_json(path), tok.from_pretrained(folder), built):
        assert loaded.fingerprint == tok.fingerprint
    tok.save_vocabulary(folder, "other")
    with pytest.raises(MegatokError, match=r"other-vocab\.json and run-vocab\.json"):
        tok.from_pretrained(folder)


def test_special_tokens_in_text_can_be_literal(tmp_path):
    (path,) = trained(["[SEP"]).save_vocabulary(tmp_path)
    options = {"tokenizer_type": "CharacterTokenizer", "tokenizer_model": path}
    assert build_tokenizer(options).tokenize("[SEP]") == [4]
    literal = build_tokenizer(options | {"special_tokens_in_text": "literal"})
    assert literal.tokenize("[SEP]") == [5, 6, 7, 8, 0]


def test_a_folder_of_a_python_tokenizer_loads_whole(tmp_path, caplog):
    vocab = {"<unk>": 0, "[PAD]": 1, "[BOS]": 2, "[EOS]": 3, "[SEP]": 4, "a": 5, "b": 6}
    files = {
        "vocab.json": vocab,
        "added_tokens.json": {"<x>": 7, "<y>": 7},
        "tokenizer_config.json": {
            "tokenizer_class": "CharacterTokenizer",
            "unk_token": {"content": "<unk>", "lstrip": False},
            "added_tokens_decoder": {
                "0": {"content": "<unk>", "special": True},
                "7": {"content": "<y>", "special": False},
            },
            "padding_side": "left",
            "model_max_length": 10**30,
            "chat_template": "{{ 1 }}",
        },
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    tok = CharacterTokenizer.from_pretrained(tmp_path)
    assert tok.tokenize("az<y><x>") == [5, 0, 7, 8]
    assert settings(tok)[1:] == ("left", None, "{{ 1 }}")
    assert "'<x>' the id 7" in caplog.text


def test_tokens_that_no_text_gives_are_warned_of(tmp_path, caplog):
    (path,) = trained(unk_token="<unk>").save_vocabulary(tmp_path)
    assert CharacterTokenizer.from_json(path, unk_token="<unk>").unk == 0
    assert not caplog.text
    CharacterTokenizer.from_json(path)
    assert "'<unk>'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "nothing"),
        ("vocab.json", '{"a": 0'),
        ("vocab.json", '["a"]'),
        ("vocab.json", '{"a": 0, "b": 0}'),
        ("vocab.json", '{"\\udc07": 0}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0}}, "normalizer": {"type": "NFC"}}'),
        (
            "tokenizer.json",
            '{"model": {"vocab": {"a": 0}}, "pre_tokenizer": {}, "added_tokens": 1}',
        ),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0}}, "pre_tokenizer": {"x": 1}}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0}}, "post_processor": {"type": "Bert"}}'),
    ],
)
def test_a_folder_that_cannot_be_loaded_raises(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(MegatokError, match=tmp_path.name):
        CharacterTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("model", [GPT2, "distilbert/distilbert-base-uncased"])
def test_another_kind_of_tokenizer_on_the_hub_is_refused(model):
    with pytest.raises(MegatokError, match="Load it as a HuggingFaceTokenizer"):
        CharacterTokenizer.from_pretrained(model)


def test_a_hub_name_loads_from_the_cache(tmp_path):
    tok, repository, commit = trained(**CUSTOM), tmp_path / "models--lab--letters", "0" * 40
    tok.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    code = (
        "from megatok.tokenizer import CharacterTokenizer as C;"
        "print(C.from_pretrained('lab/letters').fingerprint)"
    )
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == tok.fingerprint


def test_the_vocabulary_of_a_bpe_tokenizer_is_not_read_as_characters(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    assert CharacterTokenizer.from_pretrained(tmp_path).tokenize("ab") == [0, 1]
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    with pytest.raises(MegatokError, match="has merges beside it"):
        CharacterTokenizer.from_pretrained(tmp_path)


def test_a_wrapper_keeps_its_ids_when_its_base_is_changed():
    base = CharacterTokenizer().train(["ab"])
    wrapper = MotionTokenizer(base, codebook_size=2)
    base.train(["cba"])
    assert wrapper.tokenize("abc<MOT_BEGIN>") == [5, 6, 0, 7]
