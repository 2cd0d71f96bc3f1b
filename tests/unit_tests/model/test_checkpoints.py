"""Trained rows under the real Trainer, and in stock PEFT."""

import copy
import gc
from functools import partial

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from megatok import build_tokenizer
from megatok.errors import ConfigError, MismatchError
from megatok.model import grow_embeddings, load_adapter, prune_model, save_adapter, train_only_rows
from megatok.recipes.motion import setup_model_and_tokenizer
from megatok.tokenizer import MotionTokenizer
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from tests.motion_models import BYTES, byte_motion, tables, tiny_llama, train, with_lora

NEW = range(BYTES, BYTES + 14)
IDS = [5, *NEW, 7]
ROWS = {"grown": BYTES, "some spare": BYTES + 5, "spare": 300}

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")  # PEFT only warns of lost tensors


@pytest.fixture(autouse=True, scope="module")
def cheap_garbage_collection():
    """Each Trainer collects several times, which would walk all of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


def saved_base(folder, model):
    model.save_pretrained(folder)
    ByteLevelTokenizer(parse_special=True).save_pretrained(folder)
    return folder


@pytest.fixture
def base(tmp_path):
    return saved_base(tmp_path / "base", tiny_llama(tied=False))


def loaded(base):
    return hf.AutoModelForCausalLM.from_pretrained(base)


def by_recipe(base):
    torch.manual_seed(0)
    return setup_model_and_tokenizer(8, model_name=base, lora_r=2)[0]


def by_steps(base, config=None, **growth):
    torch.manual_seed(0)
    model = loaded(base)
    new_ids = grow_embeddings(model, byte_motion(), **growth)
    model = peft.get_peft_model(model, config) if config else with_lora(model)
    train_only_rows(model, [5, *new_ids])
    return model


def trainer(model, folder, kind=hf.Trainer, arguments=hf.TrainingArguments, data=None, **options):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "use_cpu": True} | options
    args = arguments(folder, report_to=[], disable_tqdm=True, **options)
    if kind is not hf.Trainer:
        kind = partial(kind, processing_class=byte_motion().to_huggingface())
    return kind(model, args=args, train_dataset=data or [{"input_ids": IDS, "labels": IDS}])


@torch.no_grad()
def loss(model):
    batch = torch.tensor([IDS])
    return model.eval()(input_ids=batch, labels=batch).loss.item()


def loss_in_stock_peft(folder):
    return pytest.approx(loss(peft.AutoPeftModelForCausalLM.from_pretrained(folder)), rel=1e-6)


@pytest.mark.parametrize("set_up", [by_recipe, by_steps])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("rows", ROWS)
def test_a_checkpoint_resumes_and_loads_in_stock_peft(rows, tied, set_up, tmp_path, caplog):
    base = saved_base(tmp_path / "base", tiny_llama(ROWS[rows], tied=tied))
    whole, resumed = set_up(base), set_up(base)
    untrained = tables(whole)
    trainer(whole, tmp_path / "whole").train()
    assert all((a != b)[NEW].any(1).all() for a, b in zip(untrained, tables(whole), strict=True))

    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole/checkpoint-2"))
    assert loss(resumed) == loss(whole)

    save_adapter(whole, tmp_path / "adapter", compact=True)
    whole.save_pretrained(tmp_path / "small", save_embedding_layers=False)
    for folder in (tmp_path / "whole/checkpoint-4", tmp_path / "adapter", tmp_path / "small"):
        assert loss(whole) == loss_in_stock_peft(folder)
        assert loss(whole) == loss(load_adapter(loaded(base), folder))
        tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        assert (max(map(len, tensors.values())) < BYTES) == (folder.name != "checkpoint-4")
    assert not [record for record in caplog.records if record.name == "megatok"]


def test_the_tokenizer_comes_back_from_a_checkpoint_and_from_an_adapter(base, tmp_path):
    model, tok = by_steps(base), byte_motion()
    run = trainer(model, tmp_path, max_steps=2)
    run.processing_class = tok.to_huggingface()  # which Trainer saves over ours
    run.train()
    assert loss(model) == loss_in_stock_peft(tmp_path / "checkpoint-2")
    assert MotionTokenizer(tmp_path / "checkpoint-2", codebook_size=8).layout == tok.layout

    save_adapter(model, tmp_path / "adapter")
    assert build_tokenizer({"tokenizer_model": tmp_path / "adapter"}).fingerprint == tok.fingerprint


def test_a_whole_models_checkpoint_resumes(base, tmp_path):
    def set_up():
        model = loaded(base)
        train_only_rows(model, grow_embeddings(model, byte_motion()))
        return model

    whole, resumed = set_up(), set_up()
    trainer(whole, tmp_path / "whole").train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "whole/checkpoint-2"))
    assert loss(resumed) == loss(whole) == loss(loaded(tmp_path / "whole/checkpoint-4"))


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, **{"target_modules": ["q_proj"]} | options)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "config",
    [
        lora(modules_to_save=["embed_tokens", "lm_head"]),
        lora(modules_to_save=["embed_tokens"]),
        lora(modules_to_save=["lm_head"]),
        lora(target_modules=["q_proj", "lm_head"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["both copied", "embedding copied", "head copied", "head adapted", "IA3"],
)
def test_adapters_without_trainable_tokens_hold_whole_tables(config, tied, tmp_path):
    base = saved_base(tmp_path / "base", tiny_llama(tied=tied))
    model, resumed = (by_steps(base, copy.deepcopy(config), pad=False) for _ in range(2))
    train(model, IDS)
    model.save_pretrained(tmp_path / "adapter")
    resumed.load_adapter(tmp_path / "adapter", "default")
    assert loss(resumed) == loss(model) == loss_in_stock_peft(tmp_path / "adapter")
    restored = load_adapter(loaded(base), tmp_path / "adapter")
    assert loss(restored) == loss(model)
    with restored.disable_adapter(), model.disable_adapter():
        assert loss(restored) == loss(model)


def test_merging_in_place_keeps_the_loss_or_is_refused(base):
    plain, adapted = (
        by_steps(base, lora(target_modules=[name]), pad=False) for name in ("q_proj", "lm_head")
    )
    for model in (plain, adapted):
        train(model, IDS)
    learned = [loss(plain), loss(adapted)]
    with pytest.raises(ConfigError, match="merge_and_unload"):
        adapted.merge_adapter()
    train_only_rows(adapted, None)
    for model in (plain, adapted):
        model.merge_adapter()
    assert [loss(plain), loss(adapted)] == pytest.approx(learned, rel=1e-5)


def test_a_heads_bias_is_kept(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    phi = hf.PhiForCausalLM(hf.PhiConfig(vocab_size=BYTES, num_attention_heads=2, **sizes))
    model = by_steps(saved_base(tmp_path / "base", phi))
    train(model, IDS)
    save_adapter(model, tmp_path / "adapter")
    assert loss(model) == loss_in_stock_peft(tmp_path / "adapter")


def test_rows_that_someone_else_added_are_kept_though_untrained(base, tmp_path):
    model = loaded(base)
    model.resize_token_embeddings(NEW.stop, mean_resizing=False)
    model = with_lora(model)
    train_only_rows(model, NEW[:3])
    train(model, IDS)
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path / "adapter")
    byte_motion().save_pretrained(tmp_path / "adapter")
    assert loss(model) == loss_in_stock_peft(tmp_path / "adapter")


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_rows_alone_load_in_stock_peft(tied, tmp_path):
    model = loaded(saved_base(tmp_path / "base", tiny_llama(tied=tied))).requires_grad_(False)
    train_only_rows(model, grow_embeddings(model, byte_motion(), pad=False))
    train(model, IDS)
    save_adapter(model, tmp_path / "adapter")
    assert loss(model) == loss_in_stock_peft(tmp_path / "adapter")


def test_a_copy_saves_its_own_rows(base, tmp_path):
    twin = copy.deepcopy(by_steps(base))
    train(twin, IDS)
    twin.save_pretrained(tmp_path / "adapter")
    assert loss(twin) == loss_in_stock_peft(tmp_path / "adapter")


def test_loading_an_earlier_checkpoint_keeps_the_optimizers_parameters(base, tmp_path):
    model = by_steps(base)
    model.save_pretrained(tmp_path / "best")
    best, parameters = loss(model), list(model.parameters())
    train(model, IDS)
    assert loss(model) != best
    model.load_adapter(tmp_path / "best", "default")
    assert loss(model) == best
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_a_checkpoint_of_other_rows_is_refused(base, tmp_path):
    by_steps(base).save_pretrained(tmp_path / "other")
    with pytest.raises(MismatchError, match="15 ids from 5 to 272, but this model those of 14"):
        by_recipe(base).load_adapter(tmp_path / "other", "default")
    ungrown = with_lora(loaded(base))
    train_only_rows(ungrown, [5])
    with pytest.raises(MismatchError, match="only 259 rows"):
        ungrown.load_adapter(tmp_path / "other", "default")


def test_rows_that_were_trained_in_an_earlier_stage_are_saved_too(base, tmp_path):
    model = by_steps(base)  # which also trains the old row 5
    train(model, IDS)
    train_only_rows(model, NEW)
    model.save_pretrained(tmp_path / "second")
    assert loss(model) == loss_in_stock_peft(tmp_path / "second")

    resumed = by_recipe(base)
    resumed.load_adapter(tmp_path / "second", "default")
    assert all(map(torch.equal, tables(resumed), tables(model)))
    save_adapter(load_adapter(loaded(base), tmp_path / "second"), tmp_path / "third")
    assert loss(load_adapter(loaded(base), tmp_path / "third")) == loss(model)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_checkpoint_that_peft_wrote_alone_gives_its_padded_tables_or_a_warning(
    base, tmp_path, caplog
):
    padded = loaded(base)
    grow_embeddings(padded, byte_motion(), seed=1)
    padded = with_lora(padded)
    peft.PeftModel.save_pretrained(padded, tmp_path / "with")
    peft.PeftModel.save_pretrained(padded, tmp_path / "without", save_embedding_layers=False)

    model = by_steps(base)
    model.load_adapter(tmp_path / "with", "default")
    assert all(map(torch.equal, tables(model), [each[: NEW.stop] for each in tables(padded)]))
    assert not caplog.text
    model.load_adapter(tmp_path / "without", "default")
    assert "none of the trained rows" in caplog.text


def test_what_stock_peft_will_not_load_is_reported(base, tmp_path, caplog):
    by_steps(base, lora(modules_to_save=["lm_head"]))
    assert "111 rows of padding" in caplog.text

    save_adapter(by_steps(base), tmp_path / "first")
    save_adapter(load_adapter(loaded(base), tmp_path / "first"), tmp_path / "second")
    assert "second has no Hugging Face tokenizer" in caplog.text
    byte_motion().save_pretrained(tmp_path / "second")
    assert loss(by_steps(base)) == loss_in_stock_peft(tmp_path / "second")


def test_an_adapter_whose_checkpoints_would_lack_the_rows_is_refused(base):
    model = loaded(base)
    model.add_adapter(lora())
    with pytest.raises(ConfigError, match="is no PeftModel"):
        train_only_rows(model, [5])


def test_a_trainer_that_adds_lora_itself_is_stopped_before_its_first_step(base, tmp_path):
    import datasets
    import trl

    model = loaded(base)
    train_only_rows(model, grow_embeddings(model, byte_motion()))
    data = datasets.Dataset.from_list([{"input_ids": IDS}])
    sft = {"kind": partial(trl.SFTTrainer, peft_config=lora()), "arguments": trl.SFTConfig}
    with pytest.raises(ConfigError, match="peft_config="):
        trainer(model, tmp_path, data=data, bf16=False, **sft).train()


@pytest.mark.parametrize("change", ["merged", "pruned"])
def test_an_adapter_of_a_changed_base_does_not_load_over_the_original(base, change, tmp_path):
    model = by_steps(base)
    train(model, IDS)
    if change == "merged":
        model = model.merge_and_unload()
    else:
        with pytest.raises(ConfigError, match="merge_and_unload"):
            prune_model(model, list(range(NEW.stop)))
        model = model.unload()
        prune_model(model, [*range(20), 21, 20, *range(22, NEW.stop)])
    model.save_pretrained(tmp_path / "changed")
    model = with_lora(model)
    train_only_rows(model, NEW)
    train(model, IDS)
    save_adapter(model, tmp_path / "second")

    assert not peft.PeftConfig.from_pretrained(tmp_path / "second").base_model_name_or_path
    with pytest.raises(MismatchError, match="pruned, or merged"):
        load_adapter(loaded(base), tmp_path / "second")
    assert loss(load_adapter(loaded(tmp_path / "changed"), tmp_path / "second")) == loss(model)


def test_the_heads_rows_learn_under_trls_fused_loss(base, tmp_path):
    import datasets
    import trl

    plain, fused = by_recipe(base), by_recipe(base)
    options = {"save_strategy": "no", "optim": "sgd", "max_steps": 2}
    trainer(plain, tmp_path, **options).train()
    data = datasets.Dataset.from_list([{"input_ids": IDS}])
    sft = {"kind": trl.SFTTrainer, "arguments": trl.SFTConfig, "data": data, "bf16": False}
    trainer(fused, tmp_path, **sft, **options).train()
    torch.testing.assert_close(tables(fused), tables(plain))
