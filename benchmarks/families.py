"""Each family's time beside GPT-2's, and web-like text beside clean text.

    python -m benchmarks.families CORPUS_FOLDER [--megabytes N] [--only TEXT]

It times whole `preprocess` jobs in CPU seconds, from the moment that the engine is loaded. Each
job loads a new engine, which so has not seen the text. It exits with 1 if a limit is passed.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from megatok import Tokenizer
from megatok.data import preprocess
from megatok.data.run.job import Job
from tests.families import BYTE_FALLBACK_FAMILIES, byte_level_families
from tests.vocabularies import tokenizer

CORPORA = ("prose", "multi", "code")
MAX_BYTE_LEVEL, MAX_BYTE_FALLBACK, MAX_WEB_LIKE = 2, 4, 1.3
ON_TOKIE = {"BERT": "bert", "T5": "t5", "XLM-R": "xlmr"}
ODDITIES = {
    "a new emoji": "\U0001fae9",
    "a new letter": "\u088f",
    "a spelled control token": "<|endoftext|>",
}
TURNS = 3


def read_texts(folder: Path, megabytes: int) -> list[str]:
    """As much of each corpus."""
    texts = []
    for name in CORPORA:
        with (folder / f"{name}.jsonl").open("rb") as file:
            lines = file.readlines(megabytes * 1_000_000 // len(CORPORA))
        texts += [json.loads(line)["text"] for line in lines]
    return texts


def write_texts(path: Path, texts: list[str]) -> Path:
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def with_oddity(texts: list[str], oddity: str) -> list[str]:
    """Somewhere in one text of ten."""
    draw, changed = random.Random(0), list(texts)
    for index in range(0, len(texts), 10):
        place = draw.randint(0, len(texts[index]))
        changed[index] = texts[index][:place] + oddity + texts[index][place:]
    return changed


def cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def job_seconds(corpus: Path, tok: Tokenizer) -> float:
    started, prepare = [], Job.prepare

    def start_clock(job: Job) -> None:
        prepare(job)
        started.append(cpu_seconds())

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Job, "prepare", start_clock):
        summary = preprocess(corpus, tokenizer=tok, output_dir=out, workers=1)
        seconds = cpu_seconds() - started[0]
    assert summary.engine != "reference", summary.engine_reason
    return seconds


def compare(label: str, job: tuple[Path, Tokenizer], clean: Path, limit: float | None) -> bool:
    """Print a row. The job takes turns with GPT-2 on clean text, so that a slow spell hits both."""
    turns = [(job_seconds(*job), job_seconds(clean, tokenizer("gpt2"))) for _ in range(TURNS)]
    seconds, ratio = map(statistics.median, zip(*((a, a / b) for a, b in turns), strict=True))
    speed = job[0].stat().st_size / seconds / 1e6
    print(f"| {label} | {speed:.0f} | {ratio:.2f} | {limit or ''} |", flush=True)
    return limit is None or ratio <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="what benchmarks/make_corpus.py wrote")
    parser.add_argument("--megabytes", type=int, default=48)
    parser.add_argument("--only", default="", help="run the rows whose name holds this")
    args = parser.parse_args()
    texts, within_limits = read_texts(args.folder, args.megabytes), []

    print("| Work | MB/s | Time over GPT-2's on clean text | Limit |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        clean = write_texts(Path(folder, "clean.jsonl"), texts)
        kinds = [
            (byte_level_families(), MAX_BYTE_LEVEL),
            (BYTE_FALLBACK_FAMILIES, MAX_BYTE_FALLBACK),
            ({label: partial(tokenizer, name) for label, name in ON_TOKIE.items()}, None),
        ]
        for families, limit in kinds:
            for name, build in families.items():
                if args.only in name:
                    within_limits.append(compare(name, (clean, build()), clean, limit))
        for name, oddity in ODDITIES.items():
            if args.only in (label := f"GPT-2, {name} in one document of ten"):
                odd = write_texts(Path(folder, "odd.jsonl"), with_oddity(texts, oddity))
                within_limits.append(compare(label, (odd, tokenizer("gpt2")), clean, MAX_WEB_LIKE))
    sys.exit(0 if all(within_limits) else 1)


if __name__ == "__main__":
    main()
