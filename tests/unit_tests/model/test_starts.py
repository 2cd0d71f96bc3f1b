"""Where the rows of new tokens start."""

import numpy as np
import pytest
import torch

from megatok import build_tokenizer
from megatok.errors import ConfigError
from megatok.model import grow_embeddings
from tests.motion_models import BYTES, byte_motion, tables, tiny_llama


def with_tokens(*tokens, special=()):
    options = {"add_tokens": list(tokens), "add_special_tokens": list(special)}
    options["special_tokens_in_text"] = "parse"
    return build_tokenizer({"tokenizer_type": "ByteLevelTokenizer", **options})


def grown_tables(tok, dtype=torch.float32, **options):
    model = tiny_llama(tied=False).to(dtype)
    grow_embeddings(model, tok, **options)
    return tables(model)


def mean(table, text):
    return table[list(text.encode())].mean(0)


def blends(table, count):
    """The rule of the first release, written out."""
    draws = np.random.default_rng(0).random((count, 2, 4))
    weights = torch.tensor((draws[:, 1] + 0.5) / (draws[:, 1] + 0.5).sum(1, keepdims=True))
    return (weights[..., None] * table[(draws[:, 0] * BYTES).astype(int)]).sum(1).float()


@pytest.mark.parametrize("of_transformers", [False, True])
def test_text_starts_at_the_mean_of_its_pieces_and_other_tokens_at_blends(of_transformers):
    tok = with_tokens("hello", "мир", "<M7>", special=["<tool>", "<end>"])
    tok = tok.to_huggingface() if of_transformers else tok
    for table in grown_tables(tok, starts={"<tool>": "hello call"}):
        drawn = blends(table, 5)
        expected = [mean(table, "hello"), mean(table, "мир"), drawn[2], mean(table, "hello call")]
        torch.testing.assert_close(table[BYTES : BYTES + 5], torch.stack([*expected, drawn[4]]))


def test_the_markers_and_codes_of_a_codebook_start_at_blends():
    for table in grown_tables(byte_motion()):
        torch.testing.assert_close(table[BYTES : BYTES + 14], blends(table, 14))


def test_two_tokens_never_start_alike():
    tok = with_tokens("ab", "ba", "abab", "aa", special=["<x>", "<y>", "<z>"])
    starts = {"<x>": "call", "<y>": "call", "<z>": "b"}
    for table in grown_tables(tok, torch.bfloat16, starts=starts):
        assert len(table[: tok.vocab_size].unique(dim=0)) == tok.vocab_size
        for row, text in zip(
            table[BYTES:], ["ab", "ab", "ab", "a", *starts.values()], strict=False
        ):
            assert torch.cosine_similarity(row, mean(table, text), dim=0) > 0.99


@pytest.mark.parametrize(
    ("starts", "message"), [({"<tol>": "call"}, "is no token"), ({"<tool>": ""}, "another text")]
)
def test_a_start_that_cannot_be_is_refused(starts, message):
    with pytest.raises(ConfigError, match=message):
        grown_tables(with_tokens(special=["<tool>"]), starts=starts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nor_do_two_tokens_of_separate_growths(dtype):
    model, tokens = tiny_llama(tied=False).to(dtype), []
    # One at a time, the codes get the same draws, and so now and then the same four rows.
    for token in [
        "abc",
        "cba",
        "bca",
        "aa",
        "aaa",
        "<x1>",
        "<y1>",
        *map("<M{}>".format, range(20)),
    ]:
        tokens.append(token)
        starts = {token: "call"} if token in ("<x1>", "<y1>") else {}
        assert len(grow_embeddings(model, with_tokens(*tokens), starts=starts, pad=False)) == 1
    for table in tables(model):
        assert len(table.bfloat16().unique(dim=0)) == BYTES + len(tokens)


def test_a_start_for_a_learned_row_is_refused_unless_an_earlier_call_has_started_it():
    model, tok = tiny_llama(), with_tokens(special=["<tool>"])
    with pytest.raises(ConfigError, match="give known=256"):
        grow_embeddings(model, tok, starts={tok.inv_vocab[256]: "call"})
    assert grow_embeddings(model, tok, starts={"<tool>": "call"}) == range(BYTES, BYTES + 1)
    assert not grow_embeddings(model, tok, starts={"<tool>": "call"})
