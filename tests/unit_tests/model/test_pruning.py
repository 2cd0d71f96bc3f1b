import copy

import pytest
import torch
import transformers as hf

from megatok.errors import ConfigError
from megatok.model import prune_model
from megatok.model.origin import added_ids, note_added_ids
from megatok.tokenizer import PrunedTokenizer
from tests.pruning import MAP, word_tokenizer

ROWS = 16  # as many as the hidden size, so that no tensor can be told by its shape
IDS = {"pad_token_id": 1, "bos_token_id": 14, "eos_token_id": 15}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, **IDS}
STACKS = {"decoder_layers": 1, "decoder_attention_heads": 2, "forced_eos_token_id": 15}
MODELS = {
    "gpt2": (hf.GPT2LMHeadModel, {}),
    "untied-llama": (hf.LlamaForCausalLM, {"intermediate_size": 16, "tie_word_embeddings": False}),
    "bert": (hf.BertForMaskedLM, {"intermediate_size": 16}),
    "roberta": (hf.RobertaForMaskedLM, {"intermediate_size": 16}),
    "bart": (hf.BartForConditionalGeneration, {**STACKS, "decoder_start_token_id": 15}),
    "t5": (hf.T5ForConditionalGeneration, {"d_ff": 16, "decoder_start_token_id": 1}),
}


def tiny(name, **changes):
    torch.manual_seed(0)
    cls, options = MODELS[name]
    model = cls(cls.config_class(**{"vocab_size": ROWS, **SIZES, **options, **changes})).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith("bias") and tensor.is_floating_point():
            tensor.normal_()
    return model


def logits(model, ids):
    ids = torch.tensor([ids])
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.parametrize("kept", [[15, 1, 14, 9, 4, 7], [15, 1, *range(2, 15), 0]])
@pytest.mark.parametrize("name", MODELS)
def test_the_kept_logits_are_unchanged_also_after_saving(name, kept, tmp_path):
    model = tiny(name)
    expected, tied = logits(model, [14, 9, 4, 7, 15])[..., kept], is_tied(model)
    prune_model(model, {old: new for new, old in enumerate(kept)})
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        found = logits(each, [kept.index(old) for old in (14, 9, 4, 7, 15)])
        torch.testing.assert_close(found, expected)
        assert is_tied(each) == tied
        assert each.config.vocab_size == len(kept)
        assert (each.config.eos_token_id, each.config.bos_token_id) == (0, kept.index(14))


@pytest.mark.parametrize("merge", ["mean", "first"])
@pytest.mark.parametrize("name", ["bert", "untied-llama"])
def test_a_group_gets_its_mean_or_its_first_row(name, merge):
    model = tiny(name).to(torch.bfloat16)

    def tensors():
        head = model.get_output_embeddings()
        found = (model.get_input_embeddings().weight, head.weight, head.bias)
        return [tensor.detach().clone() for tensor in found if tensor is not None]

    before = tensors()
    prune_model(model, {1: 0, 14: 1, 15: 2, 9: 3, 5: 3}, merge=merge)
    for old, new in zip(before, tensors(), strict=True):
        row = old[5] if merge == "first" else ((old[5].float() + old[9].float()) / 2).bfloat16()
        assert torch.equal(new, torch.stack([old[1], old[14], old[15], row]))


@pytest.mark.parametrize("policy", ["unknown", "shared"])
def test_a_tokenizer_brings_its_policy_and_special_rows_stay_unmerged(policy):
    model = tiny("bert", bos_token_id=None, eos_token_id=None)
    old = model.get_input_embeddings().weight.detach().clone()
    prune_model(model, PrunedTokenizer(word_tokenizer(), MAP, unmapped=policy))
    expected = [old[0], old[1], (old[2] + old[3]) / 2, old[5], (old[4] + old[6]) / 2]
    assert torch.equal(
        model.get_input_embeddings().weight, torch.stack(expected[: 4 + (policy == "shared")])
    )


def test_generation_settings_and_the_padding_row_follow_the_map():
    model = tiny("untied-llama")
    settings = {
        "eos_token_id": ([15, 9], [0, 3]),
        "pad_token_id": (1, 2),
        "suppress_tokens": ([4, 5], [4]),
        "begin_suppress_tokens": ([5], None),
        "bad_words_ids": ([[9, 4], [9, 5]], [[3, 4]]),
        "sequence_bias": ([[[9], -2.0], [[5], 1.0]], [[[3], -2.0]]),
    }
    for name, (old, _) in settings.items():
        setattr(model.generation_config, name, old)
    prune_model(model, {15: 0, 14: 1, 1: 2, 9: 3, 4: 4})
    for name, (_, new) in settings.items():
        assert getattr(model.generation_config, name) == new
    assert model.get_input_embeddings().padding_idx == model.config.pad_token_id == 2
    assert model.generate(torch.tensor([[1, 3]]), max_new_tokens=3).max() < 5


@pytest.mark.parametrize(
    ("name", "old_to_new", "message"),
    [
        ("gpt2", {1: 0, 14: 1}, "eos_token_id holds the id 15"),
        ("gpt2", {1: 0, 14: 1, 15: 2, 16: 3}, "only 16 old ids"),
        ("roberta", {1: 0, 14: 1, 15: 2}, "counts positions from its padding id"),
    ],
)
def test_a_map_that_would_break_the_model_is_refused_and_changes_nothing(name, old_to_new, message):
    model = tiny(name)
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    with pytest.raises(ConfigError, match=message):
        prune_model(model, old_to_new)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.config.to_dict() == config


def test_a_token_without_a_row_is_refused():
    model = tiny("gpt2", vocab_size=5, bos_token_id=0, eos_token_id=0)
    with pytest.raises(ConfigError, match=r"'fish'.*only 5 rows"):
        prune_model(model, PrunedTokenizer(word_tokenizer(), MAP))


def test_the_note_of_grown_rows_follows_the_map():
    model = tiny("gpt2")
    note_added_ids(model, range(13, 16))
    prune_model(model, {0: 0, 1: 1, 14: 2, 15: 3})
    assert added_ids(model) == range(2, 4)
