"""Tiny random models of today's causal architectures."""

import torch
import transformers as hf

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
HEADS = {**SIZES, "head_dim": 8}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
PER_LAYER = {**HEADS, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
LATENT = {"q_lora_rank": 8, "n_routed_experts": 4, **EXPERTS}

ARCHITECTURES = {
    "cohere2": HEADS,
    "deepseek_v3": {
        **SIZES,
        **LATENT,
        **dict.fromkeys(["kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 4),
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v4": {  # it looks up each token's experts
        **LATENT,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 16,
        "o_lora_rank": 4,
        "o_groups": 2,
        "index_n_heads": 2,
        "index_head_dim": 8,
    },
    "dory": HEADS,  # it scales each token's logit
    "gemma3_text": HEADS,
    "gemma3n_text": {**PER_LAYER, "laurel_rank": 2, "activation_sparsity_pattern": [0.0]},
    "gemma4_text": {**PER_LAYER, "global_head_dim": 8},  # these two have a second embedding
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "gpt_neox": SIZES,
    "gpt_oss": {**HEADS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": SIZES,
    "llama": SIZES,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2},
    "mistral": HEADS,
    "olmo3": SIZES,
    "phi": SIZES,  # its head has a bias
    "phi3": SIZES,
    "qwen3": HEADS,
    "qwen3_moe": {**HEADS, **EXPERTS, "num_experts": 4},
    "smollm3": SIZES,
}
# It hashes runs of ids into a table of n-grams, so it can grow but cannot be pruned.
HASHING = {
    "qwen4_moe_text": {
        **HEADS,
        **EXPERTS,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "hc_lowrank"], 4),
        "num_experts": 4,
        "shared_expert_intermediate_size": 8,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "indexer_head_dim": 8,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 50,
        "heads_per_ngram": 1,
        "split_ngram_parts": 1,
    }
}


def tiny(name, rows, *, tied=True, dtype=torch.float32, **changes):
    sizes = (ARCHITECTURES | HASHING)[name]
    settings = {**IDS, **sizes, "vocab_size": rows, "tie_word_embeddings": tied}
    if "hidden_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = rows
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **settings | changes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for key, values in model.state_dict().items():  # these start the same for all ids
        if key.endswith("tid2eid"):
            values.copy_(torch.rand(rows, 4).argsort()[:, :2])
        elif key.endswith(("lm_head.bias", "logit_scale")):
            values.add_(0.01 * torch.randn(values.shape))
    return model
