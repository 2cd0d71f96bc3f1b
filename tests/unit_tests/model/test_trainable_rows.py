import copy
import pickle

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, T5Config, T5ForConditionalGeneration

from megatok.errors import ConfigError
from megatok.model import train_only_rows
from tests.motion_models import (
    changed_rows,
    rows_moved_by_training,
    tables,
    tiny_llama,
    train,
    with_lora,
)

NEW = [8, 9]


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def model(request):
    return tiny_llama(10, tied=request.param)


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def test_weight_decay_leaves_old_rows_bit_identical(model):
    tied = is_tied(model)
    train_only_rows(model, NEW)
    assert rows_moved_by_training(model) == [NEW, NEW]
    assert is_tied(model) == tied


def test_the_rows_get_the_gradient_that_the_whole_table_would(model):
    plain, batch = copy.deepcopy(model), torch.tensor([[1, 8, 9, 3, 8]])
    train_only_rows(model, NEW)
    losses = [each(input_ids=batch, labels=batch).loss for each in (model, plain)]
    assert losses[0] == losses[1]
    sum(losses).backward()
    for name in ("model.embed_tokens", "lm_head"):
        expected = plain.get_submodule(name).weight.grad[NEW]
        torch.testing.assert_close(model.get_submodule(name).trained_weight.grad, expected)


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), lambda m: m.bfloat16()],
    ids=["deep copy", "pickle", "cast"],
)
def test_it_holds_after_a_copy_or_a_cast(model, change):
    train_only_rows(model, NEW)
    train(model, range(10))
    assert rows_moved_by_training(change(model)) == [NEW, NEW]


def test_a_copy_learns_and_is_released_by_itself(model):
    train_only_rows(model, NEW)
    before, twin = tables(model), copy.deepcopy(model)
    train(twin, range(10))
    train_only_rows(twin, None)
    assert list(map(changed_rows, before, tables(model))) == [[], []]
    assert rows_moved_by_training(twin) == [list(range(10))] * 2
    assert rows_moved_by_training(model) == [NEW, NEW]


def test_it_holds_after_a_resize_by_transformers(model):
    train_only_rows(model, NEW)
    train(model, range(10))
    model, learned = copy.deepcopy(model), tables(model)
    model.resize_token_embeddings(12, mean_resizing=False)
    assert all(map(torch.equal, learned, [table[:10] for table in tables(model)]))
    assert rows_moved_by_training(model) == [NEW, NEW]


def test_it_holds_when_all_parameters_are_unfrozen(model):
    train_only_rows(model, NEW)
    assert rows_moved_by_training(model.requires_grad_(True)) == [NEW, NEW]


def test_a_second_call_replaces_the_first_and_none_undoes_it(model):
    keys = list(dict(model.named_parameters()))
    train_only_rows(model, {8})
    train(model, range(10))
    learned = tables(model)
    train_only_rows(model, {9})
    assert all(map(torch.equal, learned, tables(model)))
    assert rows_moved_by_training(model) == [[9], [9]]
    train_only_rows(model, None)
    assert list(dict(model.named_parameters())) == keys
    assert rows_moved_by_training(model) == [list(range(10))] * 2


def test_under_lora_only_the_rows_are_trained_and_the_tie_stays(model):
    tied, model = is_tied(model), with_lora(model)
    lora_values = sum(p.numel() for p in model.parameters() if p.requires_grad)
    train_only_rows(model, NEW)
    values = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert values - lora_values == 2 * 16 * (1 if tied else 2)
    assert rows_moved_by_training(model) == [NEW, NEW]
    assert is_tied(model) == tied


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("rows_first", [True, False])
def test_it_holds_with_modules_to_save(model, rows_first):
    if rows_first:
        train_only_rows(model, NEW)
    model = with_lora(model, modules_to_save=["embed_tokens", "lm_head"])
    if not rows_first:
        train_only_rows(model, NEW)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    copies = [layer.modules_to_save["default"] for layer in layers]
    before = [each.state_dict()["weight"].clone() for each in copies]
    train(model, range(10))
    after = [each.state_dict()["weight"] for each in copies]
    assert list(map(changed_rows, before, after)) == [NEW, NEW]


@pytest.mark.parametrize("training_mode", [True, False])
def test_rows_that_lora_froze_afterwards_stop_the_training(model, training_mode):
    train_only_rows(model, NEW)
    model = with_lora(model).train(training_mode)
    with torch.no_grad():
        model(torch.tensor([NEW]))
    with pytest.raises(ConfigError, match="Call get_peft_model first"):
        model(torch.tensor([NEW]))
    train_only_rows(model, NEW)
    assert rows_moved_by_training(model) == [NEW, NEW]


