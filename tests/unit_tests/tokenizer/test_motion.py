import json
from argparse import Namespace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatok import build_tokenizer
from megatok.errors import ConfigError, MismatchError, TokenizationError
from megatok.tokenizer import MotionTokenizer, SFTTokenizer
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from tests.contract import ANY_TEXT, Contract
from tests.motion_models import BYTES, byte_motion
from tests.vocabularies import GPT2, OPTIONS, tokenizer

SPELLED = [
    "<MOT_BEGIN>",
    "<MOT_END>",
    "<motion_0>",
    "<motion_7>",
    "<motion_8>",
    "<T2M>",
    "<motion_",
]


def mixed(*parts):
    return st.lists(st.sampled_from([*SPELLED, *parts]), max_size=8).map("".join)


SPACED = mixed(" ", "  ", "\n", "word", "é", ".")


def llama2_style(kind):
    """Pieces with ▁ and byte fallback, in the two ways that Llama 2's tokenizer.json is written."""
    letters = ["▁", "w", "o", "r", "d", "▁w"]
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocab = {token: each for each, token in enumerate(tokens)}
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    prepend = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    decoders = [back, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    definition = {
        "added_tokens": [],
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": [["▁", "w"]]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        **({"normalizer": prepend} if kind == "prepend" else {"pre_tokenizer": first}),
    }
    return HuggingFaceTokenizer(definition=json.dumps(definition).encode(), roles={"eod": 0})


def with_gaps():
    definition = json.loads(tokenizer("bytes").huggingface_files()["tokenizer.json"])
    definition["model"]["vocab"]["far"] = 300
    roles = {"eod": 256, "eos": 256}
    return HuggingFaceTokenizer(definition=json.dumps(definition).encode(), roles=roles)


@cache
def over(base, **options):
    if base in OPTIONS:
        motion = {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 8, **options}
        kind = OPTIONS[base]["tokenizer_type"]
        return build_tokenizer({**OPTIONS[base], **motion, "base_tokenizer_type": kind})
    return MotionTokenizer(with_gaps() if base == "gaps" else llama2_style(base), codebook_size=8)


class TestContract(Contract):
    sample = "Wave <MOT_BEGIN><motion_3><MOT_END> twice 猫"
    texts = st.tuples(ANY_TEXT, mixed(" ", "<M1>", "<PAD>", "<motion_id_2>"), ANY_TEXT).map("".join)

    @pytest.fixture(params=["smollm2", "mistral-llama2", "bytes"])
    def tok(self, request):
        options = {
            "smollm2": {"motion_participants": ("a", "b")},
            "mistral-llama2": {"motion_spelling": "raw", "motion_levels": 2},
            "bytes": {"motion_spelling": "motiongpt"},
        }
        return over(request.param, **options[request.param])


@pytest.mark.parametrize(
    ("spelling", "tokens"),
    [
        ("default", "<MOT_BEGIN> <MOT_END> <motion_0> <motion_1> TASKS <MOTION_MASK>"),
        ("raw", "<PAD> <M_START> <M_END> <M0> <M1> TASKS <MOTION_MASK>"),
        ("motiongpt", " ".join(f"<motion_id_{number}>" for number in range(5)) + " TASKS"),
    ],
)
def test_new_ids_follow_the_bases_in_a_fixed_order(spelling, tokens):
    tok = byte_motion(motion_codebook_size=2, motion_spelling=spelling, motion_participants=["a"])
    expected = [*tokens.replace("TASKS", "<T2M> <M2T> <DENOISE>").split(), "<PID_NULL>", "<PID_a>"]
    added = {token: BYTES + place for place, token in enumerate(expected)}
    assert tok.vocab == {**tokenizer("bytes").vocab, **added}
    assert tok.tokenize("".join(expected)[5 * (spelling == "raw") :]) == [
        each for token, each in added.items() if token != "<PAD>"
    ]


def test_motiongpts_markers_are_the_numbers_after_the_codebook():
    tok = byte_motion(motion_spelling="motiongpt")
    assert tok.detokenize(tok.encode_motion([7])) == "<motion_id_8><motion_id_7><motion_id_9>"
    assert tok.detokenize([tok.codebook().mask]) == "<motion_id_10>"


def test_a_motiongpt_vocabulary_is_refused_under_another_codebook_size(tmp_path):
    held = byte_motion(motion_spelling="motiongpt")
    held.save_pretrained(tmp_path)
    assert MotionTokenizer(tmp_path, codebook_size=8, spelling="motiongpt").layout == held.layout
    for size in (7, 9):
        with pytest.raises(MismatchError, match="codebook size"):
            MotionTokenizer(held, codebook_size=size, spelling="motiongpt")


def test_pad_is_taken_only_where_the_base_has_none():
    assert byte_motion(motion_spelling="raw").pad == tokenizer("bytes").pad
    assert MotionTokenizer(tokenizer("mistral"), codebook_size=2, spelling="raw").pad == 32000


def test_the_codes_count_towards_the_padded_size():
    args = Namespace(
        tokenizer_type="MotionTokenizer", tokenizer_model=GPT2, motion_codebook_size=512
    )
    tok = build_tokenizer(args)
    assert (tok.vocab_size, args.padded_vocab_size) == (50257 + 518, 50816)
    assert tok.layout.motion == (range(50259, 50771),)
    assert tok.layout.text == (range(50256),)


@pytest.mark.parametrize("base", ["null", "mistral-specials", "tekken-v1-core", "bert-files"])
def test_text_without_motion_keeps_the_bases_ids(base):
    tok, plain = over(base), tokenizer(base)
    text = "1 23" if base == "null" else " Hello </s> <CLS>world [BOS]"
    assert tok.tokenize(text) == plain.tokenize(text)
    assert tok.detokenize(plain.tokenize(text)) == plain.detokenize(plain.tokenize(text))
    assert (tok.eod, tok.codebook().begin) == (plain.eod, plain.vocab_size)


@pytest.mark.parametrize(
    "options",
    [
        {"motion_codebook_size": None},
        {"motion_codebook_size": -1},
        {"motion_codebook_size": 1 << 20, "motion_levels": 2},
        {"motion_participants": ["a", "a"]},
        {"motion_participants": ["NULL"]},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError):
        byte_motion(**options)


def test_a_span_is_its_markers_and_one_id_per_code():
    tok = over("smollm2")
    ids = tok.encode_motion([3, 0, 7])
    assert ids == [49152, 49157, 49154, 49161, 49153]
    assert all(type(each) is int for each in ids)
    text = "<MOT_BEGIN><motion_3><motion_0><motion_7><MOT_END>"
    assert tok.detokenize(ids, skip_special_tokens=True) == text
    assert tok.tokenize(text) == ids


@given(levels=st.integers(1, 3), data=st.data())
def test_codes_round_trip_from_lists_arrays_and_tensors(levels, data):
    tok, code = byte_motion(motion_levels=levels), st.integers(0, 7)
    frame = code if levels == 1 else st.lists(code, min_size=levels, max_size=levels)
    codes = data.draw(st.lists(frame, max_size=5))
    for given_as in (codes, tuple(codes), np.array(codes, np.uint8), torch.tensor(codes)):
        assert tok.decode_motion(torch.tensor(tok.encode_motion(given_as))) == codes


def test_each_level_has_its_own_range():
    tok, first = byte_motion(motion_levels=2), BYTES + 2
    assert tok.layout.motion == (range(first, first + 8), range(first + 8, first + 16))
    assert tok.encode_motion([[1, 1], [0, 7]])[1:-1] == [first + 1, first + 9, first, first + 15]


@pytest.mark.parametrize(
    ("levels", "codes", "hint"),
    [
        (1, [0, 8], "code 8 in frame 1"),
        (1, [0, -1], "code -1 in frame 1"),
        (1, np.array([-8]), "code -8 in frame 0"),
        (1, [1 << 32], "code 4294967296"),
        (1, [1 << 70], "integer codes"),
        (1, [1.5], "integer codes"),
        (1, "1 2", "integer codes"),
        (1, 3, "integer codes"),
        (1, None, "integer codes"),
        (1, [[1, 2]], r"shape \(frames,\)"),
        (2, [[1, 8]], "code 8 in frame 0"),
        (2, [[1, -1]], "code -1"),
        (2, [1, 2], r"shape \(frames, 2\)"),
        (2, [[1, 2], [3]], "integer codes"),
    ],
)
def test_bad_codes_are_an_error(levels, codes, hint):
    with pytest.raises(TokenizationError, match=hint):
        byte_motion(motion_levels=levels).encode_motion(codes)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("[<motion_1><motion_9>", "never ends"),
        ("<motion_1><motion_9>]", "outside any span"),
        ("[<motion_1><motion_9>]]", "outside any span"),
        ("[[<motion_1><motion_9>]", "is no code"),
        ("[<motion_1>x<motion_9>]", "is no code"),
        ("[<motion_1><motion_16>]", "is no code"),
        ("[<MOTION_MASK><motion_9>]", "is no code"),
        ("[<motion_9><motion_1>]", "level 1, where 0 is due"),
        ("[<motion_1>]", "middle of a frame"),
    ],
)
def test_a_malformed_span_is_an_error(text, hint):
    tok = byte_motion(motion_levels=2)
    ids = tok.tokenize(text.replace("[", "<MOT_BEGIN>").replace("]", "<MOT_END>"))
    for read in (tok.decode_motion, tok.motion_spans):
        with pytest.raises(TokenizationError, match=hint):
            read(ids)


