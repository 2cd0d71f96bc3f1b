"""Teach a model new tokens: extend its vocabulary, grow it, and train only the new rows.

python examples/extend_model.py --input russian.jsonl --output russian-model
"""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from megatok import build_tokenizer
from megatok.model import bits_per_byte, grow_embeddings, train_only_rows
from megatok.vocabulary import extend

SEQUENCE_LENGTH = 256
SCORED_PASSAGES = 10  # of up to about 4 KB each


def unseen_texts(corpus: Path, held_out: list[str]) -> list[str]:
    """The corpus's texts, shuffled, but for those that hold a passage of `held_out`."""
    with corpus.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    texts = [text for text in texts if not any(passage in text for passage in held_out)]
    return random.Random(0).sample(texts, len(texts))


def train_new_rows(model, tok, new_ids: range, texts: list[str], steps: int) -> None:
    train_only_rows(model.requires_grad_(False), new_ids)
    # A batch lacks most new tokens. With a tiny eps, Adam would push them all down at full speed.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3)
    for text in texts[:steps]:
        batch = torch.tensor([tok.tokenize(text)[:SEQUENCE_LENGTH]])
        if batch.shape[1] > 1:
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--input", type=Path, required=True, help="JSON Lines, with a field 'text'")
    parser.add_argument("--new-tokens", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the model")
    args = parser.parse_args()

    base = build_tokenizer(
        {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": args.model}
    )
    extended = extend(base, args.input, new_tokens=args.new_tokens)
    tok, held_out = extended.tokenizer, extended.held_out[:SCORED_PASSAGES]

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    new_ids = grow_embeddings(model, tok, pad=False)
    print(
        f"{bits_per_byte(model, tok, held_out):.3f} bits per byte with the new rows as they start"
    )
    train_new_rows(model, tok, new_ids, unseen_texts(args.input, held_out), args.steps)
    print(f"{bits_per_byte(model, tok, held_out):.3f} after {args.steps} steps on those rows alone")

    model.save_pretrained(args.output)
    tok.save_pretrained(args.output)


if __name__ == "__main__":
    main()
