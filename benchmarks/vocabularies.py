"""Training, extending and comparing vocabularies: CPU time as ratios, and memory.

Each run is a whole process with its start-up, and its workers' time counts too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.chart import note_speeds
from megatok.tokenizer.engines.families import PATTERNS

FILES = ("prose.jsonl", "multi.jsonl", "code.jsonl")
VOCAB_SIZE, NEW_TOKENS = 131_072, 8_000
LEAST_SPEED_OVER = {"rustbpe": 2, "tokenizers": 7}
MOST_GIGABYTES = 1.5
BASES = {"SmolLM2": "smollm2", "Llama 3": "llama3", "Mistral": "mistral"}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak of the largest process."""


def cost_of(*arguments: object) -> Cost:
    """One thread, since more would only add to the peers' CPU time."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"RAYON_NUM_THREADS": "1"}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def texts_in(paths: list[str]) -> Iterator[str]:
    for path in paths:
        with Path(path).open("rb") as file:
            yield from (msgspec.json.decode(line)["text"] for line in file)


def train_with_peer(peer: str, size: int, output: Path, paths: list[str]) -> None:
    if peer == "rustbpe":
        import rustbpe

        rustbpe.Tokenizer().train_from_iterator(texts_in(paths), size, pattern=PATTERNS["llama3"])
    else:
        from tests.words import reference_model

        output.write_text(json.dumps(reference_model(texts_in(paths), "llama3", size - 256)))


def save_bases(folder: Path) -> None:
    from tests.vocabularies import tokenizer

    for name in BASES.values():
        tokenizer(name).save_pretrained(folder / name)


def sample(sources: list[Path], share: float, output: Path) -> list[Path]:
    """Lines from all over the files."""
    if share >= 1:
        return sources
    with output.open("wb") as file:
        for source in sources:
            with source.open("rb") as lines:
                for number, line in enumerate(lines):
                    if int((number + 1) * share) > int(number * share):
                        file.write(line)
    return [output]


class Bench:
    def __init__(self, corpus: Path, scratch: Path, share: float) -> None:
        self.files, self.scratch, self.share = [corpus / name for name in FILES], scratch, share
        self.within_limits = True
        self._outputs = (scratch / f"output-{number}" for number in count())

    def megatok(self, command: str, inputs: list[Path], *flags: object) -> Cost:
        return cost_of("megatok", command, *flags, "--input", *inputs)

    def row(self, work: str, found: float, limit: str, *costs: Cost) -> None:
        side, number = limit.rsplit(" ", 1)
        holds = found >= float(number) if side == "at least" else found <= float(number)
        self.within_limits &= holds
        seconds = " and ".join(f"{cost.seconds:.1f}" for cost in costs)
        print(
            f"| {work} | {seconds} | {found:.2f} | {limit}{'' if holds else ': MISSED'} |",
            flush=True,
        )

    def train(self, peers: list[str]) -> None:
        size = max(int(VOCAB_SIZE * self.share), 1000)
        whole = sample(self.files, self.share, self.scratch / "whole.jsonl")
        tenth = sample(self.files, self.share / 10, self.scratch / "tenth.jsonl")
        folder, model = next(self._outputs), self.scratch / "model.json"
        flags = ["--vocab-size", size, "--output"]
        ours = self.megatok("train-bpe", whole, *flags, folder)
        small = self.megatok("train-bpe", tenth, *flags, next(self._outputs))
        megabytes = sum(path.stat().st_size for path in whole) / 1e6
        work = f"train-bpe, {megabytes:.0f} MB to {size:,} ids"
        self.row(f"{work}: peak GB", ours.gigabytes, f"at most {MOST_GIGABYTES}", ours)
        self.row(
            f"{work}: time over a tenth's", ours.seconds / small.seconds, "at most 10", ours, small
        )
        speeds = {"megatok": megabytes / ours.seconds}
        for peer in peers:
            theirs = cost_of(__spec__.name, "peer", peer, size - 1, model, *whole)
            label = f"{work}: speed over {peer}'s, which takes {theirs.gigabytes:.1f} GB"
            limit = f"at least {LEAST_SPEED_OVER[peer]}"
            self.row(label, theirs.seconds / ours.seconds, limit, ours, theirs)
            speeds[peer] = megabytes / theirs.seconds
        note_speeds(self.files[0].parent, "training", speeds)
        if "tokenizers" in peers:
            merges = json.loads((folder / "tokenizer.json").read_bytes())["model"]["merges"]
            if merges != json.loads(model.read_bytes())["merges"]:
                raise SystemExit("The merges are not those of tokenizers.")

    def extend(self) -> None:
        new = max(int(NEW_TOKENS * self.share), 100)
        multilingual = self.files[1]
        share = 33e6 * self.share / multilingual.stat().st_size
        inputs = sample([multilingual], share, self.scratch / "multilingual.jsonl")
        flags = ["--vocab-size", 257 + new, "--output", next(self._outputs)]
        afresh = self.megatok("train-bpe", inputs, *flags)
        for label, name in BASES.items():
            flags = ["--tokenizer-model", self.scratch / name, "--output", next(self._outputs)]
            ours = self.megatok("extend", inputs, *flags, "--new-tokens", new)
            work = f"extend {label} by {new:,}: time over training that many"
            self.row(work, ours.seconds / afresh.seconds, "at most 2", ours, afresh)

    def compare(self) -> None:
        inputs = sample(self.files, self.share / 3, self.scratch / "third.jsonl")
        for label, name in BASES.items():
            ours = self.megatok("compare", inputs, self.scratch / name)
            flags = ["--tokenizer-model", self.scratch / name, "--output-dir", next(self._outputs)]
            writing = self.megatok("preprocess", inputs, *flags)
            work = f"compare {label}: speed over preprocess's"
            self.row(work, writing.seconds / ours.seconds, "at least 0.5", ours, writing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="what benchmarks/make_corpus.py wrote")
    parser.add_argument("--share", type=float, default=1, help="of the text and of the ids")
    works = ["train", "extend", "compare"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    peers = list(LEAST_SPEED_OVER)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    args = parser.parse_args()
    print("| Work | CPU seconds | Found | Limit |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.folder, Path(scratch), args.share)
        if "train" in args.only:
            bench.train(args.peers)
        if {"extend", "compare"} & set(args.only):
            cost_of(__spec__.name, "bases", scratch)  # here, their memory would count in each run
        if "extend" in args.only:
            bench.extend()
        if "compare" in args.only:
            bench.compare()
    sys.exit(0 if bench.within_limits else 1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["peer", peer, size, output, *paths]:
            train_with_peer(peer, int(size), Path(output), paths)
        case ["bases", folder]:
            save_bases(Path(folder))
        case _:
            main()
