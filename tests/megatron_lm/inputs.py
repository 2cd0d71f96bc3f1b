"""Small tokenizers and datasets for whole jobs."""

import json
from pathlib import Path

from megatok.data import ConversationSamples, preprocess

CORPUS = Path(__file__).parents[2] / "examples" / "corpus.jsonl"
TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text().splitlines()]

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300, "--mock-data"]
BYTES = {"tokenizer_type": "ByteLevelTokenizer"}
OVER_BYTES = {"base_tokenizer_type": "ByteLevelTokenizer"}
MOTION = {"tokenizer_type": "MotionTokenizer", **OVER_BYTES, "motion_codebook_size": 300}
SFT = {"tokenizer_type": "SFTTokenizer", **OVER_BYTES, "sft_tokenizer_prompt_format": "identity"}


def as_flags(options):
    return [each for name, v in options.items() for each in (f"--{name.replace('_', '-')}", v)]


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def tokenize_text(prefix, tok, texts=TEXTS):
    source = write_lines(prefix.with_suffix(".jsonl"), [{"text": text} for text in texts])
    return preprocess([source], prefix, tok, append_eod=True, workers=1).prefixes[0]


def write_chats(path, count=60, asked="asked"):
    """Questions are in lower case and answers in upper case, so the trained tokens can be told."""

    def turns(number):
        question = {"role": "user", "content": asked + "x" * (number % 7)}
        return [question, {"role": "assistant", "content": "TOLD" + "Y" * (number % 5)}]

    return write_lines(path, [{"messages": turns(number)} for number in range(count)])


def tokenize_chats(prefix, tok):
    source = write_chats(prefix.with_suffix(".jsonl"))
    return preprocess([source], prefix, tok, samples=ConversationSamples(), workers=1).prefixes[0]
