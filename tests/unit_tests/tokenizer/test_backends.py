"""Each backend against its reference library, or against the rule."""

import base64
import io
import json
import random
import unicodedata
from argparse import Namespace
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from megatok import MegatokError, build_tokenizer
from megatok.io.locations import locate
from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.tiktoken import PATTERNS
from tests.contract import ANY_TEXT, Contract
from tests.vocabularies import (
    GPT2,
    LLAMA3_RANKS,
    MISTRAL_MODEL,
    OPTIONS,
    SMOLLM2,
    T5,
    TEKKEN,
    tekken_list,
    tokenizer,
)

LANGUAGES = [
    "The ferry leaves at nine, and it's rarely late.",
    "Паром уходит в девять и редко опаздывает.",
    "フェリーは九時に出ます。遅れることは滅多にありません。",
]
LOSSLESS = ["bytes", "gpt2", "gpt2-files", "tekken", "tekken-v1-core", "llama3", "mistral-specials"]
auto = cache(AutoTokenizer.from_pretrained)
as_published = cache(PreTrainedTokenizerFast.from_pretrained)


@pytest.fixture(scope="module")
def gpt2_as_tiktoken(tmp_path_factory):
    """Spellings taken for bytes: ranks that are no consistent merge list."""
    vocab = json.loads(locate(f"{GPT2}/vocab.json").fetch().read_text())
    tokens = dict.fromkeys(
        [*(bytes([b]) for b in range(256)), *(token.encode() for token in vocab)]
    )
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": repr(token)}
        for rank, token in enumerate(tokens)
    ]
    path = tmp_path_factory.mktemp("ranks") / "gpt2.json"
    path.write_text(json.dumps(entries))
    return str(path)


def character_of_each_start(pieces):
    """The rule: a token starts at the character that holds its first byte."""
    content = b"".join(pieces)
    starts = (sum(map(len, pieces[:place])) for place in range(len(pieces)))
    return [len(content[:start].decode(errors="ignore")) for start in starts]


@pytest.mark.parametrize("case", ["gpt2", "tekken-v1", "tekken-v2", "gpt2-ranks", "null"])
def test_a_bare_namespace_builds_a_tokenizer_with_true_offsets(case, gpt2_as_tiktoken):
    kind, model, size, pattern = {
        "gpt2": ("HuggingFaceTokenizer", GPT2, 128000, None),
        "tekken-v1": ("TikTokenizer", tekken_list(), 128000, "v1"),
        "tekken-v2": ("TikTokenizer", tekken_list(), 128000, "v2"),
        "gpt2-ranks": ("TikTokenizer", gpt2_as_tiktoken, 32768, "v1"),
        "null": ("NullTokenizer", None, 128000, None),
    }[case]
    args = Namespace(rank=0, tokenizer_type=kind, tokenizer_model=model, vocab_size=size)
    args.make_vocab_size_divisible_by, args.tensor_model_parallel_size = 128, 8
    if pattern:
        args.tiktoken_pattern, args.tiktoken_num_special_tokens = pattern, 1000
        args.tiktoken_special_tokens = ["<unk>", "<s>", "</s>"]
    tok = build_tokenizer(args)
    assert args.padded_vocab_size % 1024 == 0
    for text in ["1 23 456 789"] if case == "null" else LANGUAGES:
        ids = tok.tokenize(text)
        offsets = tok.offsets(ids, text)
        assert len(offsets) == len(ids)
        assert "".join(text[a:b] for a, b in pairwise([*offsets, len(text)])) == text
        if case == "null":
            assert offsets == [0, 2, 5, 9]
        elif pattern:
            assert offsets == character_of_each_start([tok.inv_vocab[each] for each in ids])
        else:
            spans = auto(GPT2)(text, return_offsets_mapping=True).offset_mapping
            assert offsets == [start for start, _ in spans]


@pytest.mark.parametrize("name", LOSSLESS)
@given(text=ANY_TEXT.filter(lambda text: "\u2581" not in text))
def test_text_survives_a_round_trip(name, text):
    tok = tokenizer(name)
    assert tok.detokenize(tok.tokenize(text)) == text


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "t5", "xlmr", "bert"])
@given(text=ANY_TEXT)
def test_ids_and_text_are_those_of_transformers(name, text):
    tok, reference = tokenizer(name), auto(OPTIONS[name]["tokenizer_model"])
    if name == "smollm2":  # its class in transformers 5 drops a rule of its file
        reference = as_published(SMOLLM2)
    ids = reference(text).input_ids
    assert tok.tokenize(text) == ids
    for skip in (False, True):
        assert tok.detokenize(ids, skip) == reference.backend_tokenizer.decode(ids, skip)


