"""A model is not trained in a way in which it could never learn its new stop token."""

import copy

import peft
import pytest
import torch

from megatok.errors import ConfigError
from megatok.model import grow_embeddings, train_only_rows
from tests.chat_templates import CHATML, chat
from tests.motion_models import tiny_llama

TOK = chat("bytes", CHATML)
IDS = torch.tensor([[5, 6, *TOK.stop_ids]])


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def model(request):
    model = tiny_llama(tied=request.param)
    assert set(TOK.stop_ids) <= set(grow_embeddings(model, TOK, pad=False))
    return model


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def step(model):
    model.train()(input_ids=IDS, labels=IDS).loss.backward()


def test_lora_alone_is_refused_each_time_and_the_advice_works(model):
    adapted = with_lora(copy.deepcopy(model))
    assert adapted.eval()(input_ids=IDS).logits.isfinite().all()
    for _attempt in range(2):
        with pytest.raises(ConfigError, match=r"<\|im_end\|> is new and its row is frozen"):
            step(adapted)
    train_only_rows(adapted, TOK.stop_ids)
    step(adapted)
    assert adapted.get_output_embeddings().trained_weight.grad.any()


def test_a_head_that_peft_trains_is_enough(model):
    adapted = with_lora(model, modules_to_save=["lm_head"])
    step(adapted)
    assert adapted.get_output_embeddings().modules_to_save.default.weight.grad[TOK.stop_ids].any()


def test_lora_may_follow_a_training_of_the_whole_model(model):
    step(model)
    model.zero_grad()
    step(adapted := with_lora(model))
    assert any(each.grad is not None for each in adapted.parameters())
