import json

import pytest
from transformers import PreTrainedTokenizerFast

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import PrunedTokenizer
from tests.pruning import MAP, word_library, word_tokenizer

PRUNED = {"tokenizer_type": "PrunedTokenizer"}


@pytest.fixture
def plain(tmp_path):
    PreTrainedTokenizerFast(
        tokenizer_object=word_library(), unk_token="[UNK]", pad_token="[PAD]"
    ).save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


@pytest.fixture
def scripted(plain):
    """A folder as the research script saves it, but its code only says that it ran."""
    config = json.loads((plain / "tokenizer_config.json").read_text()) | {
        "tokenizer_class": "PrunedTokenizer",
        "auto_map": {"AutoTokenizer": [None, "pruning_tokenizer.PrunedTokenizer"]},
        "pruned_id_map": [0, 1, 2, 2, 0, 3],
    }
    (plain / "tokenizer_config.json").write_text(json.dumps(config))
    (plain / "pruning_tokenizer.py").write_text("raise SystemExit('this code ran')")
    (plain / "config.json").write_text('{"model_type": "bert"}')
    return plain


@pytest.mark.parametrize("trust", [False, True])
def test_a_folder_with_a_map_loads_without_running_its_code(scripted, trust):
    tok = build_tokenizer(PRUNED | {"tokenizer_model": scripted, "trust_remote_code": trust})
    assert tok.tokenize("cat cats dog fish") == [2, 2, 0, 3]
    assert tok.detokenize([2, 0, 3]) == "cat [UNK] fish"
    assert (tok.vocab_size, tok.pad, tok.layout.padded_size) == (4, 1, 128)
    with pytest.raises(MegatokError, match="'bird'"):
        tok.tokenize("bird")


def test_its_hugging_face_form_takes_uneven_batches_and_gives_the_type_asked_for(scripted):
    stock = build_tokenizer(PRUNED | {"tokenizer_model": scripted}).to_huggingface()
    assert stock(["cats", "cat fish"]).input_ids == [[2], [2, 3]]
    padded = stock(["cats", "cat fish"], padding=True, return_tensors="np").input_ids
    assert padded.tolist() == [[2, 1], [2, 3]]
    assert (stock.decode([3]), len(stock)) == ("fish", 4)


def test_the_policy_covers_ids_past_the_end_of_the_list(scripted):
    tok = build_tokenizer(PRUNED | {"tokenizer_model": scripted, "pruned_unmapped": "shared"})
    assert tok.tokenize("bird dog") == [4, 0]


def test_the_plain_type_refuses_a_folder_with_a_map(scripted):
    with pytest.raises(MegatokError, match="PrunedTokenizer"):
        build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": scripted})


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(MAP).encode(),
        json.dumps(MAP, indent=1).replace("\n", "\r\n").encode("utf-16"),
        b"\xef\xbb\xbf[0, 1, 2, 2, null, 3]",
        b'{"format": 1, "old_to_new": [0, 1, 2, 2, -1, 3, -1]}',
    ],
)
def test_a_map_file_applies_to_a_saved_folder(content, tmp_path):
    word_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "map.json").write_bytes(content)
    tok = build_tokenizer(
        PRUNED | {"tokenizer_model": tmp_path / "base", "pruned_id_map": tmp_path / "map.json"}
    )
    assert tok.fingerprint == PrunedTokenizer(word_tokenizer(), MAP).fingerprint


def test_a_map_file_applies_to_any_type(tmp_path):
    (tmp_path / "map.json").write_text('{"97": 1, "256": 0}')
    options = {"base_tokenizer_type": "ByteLevelTokenizer", "pruned_unmapped": "shared"}
    tok = build_tokenizer(PRUNED | options | {"pruned_id_map": tmp_path / "map.json"})
    assert (tok.tokenize("abc"), tok.eod) == ([1, 2, 2], 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [("[0, 1,", "not an id map"), ("7", "not an id map"), ('{"format": 2}', "Upgrade megatok")],
)
def test_a_bad_map_file_is_named(content, message, plain, tmp_path):
    (tmp_path / "map.json").write_text(content)
    with pytest.raises(MegatokError, match=rf"map\.json.*{message}"):
        build_tokenizer(PRUNED | {"tokenizer_model": plain, "pruned_id_map": tmp_path / "map.json"})


def test_a_missing_map_is_an_error(plain):
    for options in ({"tokenizer_model": plain}, {"base_tokenizer_type": "ByteLevelTokenizer"}):
        with pytest.raises(MegatokError, match="--pruned-id-map"):
            build_tokenizer(PRUNED | options)
