import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from megatok.errors import ConfigError
from megatok.model import grow_embeddings, train_only_rows
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.motion_models import (
    BYTES,
    byte_motion,
    changed_rows,
    rows_moved_by_training,
    tables,
    tiny_llama,
    train,
)
from tests.vocabularies import tokenizer

NEW = range(BYTES, BYTES + 14)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("rows", "grown"), [(BYTES, 384), (264, 384), (500, 500)])
def test_it_never_shrinks_and_gives_each_new_token_its_own_row(rows, grown, tied):
    model = tiny_llama(rows, tied=tied)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data[BYTES:] = 99  # spare rows hold anything
    before = tables(model)
    assert grow_embeddings(model, byte_motion()) == NEW
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert model.config.vocab_size == model(torch.tensor([NEW])).logits.shape[-1] == grown
    for old, table in zip(before, tables(model), strict=True):
        assert changed_rows(old, table[:rows]) == list(range(BYTES, min(rows, NEW.stop)))
        assert torch.pdist(table[NEW]).min() > 0.2 * torch.pdist(old[:BYTES]).mean()
        assert table[NEW].abs().max() <= old[:BYTES].abs().max()


def test_no_new_or_padding_row_outranks_the_old_ones_where_logits_are_negative():
    embedding, head = nn.Embedding(BYTES, 8), nn.Linear(8, BYTES)
    head.bias.data -= 100
    grow_embeddings([embedding, head], byte_motion())
    logits = head(embedding(torch.arange(384)))
    assert (embedding.num_embeddings, head.out_features) == logits.shape == (384, 384)
    assert (logits.argmax(-1) < BYTES).all()


def test_plain_tied_layers_stay_tied():
    embedding, head = nn.Embedding(BYTES, 8), nn.Linear(8, BYTES, bias=False)
    head.weight = embedding.weight
    grow_embeddings([embedding, head], byte_motion())
    assert head.weight is embedding.weight
    assert len(head.weight) == 384


def test_a_row_depends_on_its_id_and_the_seed_alone():
    def new_rows(seed=0, **options):
        model = tiny_llama()
        grow_embeddings(model, byte_motion(**options), seed=seed)
        return tables(model)[0][NEW]

    assert torch.equal(new_rows(), new_rows(motion_codebook_size=500, tensor_model_parallel_size=4))
    assert len(changed_rows(new_rows(), new_rows(seed=1))) == len(NEW)


def test_learned_rows_outlast_another_call_even_after_a_reload(tmp_path):
    model, tok = tiny_llama(), byte_motion()
    grow_embeddings(model, tok)
    train(model, NEW)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not grow_embeddings(reloaded, tok)
    added = grow_embeddings(reloaded, byte_motion(motion_participants=["a"]))
    assert added == range(NEW.stop, NEW.stop + 2)
    assert changed_rows(tables(model)[0], tables(reloaded)[0]) == list(added)


def test_it_serves_any_added_tokens_and_a_model_that_is_training_rows():
    model = tiny_llama(tied=False)
    train_only_rows(model, [3])
    train(model, range(10))
    learned = tables(model)
    more = ExtendedTokenizer(tokenizer("bytes"), tokens=["<tool>", "</tool>"])
    assert grow_embeddings(model, more) == range(BYTES, BYTES + 2)
    assert all(map(torch.equal, learned, [table[:BYTES] for table in tables(model)]))
    assert rows_moved_by_training(model) == [[3], [3]]


def test_known_says_which_rows_to_keep():
    model = tiny_llama(300)
    before = tables(model)[0]
    assert grow_embeddings(model, byte_motion(), known=270) == range(270, NEW.stop)
    assert changed_rows(before, tables(model)[0][:300]) == [270, 271, 272]
    with pytest.raises(ConfigError, match="384 rows"):
        grow_embeddings(model, byte_motion(), known=385)
