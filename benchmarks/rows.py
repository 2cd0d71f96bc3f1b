"""SmolLM2-135M with 8,000 Russian, Japanese and Chinese tokens: bits per byte of its new rows."""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from examples.extend_model import SCORED_PASSAGES, train_new_rows, unseen_texts
from megatok import build_tokenizer
from megatok.model import bits_per_byte, grow_embeddings
from megatok.model.starts import blends, write_starts
from megatok.model.tables import find_tables
from megatok.vocabulary import extend

MODEL = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS, CORPUS_BYTES, STEPS = 8000, 33_000_000, 40
MOST_OF_BLENDS = 0.8
LETTERS = re.compile("[\u0400-\u04ff\u3040-\u30ff\u4e00-\u9fff]")  # Cyrillic, kana and Han


def write_corpus(source: Path, target: Path) -> None:
    """The documents of which at least a third is in those scripts."""
    with source.open("rb") as lines, target.open("wb") as file:
        for line in lines:
            text = json.loads(line)["text"]
            if file.tell() < CORPUS_BYTES and 3 * len(LETTERS.findall(text)) >= len(text):
                file.write(line)


def main(corpora: Path, folder: Path) -> bool:
    corpus = folder / "corpus.jsonl"
    write_corpus(corpora / "multi.jsonl", corpus)
    base = build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": MODEL})
    extended = extend(base, corpus, new_tokens=NEW_TOKENS)
    tok, held_out = extended.tokenizer, extended.held_out[:SCORED_PASSAGES]
    size = len("".join(held_out).encode())
    print(f"Bits per byte on {size:,} bytes held out of {corpus.stat().st_size:,}:")

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def report(name: str, tokenizer: object) -> float:
        bits = bits_per_byte(model, tokenizer, held_out)
        print(f"  {name:<32} {bits:.2f}", flush=True)
        return bits

    report("before the extension", base)
    new_ids = grow_embeddings(model, tok, pad=False)
    drawn = dict(zip(new_ids, blends(new_ids, seed=0), strict=True))
    write_starts(find_tables(model), drawn, known=new_ids.start)
    at_random = report("random blends", tok)
    grow_embeddings(model, tok, known=new_ids.start, pad=False)
    from_pieces = report("the mean of the old pieces", tok)
    train_new_rows(model, tok, new_ids, unseen_texts(corpus, held_out), STEPS)
    trained = report(f"{STEPS} steps on the new rows alone", tok)
    print(f"The mean has {from_pieces / at_random:.2f} of the blends' (limit {MOST_OF_BLENDS}).")
    return from_pieces / at_random <= MOST_OF_BLENDS and trained < from_pieces


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(sys.argv[1]), Path(scratch)))