def test_all_spans_are_found_among_text():
    tok = byte_motion()
    ids = [*b"go ", *tok.encode_motion([1, 2]), *b" and ", *tok.encode_motion([0]), tok.eod]
    assert tok.motion_spans(ids) == [(3, 7, [1, 2]), (12, 15, [0])]
    assert tok.motion_spans(list(b"no motion")) == []
    for not_one_span in (ids, ids[:7], []):
        with pytest.raises(TokenizationError, match="motion_spans"):
            tok.decode_motion(not_one_span)


@pytest.mark.parametrize("base", ["smollm2", "mistral", "mistral-specials", "tekken-v1-core"])
@given(text=SPACED)
def test_text_around_motion_neither_gains_nor_loses_a_space(base, text):
    tok = over(base)
    assert tok.detokenize(tok.tokenize(text)) == text


@pytest.mark.parametrize("kind", ["prepend", "first"])
@given(start=st.sampled_from(["word", "<T2M>"]), text=SPACED)
def test_spaces_also_stay_on_sentencepiece_in_hugging_faces_form(kind, start, text):
    tok = over(kind)
    assert tok.detokenize(tok.tokenize(start + text)) == start + text


@pytest.mark.parametrize("base", ["smollm2", "t5", "bert", "bytes", "gaps", "prepend", "first"])
def test_stock_autotokenizer_gives_the_same_ids(base, tmp_path):
    tok = over(base)
    tok.save_pretrained(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock.convert_tokens_to_ids(list(tok.markers)) == list(tok.markers.values())

    @given(mixed(" ", "  ", "\n", "word", "É", "</s>", "<eod>", "[SEP]", "<|im_end|>"))
    @example("<T2M><eod><T2M> word</s>word<T2M>word <T2M>")
    def check(text):
        assert stock(text).input_ids == tok.tokenize(text)

    check()


@pytest.mark.parametrize("policy", ["auto", "literal"])
def test_a_checkpoints_own_motion_tokens_keep_their_ids(policy, tmp_path):
    tokenizer("bytes").save_pretrained(tmp_path / "base")
    old = AutoTokenizer.from_pretrained(tmp_path / "base", split_special_tokens=False)
    held = ["<PAD>", "<M_START>", "<M_END>", "<M0>", "<M10>", "<M2>"]  # seen codes, string order
    old.add_tokens(held, special_tokens=True)
    old.save_pretrained(tmp_path / "old")
    tok = build_tokenizer(
        {
            "tokenizer_type": "MotionTokenizer",
            "tokenizer_model": tmp_path / "old",
            "motion_codebook_size": 11,
            "motion_spelling": "raw",
            "special_tokens_in_text": policy,
        }
    )
    assert tok.encode_motion([0, 2, 10, 1]) == [260, 262, 264, 263, 265, 261]
    spaced = "<M_START> <M10> <M2> <M_END>"  # as such a checkpoint writes a span
    ids = old(spaced).input_ids
    assert tok.tokenize(spaced) == ids
    assert tok.decode_motion(ids) == [10, 2]
    assert tok.detokenize(ids, skip_special_tokens=True) == spaced
    tok.save_pretrained(tmp_path / "new")
    assert AutoTokenizer.from_pretrained(tmp_path / "new")(spaced).input_ids == ids


def test_65536_codes_stay_contiguous_through_a_save(tmp_path):
    byte_motion(motion_codebook_size=65536).save_pretrained(tmp_path)
    tok, first = build_tokenizer({"tokenizer_model": tmp_path}), BYTES + 2
    assert tok.encode_motion(np.arange(65536))[1:-1] == list(range(first, first + 65536))
    assert tok.tokenize("<motion_65535>") == [first + 65535]
    assert (tmp_path / "megatok.json").stat().st_size < 2000


def test_motion_is_parsed_in_the_content_of_a_conversation():
    motion = over("smollm2")
    answer = motion.encode_motion([1, 2])
    turns = [("user", "<T2M> wave"), ("assistant", motion.detokenize(answer))]
    ids, targets = SFTTokenizer(motion).tokenize_conversation(
        [{"role": role, "content": content} for role, content in turns], True, False
    )
    assert motion.token_id("<T2M>") in ids
    assert targets[targets != -100][:4].tolist() == answer
