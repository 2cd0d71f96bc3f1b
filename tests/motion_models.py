"""Tiny language models with random weights, and a few optimizer steps on them."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from megatok import build_tokenizer

BYTES = 259  # the size of the base vocabulary


def byte_motion(**options):
    base = {"tokenizer_type": "MotionTokenizer", "base_tokenizer_type": "ByteLevelTokenizer"}
    return build_tokenizer({**base, "motion_codebook_size": 8, **options})


def tiny_llama(rows=BYTES, *, tied=True, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=rows,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        bos_token_id=None,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))


def tables(model):
    """Copies of the embedding and the head, as a checkpoint would hold them."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [layer.state_dict()["weight"].clone() for layer in layers]


def train(model, ids, steps=3):
    """A few AdamW steps with weight decay. The optimizer is given every parameter."""
    batch = torch.tensor([list(ids)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()


def changed_rows(before, after):
    return (before != after).reshape(len(before), -1).any(1).nonzero().flatten().tolist()


def rows_moved_by_training(model, ids=range(10)):
    """The rows that change at all, in the embedding and in the head."""
    before = tables(model)
    train(model, ids)
    return list(map(changed_rows, before, tables(model)))
