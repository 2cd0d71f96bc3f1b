"""A changed model in the hands of PEFT and TRL, with no further call of ours."""

import copy

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

from megatok.errors import ConfigError
from megatok.model import grow_embeddings, load_adapter, prune_model, save_adapter, train_only_rows
from tests.architectures import tiny
from tests.motion_models import BYTES, byte_motion, tables, tiny_llama, train, with_lora
from tests.unit_tests.model.test_checkpoints import (
    IDS,
    NEW,
    cheap_garbage_collection,  # noqa: F401
    loaded,
    lora,
    saved_base,
    trainer,
)

SPARE = 300

pytestmark = [
    pytest.mark.filterwarnings("error:.*adapter keys"),  # PEFT only warns of lost tensors
    pytest.mark.filterwarnings("ignore:.*tie"),
]


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=torch.tensor([ids])).logits[..., : NEW.stop]


def grown(base, **options):
    model = loaded(base)
    grow_embeddings(model, byte_motion(), **{"pad": False} | options)
    return model


def dpo(model, folder, **options):
    pair = {"prompt": "ab", "chosen": "<motion_1><motion_2>", "rejected": "<motion_3>"}
    settings = {"max_steps": 1, "logging_steps": 1, "use_cpu": True, "bf16": False}
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(folder), report_to=[], disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_list([pair]),
        **{"processing_class": byte_motion().to_huggingface()} | options,
    )


def first_reward(run):
    """Zero if the reference is the model as it began."""
    run.train()
    return run.state.log_history[0]["rewards/chosen"]


@pytest.mark.parametrize("change", ["grown", "pruned", "merged"])
def test_trl_takes_neither_reference_nor_tokenizer_from_the_bases_folder(change, tmp_path):
    base = saved_base(tmp_path / "base", tiny_llama(SPARE))
    if change == "pruned":
        prune_model(model := loaded(base), list(reversed(range(SPARE))))
    else:
        model = grown(base) if change == "grown" else with_lora(grown(base)).merge_and_unload()
    with pytest.raises(OSError, match="ref_model="):
        dpo(model, tmp_path)
    with pytest.raises(OSError, match="processing_class="):
        dpo(model, tmp_path, ref_model=copy.deepcopy(model), processing_class=None)


def test_both_remedies_give_the_right_reference(tmp_path):
    model = grown(saved_base(tmp_path / "base", tiny_llama(SPARE)))
    model.save_pretrained(tmp_path / "grown")
    assert first_reward(dpo(loaded(tmp_path / "grown"), tmp_path)) == 0
    assert first_reward(dpo(model, tmp_path, ref_model=copy.deepcopy(model))) == 0
    assert "base_model:" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("rows", [BYTES, SPARE])
@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(modules_to_save=["embed_tokens"]),
        lora(target_modules=["q_proj", "embed_tokens"]),
        lora(trainable_token_indices=list(NEW[:3])),
    ],
    ids=["plain", "embedding copied", "embedding adapted", "PEFT's tokens"],
)
def test_checkpoints_hold_rows_that_were_only_started(config, rows, tmp_path):
    base = saved_base(tmp_path / "base", tiny_llama(rows, tied=False))

    def set_up():
        torch.manual_seed(0)
        return peft.get_peft_model(grown(base), copy.deepcopy(config))

    whole, resumed, last = set_up(), set_up(), tmp_path / "whole/checkpoint-4"
    trainer(whole, tmp_path / "whole").train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole/checkpoint-2"))
    assert torch.equal(logits(resumed), logits(whole))
    byte_motion().save_pretrained(last)
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(last)
    torch.testing.assert_close(logits(stock), logits(whole))
    assert f"base_model: {base}" in (last / "README.md").read_text()


def test_stock_peft_loads_the_adapter_of_a_padded_model_without_the_padding(tmp_path):
    model = peft.get_peft_model(grown(saved_base(tmp_path, tiny_llama()), pad=True), lora())
    model.save_pretrained(tmp_path / "adapter")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(stock), logits(model))


def test_a_second_embedding_is_saved_too_whether_it_grew_before_or_after_peft(tmp_path):
    base = saved_base(tmp_path / "base", tiny("gemma4_text", BYTES))
    before, after = (peft.get_peft_model(each, lora()) for each in (grown(base), loaded(base)))
    grow_embeddings(after, byte_motion())
    for model in (before, after):
        model.save_pretrained(tmp_path / "adapter")
        stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        torch.testing.assert_close(logits(stock), logits(model))


@pytest.mark.parametrize("gathered", [False, True])
def test_tables_that_are_trained_whole_beside_an_adapter_are_saved_whole(gathered, tmp_path):
    base = saved_base(tmp_path / "base", tiny_llama(SPARE))
    model = with_lora(grown(base), task_type="CAUSAL_LM")
    model.get_input_embeddings().requires_grad_(True)
    train(model, IDS)
    model.save_pretrained(tmp_path / "adapter", state_dict=model.state_dict() if gathered else None)
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(stock), logits(model))


def test_transformers_own_adapters_are_refused_over_spare_rows(tmp_path):
    grown(saved_base(tmp_path / "exact", tiny_llama())).add_adapter(lora())
    with pytest.raises(ConfigError, match="get_peft_model"):
        grown(saved_base(tmp_path / "spare", tiny_llama(SPARE))).add_adapter(lora())


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("has_lora", [True, False], ids=["LoRA", "rows alone"])
def test_after_a_stock_load_no_row_is_random(has_lora, tied, tmp_path):
    base, folder = saved_base(tmp_path / "base", tiny_llama(tied=tied)), tmp_path / "adapter"
    model = grown(base).requires_grad_(False)
    model = with_lora(model, task_type="CAUSAL_LM") if has_lora else model
    train_only_rows(model, [5, *NEW] if has_lora else NEW)
    train(model, IDS)
    save_adapter(model, folder)

    expected = loaded(base)
    expected.resize_token_embeddings(NEW.stop)
    layers = expected.get_input_embeddings(), expected.get_output_embeddings()
    for layer, learned in zip(layers, tables(model), strict=True):
        layer.weight.data[BYTES:] = learned[BYTES:]
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    with stock.disable_adapter():
        torch.testing.assert_close(logits(stock), logits(expected))
    padded = peft.PeftModel.from_pretrained(grown(base, pad=True), folder)
    for each in (stock, padded, load_adapter(loaded(base), folder)):
        torch.testing.assert_close(logits(each), logits(model))


def test_after_a_stock_load_the_reference_of_trls_dpo_has_the_learned_rows(tmp_path):
    base = saved_base(tmp_path / "base", tiny_llama())
    model = with_lora(grown(base), task_type="CAUSAL_LM")
    train_only_rows(model, NEW)
    train(model, IDS)
    save_adapter(model, tmp_path / "adapter")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    dpo(stock, tmp_path).model.set_adapter("ref")
    torch.testing.assert_close(logits(stock), logits(model))


@pytest.mark.parametrize("trains_rows", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lora(target_modules=["embed_tokens"]),
        lora(target_modules=["lm_head"]),
        lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
        lora(trainable_token_indices=[5]),
    ],
    ids=["embedding", "head", "both alike", "PEFT's tokens"],
)
def test_merging_lora_into_a_tied_table_keeps_the_logits(config, trains_rows, tmp_path):
    model = peft.get_peft_model(grown(saved_base(tmp_path, tiny_llama())), copy.deepcopy(config))
    if trains_rows and not config.trainable_token_indices:
        train_only_rows(model, NEW)
    train(model, IDS)
    learned = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), learned, atol=1e-4, rtol=0)