def test_ties_between_unigram_splits_break_as_in_transformers(tmp_path):
    texts = [f"the{sign * count}_" for sign in "0-.=" for count in range(1, 40)]
    expected = auto(T5)(texts).input_ids
    assert tokenizer("t5").tokenize_batch(texts) == expected
    tokenizer("t5").save_pretrained(tmp_path)
    assert build_tokenizer({"tokenizer_model": tmp_path}).tokenize_batch(texts) == expected
    assert auto(tmp_path)(texts).input_ids == expected


@given(text=ANY_TEXT)
def test_ids_and_text_are_those_of_sentencepiece(text):
    reference = cache(sentencepiece.SentencePieceProcessor)(MISTRAL_MODEL)
    ids = reference.encode(text, add_bos=True)
    assert tokenizer("mistral-llama2").tokenize(text) == ids
    assert tokenizer("mistral-llama2").detokenize(ids) == reference.decode(ids)


def test_a_rank_file_gives_the_ids_of_its_makers():
    from llama_models.llama3.tokenizer import Tokenizer as Llama3

    reference, tok = Llama3(Path(LLAMA3_RANKS)), tokenizer("llama3")
    assert PATTERNS["llama3"] == reference.pat_str
    assert (tok.vocab_size, tok.eod) == (reference.n_words, reference.eos_id)
    for text in LANGUAGES:
        assert tok.tokenize(text, bos=True) == reference.encode(text, bos=True, eos=False)


def test_a_tekken_file_gives_the_ids_of_its_makers():
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    reference = Tekkenizer.from_file(TEKKEN)
    assert PATTERNS["v2"] == json.loads(Path(TEKKEN).read_text())["config"]["pattern"]
    for text in LANGUAGES:
        assert tokenizer("tekken").tokenize(text, eos=True) == reference.encode(text, False, True)


def test_a_pattern_that_would_drop_text_is_refused():
    options = OPTIONS["llama3"] | {"vocab_size": 2000}
    for pattern in ("v3", "(", r"\p{L}*|\P{L}"):  # the last also matches an empty text
        with pytest.raises(MegatokError, match=r"none of v1, v2, .*llama3"):
            build_tokenizer(options | {"tiktoken_pattern": pattern})
    tok = build_tokenizer(options | {"tiktoken_pattern": r"[^§\s]+|\s"})
    ranks = {token: rank for token, rank in tok.vocab.items() if isinstance(token, bytes)}
    reference = tiktoken.Encoding(
        "", pat_str=r"[^§\s]+|\s", mergeable_ranks=ranks, special_tokens={}
    )
    assert tok.tokenize("the end") == reference.encode("the end")
    with pytest.raises(MegatokError, match="skips part of the text"):
        tok.tokenize("the § end")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("ΟΣ ΣΟ", ["ο", "##ς", "σ", "##ο"]),
        ("a\ue000b", ["[UNK]"]),
        ("a\u200bb\0", ["ab"]),
        ("a\u2e43b", ["a", "[UNK]", "b"]),
        ("a\U0002b820b", ["a", "[UNK]", "b"]),
        ("x" * 201, ["[UNK]"]),
    ],
    ids=lambda value: unicodedata.name(value[1], "") if isinstance(value, str) else "",
)
def test_legacy_bert_follows_the_original_where_transformers_does_not(text, tokens):
    tok = tokenizer("bert-files")
    assert [tok.inv_vocab[each] for each in tok.tokenize(text)] == tokens
    assert tok.unk not in tok.tokenize("x" * 200)


