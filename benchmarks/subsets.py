"""Making a dataset from a finished one, against the preprocessing that made that one.

python -m benchmarks.subsets CORPUS [--megabytes N]

Each figure is the first preprocessing's time over the command's, so more is faster. Whole commands
are timed, with their start-up, and the best of a few rounds counts.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.vocabularies import tokenizer

LISTED_IDS = 1_000_000
ROUNDS = 3


def write_corpus(corpus: Path, target: Path, megabytes: int) -> None:
    """An equal share of each file as far as it reaches, with an id for each record."""
    paths, number = sorted(corpus.glob("*.jsonl")), 0
    with target.open("wb") as out:
        for path in paths:
            with path.open("rb") as file:
                for line in file.readlines(megabytes * 10**6 // len(paths)):
                    out.write(b'{"document": "doc-%09d", %s' % (number, line[1:]))
                    number += 1


def seconds(flags: list[object], output: Path) -> float:
    command = [sys.executable, "-m", "megatok", "preprocess", "--output-dir", output / "data"]
    times = []
    for _ in range(ROUNDS):
        shutil.rmtree(output, ignore_errors=True)
        started = time.perf_counter()
        subprocess.run(list(map(str, command + flags)), check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--megabytes", type=int, default=1200)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        raw, saved, listed = folder / "in.jsonl", folder / "tokenizer", folder / "ids.txt"
        write_corpus(args.corpus, raw, args.megabytes)
        tokenizer("gpt2").save_pretrained(saved)
        listed.write_text("".join(f"doc-{10 * number:09}\n" for number in range(LISTED_IDS)))
        common = ["--tokenizer-model", saved, "--append-eod"]
        first = seconds(["--input", raw, "--keep-fields", "document", *common], folder / "first")
        held_out = folder / "new/held-out"
        cases = {
            "A subset by length": (["--where", "tokens>=512"], 1.0),
            "Without the ids in a list of a million": (
                ["--where", f"document not in @{listed}"],
                1.0,
            ),
            "Without a sentence": (["--where", "text not contains 'the quick brown fox'"], None),
            "A late holdout": (["--holdout", 0.01, "--holdout-output", held_out], None),
            "Decoded and encoded anew": (["--input-tokenizer", saved], None),
        }
        print(f"The first preprocessing: {raw.stat().st_size / 1e6:,.0f} MB in {first:.1f} s\n")
        print("| From the dataset | Speed over the first preprocessing | Limit |")
        missed = 0
        for name, (flags, limit) in cases.items():
            inputs = ["--input", folder / "first/data", *common, *flags]
            ratio = first / seconds(inputs, folder / "new")
            print(f"| {name} | {ratio:.2f} | {f'at least {limit}' if limit else ''} |", flush=True)
            missed += bool(limit and ratio < limit)
    return missed


if __name__ == "__main__":
    sys.exit(main())
