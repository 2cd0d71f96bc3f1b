import pytest
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import SymbolicTokenizer
from tests.contract import Contract

TOKENS = ["V0", "V1", "V2", "#5", "#6", "<bos>", "<eos>", "<null>"]


@pytest.fixture
def tok():
    sizes = {"symbolic_num_vocab": 3, "symbolic_num_numbers": 2, "symbolic_first_number": 5}
    return build_tokenizer({"tokenizer_type": "SymbolicTokenizer", **sizes})


class TestContract(Contract):
    sample = "V0 #6 V2  V1\n#5"
    texts = st.lists(st.sampled_from([*TOKENS, "\n", ""]), max_size=8).map(" ".join)


def test_words_come_first_then_numbers_then_markers(tok):
    assert tok.tokenize(" ".join(TOKENS)) == list(range(8))
    assert tok.detokenize(range(8)) == " ".join(TOKENS)
    assert (tok.bos, tok.eos, tok.eod, tok.pad, len(tok)) == (5, 6, 6, 7, 8)
    assert tok.offsets([0, 4, 6], "V0  #6 <eos>") == [0, 4, 7]


@pytest.mark.parametrize("text", ["V3", "#4", "V0V1", "V01", "<eos> v0"])
def test_what_is_no_symbol_is_refused(tok, text):
    with pytest.raises(MegatokError, match=f"'{text.split()[-1]}'.* V0 to V2, #5 to #6"):
        tok.tokenize(text)


@pytest.mark.parametrize(
    "sizes", [{"num_vocab": 0}, {"num_vocab": 10**9}, {"num_numbers": -1}, {"first_number": 0.5}]
)
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(MegatokError, match=next(iter(sizes))):
        SymbolicTokenizer(**sizes)


def test_auto_tokenizer_loads_the_saved_folder(tok, tmp_path):
    tok.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("<bos>V2  #5\nV0 <eos>").input_ids == [5, 2, 3, 0, 6]
    assert loaded.decode(list(range(8))) == " ".join(TOKENS)
    assert (len(loaded), loaded.pad_token_id) == (8, 7)
