"""The examples in the pages of the manual."""

import re
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The blocks that call megatok, up to the first job. tests/megatron_lm runs the jobs."""
    blocks = takewhile(lambda block: "pretrain_gpt.py" not in block, examples(page, "sh"))
    return "".join(block for block in blocks if re.search(r"^ *megatok ", block, re.MULTILINE))


def with_tiny_model(page, folder):
    """A copy of `page` for a tiny model with SmolLM2's tokenizer, which has more to learn."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from megatok import build_tokenizer

    name, model = "HuggingFaceTB/SmolLM2-135M", folder / "tiny"
    tok = build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name})
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(
        vocab_size=tok.vocab_size, num_attention_heads=2, eos_token_id=tok.eod, **sizes
    )
    torch.manual_seed(0)
    tiny = LlamaForCausalLM(config)
    tiny.model.norm.weight.data *= 20  # or under LoRA no frozen row's logit could stand out
    tiny.save_pretrained(model)
    tok.save_pretrained(model)
    copy = folder / page.name
    text = page.read_text().replace(name, str(model))
    text = re.sub("5e-4|2e-3", "1e-2", text)
    copy.write_text(re.sub("max_steps=[34]0", "max_steps=100", text))
    return copy
