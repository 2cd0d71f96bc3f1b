"""Spare rows start anew, and rows that may have been trained do not."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatok.model import grow_embeddings, save_adapter, train_only_rows
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from tests.motion_models import (
    BYTES,
    byte_motion,
    changed_rows,
    tables,
    tiny_llama,
    train,
    with_lora,
)

NEW = range(BYTES, BYTES + 14)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def saved_base(folder, rows):
    tiny_llama(rows).save_pretrained(folder)
    ByteLevelTokenizer(parse_special=True).save_pretrained(folder)
    return folder


def merged_by_stock_peft(folder, rows):
    model = loaded(saved_base(folder / "base", rows))
    grow_embeddings(model, byte_motion())
    model = with_lora(model, task_type="CAUSAL_LM")
    train_only_rows(model, NEW)
    train(model, NEW)
    save_adapter(model, folder / "adapter")
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter").merge_and_unload()


def grown(model, tok, **options):
    """The new ids, and the rows that have changed."""
    before = tables(model)[0]
    new = grow_embeddings(model, tok, **options)
    return new, changed_rows(before, tables(model)[0][: len(before)])


@pytest.mark.parametrize("tok", [byte_motion(), byte_motion().to_huggingface()], ids=["ours", "hf"])
def test_the_rows_past_the_models_own_tokenizer_are_spare(tok, tmp_path, caplog):
    assert grown(loaded(saved_base(tmp_path, 300)), tok) == (NEW, list(NEW))
    assert not caplog.text


@pytest.mark.parametrize("rows", [BYTES, BYTES + 5, 300])
def test_rows_that_stock_peft_has_merged_are_kept(rows, tmp_path, caplog):
    merged, more = merged_by_stock_peft(tmp_path, rows), byte_motion(motion_participants=["a"])
    merged.save_pretrained(tmp_path / "merged")
    assert grown(loaded(tmp_path / "merged"), more)[1] == []
    caplog.clear()

    for model in (merged, loaded(tmp_path / "merged")):
        assert grown(model, byte_motion()) == (NEW if rows == 300 else range(0), [])
    assert ("known=259" in caplog.text) == (rows == 300)  # nothing tells what it has learned

    byte_motion().save_pretrained(tmp_path / "merged")
    assert grown(loaded(tmp_path / "merged"), byte_motion()) == (range(0), [])
    second = range(NEW.stop, NEW.stop + 2)
    assert grown(loaded(tmp_path / "merged"), more) == (second, list(second) if rows == 300 else [])
    assert grown(loaded(tmp_path / "merged"), byte_motion(), known=BYTES) == (NEW, list(NEW))


def test_spare_rows_that_were_trained_by_other_means_are_kept():
    model = tiny_llama(300)
    train(model, NEW)
    assert grown(model, byte_motion()) == (NEW, [])


def test_of_plain_layers_only_padding_starts_anew():
    embedding = torch.nn.Embedding(384, 8)
    embedding.weight.data[BYTES + 4 :] = 0
    before = embedding.weight.detach().clone()
    assert grow_embeddings([embedding], byte_motion()) == NEW
    assert changed_rows(before, embedding.weight) == list(NEW[4:])
