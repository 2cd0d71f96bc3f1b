"""megatok beside its peers, on the corpora of make_corpus.py.

    python -m benchmarks.preprocess CORPUS_FOLDER [SECTION...] [--chart FILE]

Times are whole processes with 2 workers, less the time for three documents. Each is the median of
several runs, in which the commands take turns.
"""

import argparse
import gzip
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import WORKERS
from benchmarks.processes import Command, peak_megabytes, seconds
from megatok import build_tokenizer
from megatok.data import preprocess
from tests.vocabularies import OPTIONS

Tool = Callable[[Sequence[Path]], Command]
MEGATOK = [sys.executable, "-m", "megatok"]
FAMILIES = ["gpt2", "smollm2", "tekken", "llama3", "mistral", "bert", "bert-files", "t5", "xlmr"]
FAMILIES += ["t5-sentencepiece", "tekken-v1-core"]
VOCABULARY_FILES = {
    "gpt2": "tokenizer.json",
    "tekken": "ranks.tiktoken",
    "mistral": "tokenizer.model",
}

# Stands in for a slow disk: the writer takes a fifth of a second for each piece.
SLOW_WRITER = """
import sys, time, megatok, megatok.data
tokenizer = megatok.build_tokenizer({"tokenizer_model": sys.argv[1]})
megatok.data.preprocess(*sys.argv[2:], tokenizer, workers=2, progress=lambda _: time.sleep(0.2))
"""

# The CPU time of the main process alone, which more workers cannot share.
MAIN_PROCESS = """
import sys, time, megatok, megatok.data
tokenizer = megatok.build_tokenizer({"tokenizer_model": sys.argv[1]})
megatok.data.preprocess(sys.argv[3:], sys.argv[2], tokenizer, workers=2, append_eod=True)
print(time.process_time())
"""


class Timing(NamedTuple):
    start_up: float
    work: float
    megabytes: float

    @property
    def speed(self) -> float:
        return self.megabytes / self.work


