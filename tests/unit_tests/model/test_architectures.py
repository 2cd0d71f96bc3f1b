"""A change of vocabulary keeps the logits of unchanged text, and what was learned is saved."""

import copy

import peft
import pytest
import torch
import transformers as hf

from megatok.errors import ConfigError, MismatchError
from megatok.model import grow_embeddings, load_adapter, prune_model, save_adapter, train_only_rows
from tests.architectures import ARCHITECTURES, tiny
from tests.motion_models import BYTES, byte_motion, changed_rows, train

NEW = range(BYTES, BYTES + 14)
OLD_TEXT, NEW_TEXT = [5, 200, 31, 258, 7, 90], [5, *NEW, 7]
SPARE = BYTES + 20
# Any two of the three choices meet in one of these.
VARIANTS = {
    "tied-fp32": (True, BYTES, torch.float32),
    "tied-spare-bf16": (True, SPARE, torch.bfloat16),
    "untied-bf16": (False, BYTES, torch.bfloat16),
    "untied-spare-fp32": (False, SPARE, torch.float32),
}

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")  # PEFT only warns of lost tensors


@torch.no_grad()
def logits(model, ids):
    return model.eval()(input_ids=torch.tensor([ids])).logits[0]


def assert_same(found, expected):
    """But for the last bit of a sum, which depends on the size of the table."""
    tolerance = torch.finfo(expected.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=2 * tolerance)


def indexed_by_id(model):
    """No other tensor of these models is nearly as long."""
    tensors = model.state_dict().items()
    return {key: each.clone() for key, each in tensors if each.dim() and len(each) >= BYTES}


def with_lora(model):
    kinds = (torch.nn.Linear, hf.Conv1D)
    first = next(name for name, each in model.named_modules() if isinstance(each, kinds))
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=[first])
    return peft.get_peft_model(model, config)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_growing_training_saving_merging_and_pruning(name, variant, tmp_path, caplog):
    tied, rows, dtype = VARIANTS[variant]
    base, tok = tiny(name, rows, tied=tied, dtype=dtype), byte_motion()
    model, before = copy.deepcopy(base), logits(base, OLD_TEXT)[:, :BYTES]
    base.save_pretrained(tmp_path / "base")

    assert grow_embeddings(model, tok, pad=False) == NEW
    assert_same(logits(model, OLD_TEXT)[:, :BYTES], before)
    started = indexed_by_id(model)
    assert {len(each) for each in started.values()} == {max(rows, NEW.stop)}

    model.name_or_path = str(tmp_path / "base")
    model = with_lora(model)
    train_only_rows(model, NEW)
    train(model, NEW_TEXT, steps=1)
    learned = logits(model, NEW_TEXT)
    for key, values in indexed_by_id(model.get_base_model()).items():
        expected = list(NEW) if values.is_floating_point() else []
        assert changed_rows(started[key], values) == expected, key
    with model.disable_adapter():
        assert_same(logits(model, OLD_TEXT)[:, :BYTES], before)

    save_adapter(model, tmp_path / "adapter")
    assert torch.equal(logits(load_adapter(base, tmp_path / "adapter"), NEW_TEXT), learned)
    is_beyond_stock_peft = name in ("deepseek_v4", "dory") and rows == BYTES
    assert ("Stock PEFT cannot load" in caplog.text) == is_beyond_stock_peft
    if not is_beyond_stock_peft:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=dtype)
        assert_same(logits(model, NEW_TEXT), learned)

    merged = model.merge_and_unload()
    learned = logits(merged, NEW_TEXT)
    merged.save_pretrained(tmp_path / "merged")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=dtype)
    grow_embeddings(model, tok, pad=False)
    assert_same(logits(model, NEW_TEXT), learned)

    kept = [0, 1, 2, *reversed(NEW_TEXT)]
    prune_model(model, {old: new for new, old in enumerate(kept)})
    assert_same(logits(model, list(map(kept.index, NEW_TEXT))), learned[:, kept])


def test_a_model_that_hashes_ids_can_grow_but_cannot_be_pruned_and_is_left_as_it_was():
    model = tiny("qwen4_moe_text", BYTES)
    assert grow_embeddings(model, byte_motion()) == NEW
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    with pytest.raises(MismatchError, match="logits of unchanged text move"):
        prune_model(model, {old: new for new, old in enumerate([2, 1, 0, *OLD_TEXT])})
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.config.to_dict() == config
    assert model.get_input_embeddings().padding_idx == 0


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("moshi", {"num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 16}),
        ("cpmant", {"num_hidden_layers": 1, "dim_ff": 16, "prompt_types": 2, "segment_types": 2}),
        ("marian", {"decoder_layers": 1, "decoder_ffn_dim": 16, "pad_token_id": 0}),
    ],
)
def test_a_model_whose_config_counts_rows_otherwise_is_refused(name, sizes):
    config = hf.AutoConfig.for_model(name, vocab_size=BYTES, hidden_size=16, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config)
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(ConfigError, match="could not be loaded again"):
        grow_embeddings(model, byte_motion())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_that_treats_ids_by_their_ranges_is_refused():
    model = tiny("gemma3n_text", BYTES, vocab_size_per_layer_input=250)
    with pytest.raises(ConfigError, match="259 rows in its embedding but 250 in"):
        grow_embeddings(model, byte_motion())
