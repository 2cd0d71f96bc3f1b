"""Teach a language model to sign 16 words: LoRA and the motion rows, on a CPU.

    python examples/motion_lora.py --output signer

The codes are random stand-ins for a VQ-VAE's, so the accuracy is that of recall.
"""

import argparse
import random

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from megatok import build_tokenizer
from megatok.model import (
    MotionSpanProcessor,
    grow_embeddings,
    load_adapter,
    save_adapter,
    train_only_rows,
)
from megatok.tokenizer import MotionTokenizer

WORDS = "hello thanks please sorry yes no water book house friend mother school rain cat eat sleep"
CODEBOOK_SIZE = 32

Signs = dict[str, list[int]]


def make_signs() -> Signs:
    draw = random.Random(0)
    return {
        word: draw.choices(range(CODEBOOK_SIZE), k=draw.randint(3, 6)) for word in WORDS.split()
    }


def padded(rows: list[list[int]], value: int, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def train(name: str, signs: Signs, steps: int, folder: str) -> None:
    tok = MotionTokenizer(name, codebook_size=CODEBOOK_SIZE)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    new_ids = grow_embeddings(model, tok)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).eval()  # no dropout: the aim is to memorise
    train_only_rows(model, new_ids)

    examples = [tok.motion_example("t2m", text=word, codes=codes) for word, codes in signs.items()]
    input_ids = padded([each.input_ids for each in examples], tok.eod)
    labels = padded([each.labels for each in examples], -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for step in range(1, steps + 1):
        loss = model(input_ids=input_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    save_adapter(model, folder)
    tok.save_pretrained(folder)


def generate(name: str, words: list[str], folder: str) -> Signs:
    tok = build_tokenizer({"tokenizer_model": folder})
    model = load_adapter(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), folder)
    prompts = padded([tok.motion_prompt("t2m", text=word) for word in words], -1, "left")
    width = prompts.shape[1]
    processor = MotionSpanProcessor(tok, prompt_length=width, max_frames=12)
    output = model.generate(
        input_ids=prompts.clamp(min=0),
        attention_mask=prompts >= 0,
        logits_processor=[processor],
        max_new_tokens=processor.max_new_tokens,
        pad_token_id=tok.eod,
        do_sample=False,
    )
    spans = [tok.motion_spans(row[width:])[0] for row in output]
    return {word: span.codes for word, span in zip(words, spans, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", required=True, help="a folder for the adapter and tokenizer")
    args = parser.parse_args()

    torch.manual_seed(0)
    signs = make_signs()
    train(args.model, signs, args.steps, args.output)
    generated = generate(args.model, list(signs), args.output)
    for word, codes in generated.items():
        print(f"{word:8} {codes}", "" if codes == signs[word] else f"but should be {signs[word]}")
    right = sum(generated[word] == codes for word, codes in signs.items())
    print(f"{right} of {len(signs)} words are exactly right after the reload.")


if __name__ == "__main__":
    main()