class Bench:
    def __init__(self, corpus: Path, scratch: Path, repeats: int) -> None:
        self.scratch, self.output, self.repeats = scratch, scratch / "out", repeats
        self.corpus = [corpus / f"{name}.jsonl" for name in ("prose", "multi", "code")]
        self.three = self.write("three.jsonl", self.lines(1))
        self.sample = self.write("sample.jsonl", self.lines(1200))
        self.saved = cache(self._save)
        self.speeds: dict[str, float] = {}

    def lines(self, each: int | None = None) -> list[bytes]:
        found = []
        for path in self.corpus:
            with path.open("rb") as file:
                found += islice(file, each)
        return found

    def write(self, name: str, lines: Sequence[bytes]) -> Path:
        (self.scratch / name).write_bytes(b"".join(lines))
        return self.scratch / name

    def _save(self, name: str) -> Path:
        build_tokenizer(OPTIONS[name]).save_pretrained(self.scratch / name)
        return self.scratch / name

    def megatok(self, name: str, *flags: str) -> Tool:
        fixed = ["--tokenizer-model", self.saved(name), "--output-prefix", self.output / "o"]
        fixed += ["--workers", str(WORKERS), *flags, *["--append-eod"] * (name != "bert")]
        return lambda inputs: [*MEGATOK, "preprocess", *fixed, "--input", *inputs]

    def peer(self, tool: str, name: str) -> Tool:
        fixed = [tool, self.saved(name) / VOCABULARY_FILES[name], self.output]
        return lambda inputs: [sys.executable, "-m", "benchmarks.peers", *fixed, *inputs]

    def time(self, *runs: tuple[Tool, Sequence[Path]], repeats: int | None = None) -> list[Timing]:
        commands = [tool(each) for tool, inputs in runs for each in ([self.three], inputs)]
        rounds = [
            [seconds(command, self.output) for command in commands]
            for _ in range(repeats or self.repeats)
        ]
        medians = list(map(statistics.median, zip(*rounds, strict=True)))
        return [
            Timing(start_up, whole - start_up, sum(path.stat().st_size for path in inputs) / 1e6)
            for start_up, whole, (_, inputs) in zip(medians[::2], medians[1::2], runs, strict=True)
        ]

    def memory(self, command: Command) -> float:
        return peak_megabytes(command, self.output)

    def main_process_seconds(self, name: str, inputs: Sequence[Path]) -> float:
        command = [sys.executable, "-c", MAIN_PROCESS, self.saved(name), self.output / "o"]

        def cpu_seconds(paths: Sequence[Path]) -> float:
            return float(subprocess.check_output([*command, *paths]))

        return statistics.median(cpu_seconds(inputs) - cpu_seconds([self.three]) for _ in range(3))


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{c:,.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def peers(bench: Bench) -> None:
    row("vocabulary", "tool", "MB/s", "time / ceiling's", "start-up / ceiling's", "peak MB")
    for name in VOCABULARY_FILES:
        runs = {
            "ceiling": (bench.peer("ceiling", name), bench.corpus),
            "megatok": (bench.megatok(name), bench.corpus),
        }
        if name == "gpt2":
            runs["megatron"] = (bench.peer("megatron", name), bench.corpus)
            runs["datatrove"] = (bench.peer("datatrove", name), [bench.sample])
        timings = bench.time(*runs.values())
        for (label, (tool, inputs)), timing in zip(runs.items(), timings, strict=True):
            ratios = timings[0].speed / timing.speed, timing.start_up / timings[0].start_up
            row(name, label, timing.speed, *ratios, round(bench.memory(tool(inputs))))
            if name == "gpt2":
                bench.speeds[label] = timing.speed


def start_up(bench: Bench) -> None:
    row("from the original file", "seconds", "start-up / ceiling's")
    for name in ("tekken", "mistral"):
        options = OPTIONS[name]
        flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        runs = [bench.peer("ceiling", name), bench.megatok(name, *flags)]
        ceiling, ours = bench.time(*((tool, [bench.three]) for tool in runs))
        row(name, ours.start_up, ours.start_up / ceiling.start_up)


def families(bench: Bench) -> None:
    row("tokenizer", "engine", "MB/s", "reference MB/s", "times the reference")
    larger = bench.write("larger.jsonl", bench.lines(4000))
    for name in FAMILIES:
        slow, fast = bench.time(
            (bench.megatok(name, "--engine", "reference"), [bench.sample]),
            (bench.megatok(name), [larger]),
            repeats=3,
        )
        engine = json.loads((bench.output / "o_text_document.json").read_text())["engine"]
        row(name, engine, fast.speed, slow.speed, fast.speed / slow.speed)


def formats(bench: Bench) -> None:
    import pyarrow.parquet

    inputs: dict[str, list[Path]] = {"jsonl": bench.corpus, "zstd": [], "gzip": [], "parquet": []}
    for path in bench.corpus:
        content = path.read_bytes()
        inputs["zstd"].append(bench.write(f"{path.name}.zst", [pyarrow.compress(content, "zstd")]))
        inputs["gzip"].append(bench.write(f"{path.name}.gz", [gzip.compress(content, 3)]))
        inputs["parquet"].append(bench.scratch / f"{path.stem}.parquet")
        table = pyarrow.Table.from_pylist(list(map(json.loads, content.splitlines())))
        pyarrow.parquet.write_table(table, inputs["parquet"][-1], row_group_size=1000)
    tool = bench.megatok("tekken")
    timings = bench.time(*((tool, paths) for paths in inputs.values()), repeats=3)
    row("format", "MB/s of the JSON Lines", "time / plain", "peak MB", "main process's limit, MB/s")
    for (name, paths), timing in zip(inputs.items(), timings, strict=True):
        speed = timings[0].megabytes / timing.work
        limit = round(timings[0].megabytes / bench.main_process_seconds("tekken", paths))
        row(name, speed, timing.work / timings[0].work, round(bench.memory(tool(paths))), limit)


def scale(bench: Bench) -> None:
    draw, tool = random.Random(0), bench.megatok("gpt2")
    words = [word for line in bench.lines(200) for word in line.split() if word.isalpha()]
    short = [b'{"text":"%s"}\n' % b" ".join(draw.choices(words, k=8)) for _ in range(1_000_000)]
    to_letters = bytes.maketrans(b"0123456789", b"ghijklmnop")

    def novel(lines: int) -> list[bytes]:
        texts = (draw.randbytes(2000).hex(" ", 5).encode() for _ in range(lines))
        return [b'{"text":"%s"}\n' % text.translate(to_letters) for text in texts]

    million = bench.write("1m.jsonl", short)
    pairs = {
        "the corpus, once and 10 times": (bench.corpus, bench.corpus * 10),
        "1 and 10 million one-line documents": ([million], [bench.write("10m.jsonl", short * 10)]),
        "110 and 1,100 MB of never-repeated words": tuple(
            [bench.write(f"novel{lines}.jsonl", novel(lines))] for lines in (25_000, 250_000)
        ),
    }
    row("small and large", "time per byte, large / small", "peak MB, small", "large")
    for label, (small, large) in pairs.items():
        first, second = bench.time((tool, small), (tool, large), repeats=1)
        peaks = (round(bench.memory(tool(inputs))) for inputs in (small, large))
        row(label, first.speed / second.speed, *peaks)

    slow = [sys.executable, "-c", SLOW_WRITER, bench.saved("gpt2")]
    tiny = (bench.write("100k.jsonl", short[:100_000]), million)
    peaks = (round(bench.memory([*slow, path, bench.output / "o"])) for path in tiny)
    row("0.1 and 1 million tiny documents, slow writer", "", *peaks)

    part = bench.write("part.jsonl", short[:5000])
    (prefix,) = preprocess(part, bench.scratch / "part", build_tokenizer(OPTIONS["gpt2"])).prefixes
    merge = [*MEGATOK, "merge", "--output-prefix", bench.output / "o", "--input"]
    peaks = (round(bench.memory([*merge, *[prefix] * count])) for count in (20, 200))
    row("merging 20 and 200 shards of 5,000 documents", "", *peaks)


def draw_chart(speeds: dict[str, float], path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    labels = {
        "datatrove": "datatrove",
        "megatron": "Megatron's fast script, re-enacted",
        "ceiling": "gigatoken alone, nothing written",
        "megatok": "megatok",
    }
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "megatok"}
    figure, axes = pyplot.subplots(figsize=(7, 2.1), layout="constrained")
    colours = ["#2a6fdb" if name == "megatok" else "#aab2bd" for name in labels]
    bars = axes.barh(list(labels.values()), [speeds[name] for name in labels], color=colours)
    axes.bar_label(bars, fmt=" %.0f")
    axes.margins(x=0.1)  # room for the labels
    axes.set_xlabel("MB/s of JSON Lines, GPT-2, 2 cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    sections = {each.__name__: each for each in (peers, start_up, families, formats, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="the folder that make_corpus.py wrote")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)} (default: all)")
    parser.add_argument(
        "--repeats", type=int, default=7, help="runs of peers and start_up (default: 7)"
    )
    parser.add_argument("--chart", type=Path, help="draw the peers' speeds into this SVG file")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.corpus, Path(scratch), args.repeats)
        for name in args.sections or sections:
            print(f"\n## {name}\n")
            sections[name](bench)
    if args.chart:
        draw_chart(bench.speeds, args.chart)


if __name__ == "__main__":
    main()
