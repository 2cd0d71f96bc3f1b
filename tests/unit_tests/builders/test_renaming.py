"""`rename_tokens`, on every type that has spare tokens."""

import pickle

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import CharacterTokenizer
from tests.vocabularies import MOTION, OPTIONS, SFT, package_file

BYTES = OPTIONS["bytes"]
PARSE = {"special_tokens_in_text": "parse"}
MISTRAL_V3 = package_file("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")


@pytest.fixture
def spare(options_by_type, tmp_path):
    """For each kind, its options and one of its spare tokens."""

    def typed(kind, **more):
        return {**options_by_type[kind], "tokenizer_type": kind, **PARSE, **more}

    def saved(name, tok):
        tok.save_pretrained(tmp_path / name)
        return {"tokenizer_model": tmp_path / name}

    ranks = typed("TikTokenizer")
    characters = CharacterTokenizer(additional_special_tokens=["<a>"]).train(["a b"], verbose=False)
    saved("exported", build_tokenizer(ranks))
    (tmp_path / "exported" / "megatok.json").unlink()
    (tmp_path / "map").write_text(str([*range(508)][::-1]))
    over_ranks = ranks | {"base_tokenizer_type": "TikTokenizer"}
    pruning = {"tokenizer_type": "PrunedTokenizer", "pruned_id_map": tmp_path / "map"}
    exported = typed("HuggingFaceTokenizer", tokenizer_model=tmp_path / "exported")
    return {
        "ranks": (ranks, "<SPECIAL_505>"),
        "byte-level": (exported, "<SPECIAL_505>"),
        "unigram": (OPTIONS["t5"], "<extra_id_7>"),
        "wordpiece": (typed("BertWordPieceLowerCase"), "[unused3]"),
        "control": (typed("GPTSentencePieceTokenizer", tokenizer_model=MISTRAL_V3), "[control_99]"),
        "sentinel": (typed("SentencePieceTokenizer", vocab_extra_ids=2), "<extra_id_0>"),
        "characters": (saved("characters", characters), "<a>"),
        "pruned": (over_ranks | pruning, "<SPECIAL_505>"),
        "motion": (
            saved(
                "motion",
                build_tokenizer(MOTION | over_ranks | {"tokenizer_type": "MotionTokenizer"}),
            ),
            "<SPECIAL_505>",
        ),
    }


def test_a_renamed_token_keeps_its_id_and_nothing_else_changes(spare, tmp_path):
    for kind, (options, old) in spare.items():
        before = build_tokenizer(options)
        tok = build_tokenizer(options | {"rename_tokens": [f"{old}=<a=tool>"]})
        token_id = before.vocab[old]
        expected = {"<a=tool>" if name == old else name: i for name, i in before.vocab.items()}
        assert (tok.vocab, tok.roles, type(tok)) == (expected, before.roles, type(before)), kind
        assert tok.tokenize("a b") == before.tokenize("a b")
        assert tok.fingerprint != before.fingerprint

        tok.save_pretrained(tmp_path / "saved")
        again = {"tokenizer_model": tmp_path / "saved", "rename_tokens": {old: "<a=tool>"}}
        for each in (tok, build_tokenizer(again), pickle.loads(pickle.dumps(tok))):
            assert each.fingerprint == tok.fingerprint
            assert each.tokenize("<a=tool>", bos=False, eos=False) == [token_id], kind
            assert token_id not in each.tokenize(old), kind
            assert each.detokenize([token_id]) == "<a=tool>", kind
            assert each.detokenize([token_id], skip_special_tokens=True) == "", kind
        if kind not in ("control", "pruned"):  # these have no plain tokenizer.json
            stock, text = AutoTokenizer.from_pretrained(tmp_path / "saved"), f"a<a=tool>b {old}"
            assert stock(text).input_ids == tok.tokenize(text), kind
            assert len(stock) == before.vocab_size


def test_a_chat_format_gets_its_markers_from_reserved_ids(options_by_type, caplog):
    names = ["<SPECIAL_507>=<|im_start|>", "<SPECIAL_506>=<|im_end|>"]
    options = SFT | options_by_type["TikTokenizer"] | {"base_tokenizer_type": "TikTokenizer"}
    options |= {"rename_tokens": names, "eos_token": "<|im_end|>", "megatron_compat": "legacy"}
    tok = build_tokenizer(options)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ids, mask, *_ = tok.encode_conversation(chat)
    assert (ids[0], ids[mask][1], tok.eos, tok.vocab_size) == (507, 506, 506, 508)
    assert tok.pad not in (506, 507)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["</s>=<end>"], "it is the eod and eos token"),
        (["a=<a>"], "ordinary text"),
        (["<SPECIAL_505>=a"], "has that token already"),
        (["<SPECIAL_505>=<a>", "<SPECIAL_506>=<a>"], "another pair"),
        (["<SPECIAL_505>=<a>", "<SPECIAL_505>=<b>"], "another pair"),
        (["<SPECIAL_504>=<a>"], "chat template writes it"),
        (["<SPECIAL_5>=<a>"], "names no token"),
        (["<SPECIAL_505>"], "Write OLD=NEW"),
        (["<SPECIAL_505>="], "Write OLD=NEW"),
    ],
)
def test_only_a_spare_token_is_renamed_and_only_to_a_free_spelling(pairs, message, options_by_type):
    options = options_by_type["TikTokenizer"] | {"tokenizer_type": "TikTokenizer"}
    with pytest.raises(MegatokError, match=message):
        build_tokenizer(options | {"rename_tokens": pairs, "chat_template": "{{ 1 }}<SPECIAL_504>"})


def test_a_token_that_code_spells_is_refused(tmp_path):
    with pytest.raises(MegatokError, match="a rule of its own"):
        build_tokenizer(MOTION | {"rename_tokens": ["<motion_1>=<a>"]})
    ByT5Tokenizer().save_pretrained(tmp_path)
    options = {"tokenizer_model": tmp_path, "rename_tokens": ["<extra_id_0>=<a>"]}
    with pytest.raises(MegatokError, match="runs as Python code"):
        build_tokenizer(OPTIONS["t5"] | options)


def test_a_spelling_that_would_take_over_a_role_is_refused(options_by_type):
    options = options_by_type["TikTokenizer"] | {"tokenizer_type": "TikTokenizer"}
    options |= {"tiktoken_special_tokens": ["<|endoftext|>"]}
    with pytest.raises(MegatokError, match="'</s>' would become the eod token"):
        build_tokenizer(options | {"rename_tokens": ["<SPECIAL_505>=</s>"]})
