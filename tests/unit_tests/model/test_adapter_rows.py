"""Trained rows go on and off with the adapter that they belong to."""

import copy

import peft
import pytest
import torch

from megatok.model import grow_embeddings, load_adapter, save_adapter, train_only_rows
from tests.motion_models import BYTES, byte_motion, tiny_llama, train, with_lora

TRAINED = [5, *range(BYTES, BYTES + 14)]  # an old row too
OLD_TEXT = [4, 5, 6]


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def base(request):
    return tiny_llama(tied=request.param)


@pytest.fixture
def grown(base):
    model = copy.deepcopy(base)
    grow_embeddings(model, byte_motion(), pad=False)
    return model


@pytest.fixture
def model(grown):
    model = with_lora(copy.deepcopy(grown), task_type="CAUSAL_LM")
    train_only_rows(model, TRAINED)
    train(model, TRAINED)
    return model


@torch.no_grad()
def logits(model, ids=TRAINED):
    return model.eval()(input_ids=torch.tensor([ids])).logits


def test_without_the_adapter_the_model_is_its_base_also_after_a_second_stage(model, grown):
    train_only_rows(model, [6, BYTES])
    train(model, [6, *TRAINED])
    learned, text = logits(model), [6, *TRAINED]
    for each in (model, copy.deepcopy(model)):
        with each.disable_adapter():
            assert torch.equal(logits(each, text), logits(grown, text))
        assert torch.equal(logits(each), learned)
    assert torch.equal(logits(model.unload(), text), logits(grown, text))


def test_with_prompt_learning_too(grown):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(copy.deepcopy(grown), config)
    train_only_rows(model, TRAINED)
    train(model, TRAINED)
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(grown))


def test_a_pass_without_the_adapter_does_not_disturb_the_gradient(model):
    def gradients(between):
        model.zero_grad()
        loss = model(input_ids=torch.tensor([TRAINED]), labels=torch.tensor([TRAINED])).loss
        if between:
            with model.disable_adapter():
                logits(model)
        loss.backward()
        return [each.grad.clone() for each in model.parameters() if each.requires_grad]

    torch.testing.assert_close(gradients(between=True), gradients(between=False), rtol=0, atol=0)


@pytest.mark.parametrize("trainable", [False, True])
def test_loaded_rows_go_off_too(model, base, grown, trainable, tmp_path):
    save_adapter(model, tmp_path)
    before = logits(base, OLD_TEXT)
    loaded = load_adapter(base, tmp_path, trainable=trainable)
    with loaded.disable_adapter():
        torch.testing.assert_close(logits(loaded, OLD_TEXT)[..., :BYTES], before)
        assert torch.equal(logits(loaded), logits(grown))
    assert torch.equal(logits(loaded), logits(model))


def test_a_loss_that_reads_the_heads_weight_from_outside_gets_the_active_adapters(model, grown):
    head = model.get_output_embeddings()
    with model.disable_adapter():
        reference = head.weight
    model.add_adapter("copy", model.peft_config["default"])
    frozen = head.weight.clone()
    train(model, TRAINED)
    assert torch.equal(reference, grown.lm_head.weight)
    assert torch.equal(head.weight[TRAINED], head.trained_weight)
    model.set_adapter("copy")
    assert torch.equal(head.weight, frozen)


def test_merged_rows_are_the_base_of_the_next_adapter(model):
    learned, second = logits(model), with_lora(model.merge_and_unload())
    with second.disable_adapter():
        torch.testing.assert_close(logits(second), learned, atol=1e-4, rtol=0)


def test_each_adapter_saves_and_loads_its_own_rows(model, tmp_path):
    first = logits(model)
    model.save_pretrained(tmp_path / "first")
    train(model, TRAINED)
    second = logits(model)
    model.load_adapter(tmp_path / "first", "first")
    model.save_pretrained(tmp_path / "both")
    model.load_adapter(tmp_path / "both" / "first", "again")
    for name, expected in (("first", first), ("again", first), ("default", second)):
        model.set_adapter(name)
        assert torch.equal(logits(model), expected)


def test_fp32_rows_over_a_16_bit_model_are_saved_unrounded(model, base, tmp_path):
    save_adapter(model.bfloat16(), tmp_path)
    loaded = load_adapter(base.bfloat16(), tmp_path, trainable=True)
    rows = model.lm_head.trained_weight
    assert not torch.equal(rows, rows.bfloat16().float())
    assert torch.equal(loaded.lm_head.trained_weight, rows)


@pytest.mark.parametrize("base", [False], ids=["untied"], indirect=True)
def test_the_reference_of_trls_dpo_is_the_model_as_it_began(model, tmp_path):
    import datasets
    import trl

    pair = {"prompt": "ab", "chosen": "<motion_1><motion_2>", "rejected": "<motion_3>"}
    options = {"max_steps": 3, "learning_rate": 0.05, "logging_steps": 1, "save_steps": 2}
    options |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}

    def trainer(model):
        return trl.DPOTrainer(
            model,
            args=trl.DPOConfig(str(tmp_path), **options),
            train_dataset=datasets.Dataset.from_list([pair]),
            processing_class=byte_motion().to_huggingface(),
        )

    start, resumed, run = logits(model), copy.deepcopy(model), trainer(model)
    rows = model.lm_head.trained_weight.detach().clone()
    run.train()
    assert run.state.log_history[0]["rewards/chosen"] == 0
    assert not torch.equal(model.lm_head.trained_weight, rows)

    trainer(resumed).train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(logits(resumed), logits(model))
    for each in (model, resumed):
        each.set_adapter("ref")
        assert torch.equal(logits(each), start)