def test_offsets_count_characters_and_not_bytes(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["é!"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=261,
        byte_fallback=True,
        add_dummy_prefix=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tok = build_tokenizer(
        {"tokenizer_type": "GPTSentencePieceTokenizer", "tokenizer_model": tmp_path}
    )
    assert tok.offsets(tok.tokenize("é猫!"), "é猫!") == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("name", "text", "offsets"),
    [
        ("bert", "  CAFÉ\u200b  Naïve", [0, 2, 9, 14]),
        ("t5", "ﬁne   day", [0, 6, 9]),
        ("t5-sentencepiece", "ﬁne<EOD>day", [0, 3, 8]),
        ("mistral-llama2", "Hello world", [0, 0, 5]),
    ],
)
def test_under_a_normaliser_offsets_point_into_the_original(name, text, offsets):
    tok = tokenizer(name)
    assert tok.offsets(tok.tokenize(text), text) == offsets


def test_offsets_follow_generated_ids():
    tok = tokenizer("gpt2")
    ids = [tok.vocab[token] for token in ("H", "ello", "<|endoftext|>", "Ġw", "orld")]
    assert tok.offsets(ids, "Hello<|endoftext|> world") == [0, 1, 5, 18, 20]
    assert tok.offsets(ids, "Hello world") == [0, 1, 5, 5, 7]
    assert tokenizer("bytes").offsets([97, 0xE7, 0x8C, 98], "a\ufffdb") == [0, 1, 1, 2]


def test_a_stream_holds_back_half_a_character():
    stream = tokenizer("bytes").stream("é".encode()[:1])
    steps = [stream.step(each) for each in torch.tensor([0xA9, *"猫".encode(), 0xE7])]
    assert [*steps, stream.flush()] == ["é", "", "", "猫", "", "\ufffd"]
    tok = tokenizer("mistral")
    hello, world = tok.tokenize("Hello world")
    assert (tok.stream().step(world), tok.stream([hello]).step(world)) == ("world", " world")


def test_a_padding_id_decodes_to_nothing_and_others_are_named():
    tok = build_tokenizer({"tokenizer_type": "NullTokenizer", "vocab_size": 1099})
    assert (tok.vocab_size, tok.layout.padded_size) == (1100, 1152)
    assert tok.detokenize(torch.tensor([40, 1130, 41])) == "40 41"
    for ids, named in (([-100], "-100"), ([9999], "9999"), ([[1]], "flat row"), ([1.0], "1.0")):
        with pytest.raises(MegatokError, match=named):
            tok.detokenize(ids)


@pytest.mark.parametrize("name", ["gpt2", "tekken", "mistral"])
@pytest.mark.parametrize("text", ["=" * 600_000, " " * 1_000_000], ids=["signs", "spaces"])
def test_a_huge_run_gives_a_round_trip_or_an_ordinary_error(name, text):
    tok = tokenizer(name)
    if name == "tekken" and text.isspace():
        with pytest.raises(MegatokError, match="1,000,000 characters"):
            tok.tokenize(text)
    else:
        assert tok.detokenize(tok.tokenize(text)) == text


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "tekken", "mistral", "mistral-specials"])
def test_the_policy_decides_whether_text_can_spell_a_control_token(name):
    parse, literal = (
        build_tokenizer(OPTIONS[name] | {"special_tokens_in_text": policy})
        for policy in ("parse", "literal")
    )
    control = parse.sep if parse.eos is None else parse.eos
    text = f"a{parse.inv_vocab[control]}b"
    assert control in parse.tokenize(text, eos=False)
    assert control not in literal.tokenize(text, eos=False)
    assert parse.encode_spans(text + text, literal=[(0, len(text))]).ids.count(control) == 1
    assert parse.fingerprint != literal.fingerprint


def test_null_tokenizers_check_their_text():
    for text, named in (("1 x", "'x'"), ("1001", "1001"), ("-1", "-1")):
        with pytest.raises(MegatokError, match=named):
            tokenizer("null").tokenize(text)
    assert tokenizer("null-multimodal").convert_tokens_to_ids("<image>") == -200
    assert tokenizer("null-multimodal").convert_tokens_to_ids("7  <image>") == [7, -200]


@given(st.sets(st.text("<>01a", min_size=1, max_size=4), max_size=5), st.text("<>01a"))
def test_spellings_are_found_leftmost_and_longest_first(spellings, text):
    expected, position = [], 0
    while position < len(text):
        length = max(
            (len(each) for each in spellings if text.startswith(each, position)), default=0
        )
        expected += [(position, position + length)] * bool(length)
        position += length or 1
    assert list(Spellings(spellings).find(text)) == expected


@pytest.mark.parametrize(
    "name",
    ["bytes", "smollm2", "gpt2-files", "gpt2-extra", "bert-files", "bert-cased-core", "llama3"],
)
def test_stock_autotokenizer_gives_the_same_ids_from_a_saved_folder(name, tmp_path):
    tok = tokenizer(name)
    tok.save_pretrained(tmp_path)
    draw = random.Random(0)
    parts = [*LANGUAGES, " ", "\n\n", "<fim>", "[MASK]", "<|endoftext|>", "<eod>", "<extra_id_1>"]
    texts = ["".join(draw.choices(parts, k=4)) for _ in range(50)]
    assert AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids == tok.tokenize_batch(texts)


