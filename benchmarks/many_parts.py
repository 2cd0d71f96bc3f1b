"""A training job on a folder of many parts, against the same data merged.

python -m benchmarks.many_parts CORPUS [--parts 100 10000]

Each job is a process of its own with 1,024 file descriptors, and builds Megatron's datasets as
`launch` does. Its second start, which finds the index cached, is measured.
"""

import argparse
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatok import build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.tools.cli import main as megatok

BYTES = {"tokenizer_type": "ByteLevelTokenizer"}
SEQUENCE_LENGTH, SAMPLES, ROUNDS = 4096, 20_000, 3
MORE_SECONDS, MORE_MEGABYTES = 5, 200
LEAST_RATE = {100: 0.95, 10_000: 0.5}  # the first is the merged data's rate, within the noise


class Cost(NamedTuple):
    start_seconds: float
    megabytes: float
    """Resident memory that no file backs, after the samples."""
    samples_per_second: float


def measure_here(path: str, cache: str) -> Cost:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    from tests.launched_data import Launched, gpt_config

    config = gpt_config(path, cache=cache, sequence_length=SEQUENCE_LENGTH, split="98,1,1")
    before = time.perf_counter()
    train = Launched(config, (SAMPLES, 8, 8)).train
    start_seconds = time.perf_counter() - before
    # A job of days has touched each part and page long since, so the first pass is not timed.
    for seed in (0, 1):
        before = time.perf_counter()
        for number in np.random.default_rng(seed).permutation(len(train))[:SAMPLES].tolist():
            train[number]
        rate = SAMPLES / (time.perf_counter() - before)
    kibibytes = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return Cost(start_seconds, int(kibibytes) * 1024 / 1e6, rate)


def measure(path: Path, cache: Path) -> Cost:
    code = "import sys, benchmarks.many_parts as b; print(list(b.measure_here(*sys.argv[1:])))"
    done = subprocess.run([sys.executable, "-c", code, path, cache], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Cost(*json.loads(done.stdout.splitlines()[-1]))


def compare(corpus: Path, parts: int, scratch: Path) -> bool:
    folder, merged, cache = (scratch / f"{name}-{parts}" for name in ("folder", "merged", "cache"))
    options = {"append_eod": True, "part_bytes": -(-corpus.stat().st_size // parts)}
    preprocess(corpus, tokenizer=build_tokenizer(BYTES), output_dir=folder, **options)
    with redirect_stdout(sys.stderr):
        megatok(["merge", "--input", str(folder), "--output-prefix", str(merged)])
    turns = [[measure(each, cache) for each in (folder, merged)] for _ in range(1 + ROUNDS)]
    ours, theirs = (
        Cost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*turns[1:], strict=True)
    )
    seconds = ours.start_seconds - theirs.start_seconds
    megabytes = ours.megabytes - theirs.megabytes
    rate = ours.samples_per_second / theirs.samples_per_second
    print(
        f"| {len(IndexedReader(folder).dataset.pairs):,} | {seconds:+.2f} | {megabytes:+.0f} "
        f"| {rate:.2f} | {ours.samples_per_second:,.0f} |"
    )
    fits = seconds <= MORE_SECONDS and megabytes <= MORE_MEGABYTES
    return fits and rate >= LEAST_RATE.get(parts, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the folder that make_corpus.py wrote")
    parser.add_argument("--parts", type=int, nargs="+", default=list(LEAST_RATE))
    args = parser.parse_args()
    print("| Parts | Start, s more | MB more | Rate over merged | Samples/s |")
    print("|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(args.corpus / "prose.jsonl", each, Path(scratch)) for each in args.parts]
    if not all(met):
        raise SystemExit("A limit is missed.")


if __name__ == "__main__":
    main()