def test_checkpoints_stay_those_of_the_stock_model(model, tmp_path):
    keys, start = list(model.state_dict()), copy.deepcopy(model.state_dict())
    untrained = tables(model)
    train_only_rows(model, NEW)
    train(model, range(10))
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    batch, stock = torch.tensor([[8, 9, 1]]), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(stock(batch).logits, model.eval()(batch).logits)
    model.load_state_dict(start)
    assert all(map(torch.equal, untrained, tables(model)))


def test_every_holder_of_an_encoder_decoders_embedding_learns():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=10, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    model = T5ForConditionalGeneration(config)
    plain, batch = copy.deepcopy(model), torch.tensor([[1, 8, 9, 3]])
    train_only_rows(model, NEW)
    for each in (model, plain):
        each(input_ids=batch, labels=batch).loss.backward()
    torch.testing.assert_close(model.shared.trained_weight.grad, plain.shared.weight.grad[NEW])


def test_plain_layers_with_a_bias():
    layers = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    before = copy.deepcopy(layers.state_dict())
    train_only_rows(list(layers), torch.tensor(NEW))
    optimizer = torch.optim.AdamW(layers.parameters(), weight_decay=0.1)
    nn.functional.cross_entropy(layers(torch.arange(10)), torch.arange(10)).backward()
    optimizer.step()
    after = layers.state_dict()
    assert [changed_rows(before[name], after[name]) for name in before] == [NEW] * 3


@pytest.mark.parametrize(("ids", "hint"), [([10], "grow_embeddings"), ([-1], "-1"), ([], "no ids")])
def test_bad_ids_are_refused_and_change_nothing(model, ids, hint):
    train_only_rows(model, NEW)
    with pytest.raises(ConfigError, match=hint):
        train_only_rows(model, ids)
    assert rows_moved_by_training(model) == [NEW, NEW]


@pytest.mark.parametrize("cast_later", [False, True])
def test_small_steps_add_up_over_a_16_bit_model(model, cast_later):
    if not cast_later:
        model.bfloat16()
    train_only_rows(model.requires_grad_(False), NEW)
    before, batch = tables(model.bfloat16()), torch.tensor([[8, 9, 8, 1]])
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for _ in range(40):  # bf16 would round each step away wherever an entry is above 0.008
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
    for old, new in zip(before, tables(model), strict=True):
        assert new.dtype == torch.bfloat16
        assert (old != new)[NEW].float().mean() > 0.95


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_loss_that_reads_the_heads_weight_from_outside_trains_the_rows(model, whole_model):
    def losses(each):
        weight = each.lm_head.weight
        for ids in ([1, 8, 9], [9, 3, 8]):
            run = each if whole_model else each.model
            hidden = run(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0]
            yield nn.functional.cross_entropy(hidden @ weight.T, torch.tensor(ids))

    plain = copy.deepcopy(model)
    train_only_rows(model, NEW)
    for layer in (plain.lm_head, model.lm_head):  # as a step of the optimizer does
        (layer.weight.data[8:] if layer is plain.lm_head else layer.trained_weight.data).add_(0.1)
    for each in (model, plain):
        for loss in list(losses(each)):
            loss.backward()
    for name in ("model.embed_tokens", "lm_head"):
        layer, expected = model.get_submodule(name), plain.get_submodule(name).weight.grad[NEW]
        torch.testing.assert_close(layer.trained_weight.grad, expected)
        assert layer.weight.grad is None
        assert not layer.weight.requires_grad


def test_the_weight_shows_the_optimizers_last_step(model):
    train_only_rows(model, NEW)
    train(model, range(10))
    assert torch.equal(model.lm_head.weight[NEW], model.lm_head.trained_weight)


def test_a_compiled_model_learns_the_same(model):
    train_only_rows(model, NEW)
    twin = copy.deepcopy(model)
    train(model, range(10), steps=2)
    train(torch.compile(twin, backend="eager"), range(10), steps=2)
    torch.testing.assert_close(tables(twin), tables(model))


def test_a_forward_pass_without_a_backward_pass_leaves_nothing_behind(model):
    train_only_rows(model, NEW)
    model(torch.tensor([NEW]))
    assert not model.lm_head.weight.requires_grad
    kept = model(torch.tensor([NEW]))
    train_only_rows(model, None)
    del kept
    assert rows_moved_by_training(model) == [list(range(10))] * 2


def test_an_unknown_kind_of_model_is_refused():
    with pytest.raises(ConfigError, match=r"\[embedding, head\]"):
        train_only_rows(nn.Sequential(nn.Linear(2, 2)), [0])