@pytest.mark.parametrize("policy", ["parse", "literal"])
def test_a_plain_sentencepiece_bpe_model_is_exported_with_its_ids(policy, tmp_path):
    tok = build_tokenizer(OPTIONS["mistral-llama2"] | {"special_tokens_in_text": policy})
    tok.save_pretrained(tmp_path)
    draw, parts = random.Random(0), [*LANGUAGES, *" -=a*.\n\0🦊\u2581", " " * 7, "</s>", "<0x41>"]
    texts = ["".join(draw.choices(parts, k=count % 20)) for count in range(500)]
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock(texts).input_ids == tok.tokenize_batch(texts)
    assert stock.decode(tok.tokenize("  é🦊 b"), skip_special_tokens=True) == "  é🦊 b"


def test_a_small_file_cannot_claim_a_huge_vocabulary(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 2**22}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": model}))
    with pytest.raises(MegatokError, match="4,194,304"):
        build_tokenizer(OPTIONS["gpt2"] | {"tokenizer_model": tmp_path / "tokenizer.json"})


def test_no_file_is_exported_where_sentencepiece_would_give_other_ids():
    unigram = OPTIONS["mistral"] | {"tokenizer_model": f"{T5}/spiece.model"}
    with pytest.raises(MegatokError, match="is not BPE"):
        build_tokenizer(unigram).huggingface_files()


def test_saving_over_another_tokenizer_leaves_none_of_its_settings(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"hello": 259}')
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<|im_end|>"}')
    (tmp_path / "chat_template.jinja").write_text("{{ 'old' }}")
    build_tokenizer(OPTIONS["bytes"] | {"chat_template": "{{ 'new' }}"}).save_pretrained(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    assert stock("hello").input_ids == list(b"hello")
    assert (stock.pad_token_id, stock.chat_template) == (258, "{{ 'new' }}")


@pytest.mark.parametrize(
    ("pattern", "is_exported"),
    [(r"\p{N}{1,3}|[^\p{N}]++", True), (r"\p{N}{1,3}+|\P{N}", False), (r"\s+$|\S|\s", False)],
)
def test_a_pattern_that_tokenizers_would_read_otherwise_is_not_exported(pattern, is_exported):
    tok = build_tokenizer(OPTIONS["llama3"] | {"vocab_size": 2000, "tiktoken_pattern": pattern})
    assert (b"only megatok" in tok.to_files(for_other_tools=True)["tokenizer.json"]) != is_exported


def test_a_models_named_tokens_are_not_taken_for_additional_ones(tmp_path):
    """transformers 4 keeps them in a dict, under the name that 5 gives to the list."""
    tokenizer("bytes").save_pretrained(tmp_path)
    (tmp_path / "megatok.json").unlink()
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["extra_special_tokens"] = {"image_token": "<bos>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tok = build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path})
    assert tok.additional_special_tokens_ids == []


class TestTokenizerInPython(Contract):
    """ByT5 has no tokenizer.json, so every call goes to transformers."""

    @pytest.fixture
    def tok(self, byt5):
        return byt5

    def test_its_ids_are_its_bytes_plus_three(self, tok):
        assert tok.tokenize("é!") == [0xC3 + 3, 0xA9 + 3, 0x21 + 3, 1]
        assert tok.detokenize(tok.tokenize("é猫!", eos=False)) == "é猫!"


@pytest.fixture(scope="module")
def byt5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("byt5")
    ByT5Tokenizer().save_pretrained(folder)
    return build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder})


@pytest.mark.parametrize(
    ("text", "starts"), [("[CLS]", [0, 0, 5]), ("[SEP]", [0, 0, 5]), ("[CLS][CLS]", [0, 0, 5, 10])]
)
def test_a_text_that_spells_a_token_of_its_edges_has_its_own_offsets(text, starts):
    tok = tokenizer("bert")
    assert tok.offsets(tok.tokenize(text), text) == starts


def test_a_spare_id_of_a_model_leads_to_the_option_that_lets_it_decode():
    with pytest.raises(MegatokError, match="padded_vocab_size"):
        tokenizer("bytes").detokenize([97, 500])
    assert (
        build_tokenizer(OPTIONS["bytes"] | {"padded_vocab_size": 512}).detokenize([97, 500]) == "a"
    )
