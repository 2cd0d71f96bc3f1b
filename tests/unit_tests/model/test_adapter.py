from pathlib import Path

import pytest
import safetensors.torch
import torch

from megatok.errors import ConfigError, FileError, MismatchError
from megatok.model import grow_embeddings, load_adapter, save_adapter, train_only_rows
from tests.architectures import tiny
from tests.motion_models import (
    BYTES,
    byte_motion,
    rows_moved_by_training,
    tiny_llama,
    train,
    with_lora,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"
ROWS = "megatok_rows.safetensors"
TRAINED = [2, BYTES, BYTES + 3]  # an old row, and only some of the new ones
BATCH = torch.tensor([[*TRAINED, BYTES + 5, 7]])


def fine_tuned(*, tied=True, lora=True):
    model = tiny_llama(tied=tied)
    grow_embeddings(model, byte_motion(), seed=5)
    model = with_lora(model) if lora else model.requires_grad_(False)
    train_only_rows(model, TRAINED)
    train(model, BATCH[0].tolist())
    return model.eval()


@pytest.fixture
def folder(tmp_path):
    save_adapter(fine_tuned(), tmp_path)
    return tmp_path


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_the_adapter_and_the_new_rows_restore_the_model(tied, lora, tmp_path):
    model = fine_tuned(tied=tied, lora=lora)
    save_adapter(model, tmp_path, compact=True)
    restored = load_adapter(tiny_llama(tied=tied), tmp_path).eval()
    assert torch.equal(restored(BATCH).logits, model(BATCH).logits)
    assert (restored.lm_head.weight is restored.get_input_embeddings().weight) == tied
    assert not grow_embeddings(restored, byte_motion())

    rows = safetensors.torch.load_file(tmp_path / ROWS)
    assert {len(rows[name]) for name in rows.keys() - {"witnesses"}} == {1 + 14}
    assert ("head" in rows) != tied
    if lora:
        tensors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
        others = [len(values) for name, values in tensors.items() if "lora_" not in name]
        assert others == [1 + 14] * (1 if tied else 2)


def test_a_stored_adapter_with_trainable_tokens_restores_its_model():
    base, stored = tiny_llama(tied=False), FIXTURES / "trainable-tokens"
    weights = safetensors.torch.load_file(FIXTURES / "release-1" / "adapter-base.safetensors")
    base.load_state_dict(weights)
    model = load_adapter(base, stored / "adapter", trainable=True).eval()
    trained = safetensors.torch.load_file(stored / "logits.safetensors")["logits"]
    torch.testing.assert_close(model(BATCH).logits, trained)
    assert rows_moved_by_training(model, BATCH[0].tolist()) == [TRAINED, TRAINED]


def test_a_stored_adapter_that_lacks_a_further_table_restores_its_model():
    base, stored = tiny("gemma4_text", BYTES + 20), FIXTURES / "second-embedding"
    safetensors.torch.load_model(base, stored / "base.safetensors")
    model = load_adapter(base, stored / "adapter").eval()
    trained = safetensors.torch.load_file(stored / "logits.safetensors")["logits"]
    torch.testing.assert_close(model(BATCH).logits, trained)


def test_the_first_and_last_pipeline_stage_can_share_a_folder(tmp_path):
    def stages():
        torch.manual_seed(0)
        layers = {
            "word_embeddings": torch.nn.Embedding(9, 4),
            "output_layer": torch.nn.Linear(4, 9),
        }
        return [torch.nn.ModuleDict({name: layer}) for name, layer in layers.items()]

    trained = stages()
    for stage in trained:
        train_only_rows(stage, [8])
        next(stage.children()).trained_weight.data += 1
        save_adapter(stage, tmp_path)
    for stage, fresh in zip(trained, stages(), strict=True):
        torch.testing.assert_close(load_adapter(fresh, tmp_path).state_dict(), stage.state_dict())


def test_training_can_go_on(folder):
    model = load_adapter(tiny_llama(), folder, trainable=True)
    assert rows_moved_by_training(model, BATCH[0].tolist()) == [TRAINED, TRAINED]
    assert all(p.requires_grad for name, p in model.named_parameters() if "lora_" in name)


def test_the_base_may_have_another_precision(folder):
    logits = load_adapter(tiny_llama().bfloat16(), folder)(BATCH).logits
    torch.testing.assert_close(logits.float(), fine_tuned()(BATCH).logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("other", [{"seed": 1}, {"tied": False}])
def test_another_base_is_refused_and_left_unchanged(folder, other):
    base = tiny_llama(**other)
    with pytest.raises(MismatchError, match="base that it was trained on"):
        load_adapter(base, folder)
    assert len(base.lm_head.weight) == BYTES


@pytest.mark.parametrize("name", [ROWS, "adapter_model.safetensors"])
def test_a_cut_or_missing_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(FileError, match="save_adapter"):
        load_adapter(tiny_llama(), folder)
    (folder / name).unlink()
    with pytest.raises(FileError, match=name):
        load_adapter(tiny_llama(), folder)


def test_a_later_format_is_refused(folder):
    safetensors.torch.save_file(
        {"new": torch.zeros(1)}, folder / ROWS, {"megatok": '{"format": 2}'}
    )
    with pytest.raises(FileError, match="Upgrade"):
        load_adapter(tiny_llama(), folder)


def test_what_would_not_be_saved_is_an_error(tmp_path):
    model = tiny_llama()
    with pytest.raises(ConfigError, match="train_only_rows"):
        save_adapter(model, tmp_path)
    train_only_rows(model, [1])
    with pytest.raises(ConfigError, match="cannot hold 10 more trainable tensors"):
        save_adapter(model, tmp_path)
    assert (tmp_path / "megatok_rows.safetensors").exists()
