"""Formats, executors and sizes of input, on the corpora of make_corpus.py.

    python -m benchmarks.preprocess CORPUS_FOLDER [SECTION...]

Each run is a new process with 2 workers, less its own time for three documents. A figure that has
a limit is followed by it, and the exit status is 1 if any is over its limit.
"""

import argparse
import gzip
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet

from benchmarks import peers as tools
from benchmarks.processes import Cost, measure, median_of
from megatok.data.store.datasets import open_dataset
from tests.families import byte_level_families

# Each one's name in the tests' table of families.
VOCABULARIES = {"GPT-2": "GPT-2", "Llama 3": "Llama 3, JSON"}
FILES = 48
MAX_MAIN_PERCENT = {"megatok_folder": 2, "megatok_file": 10}
MAX_WORKER_MEGABYTES = 700
MANUALS_MEGABYTES = 1000  # what the manual says to allow for a worker, whatever the text
MAX_GROWTH = 1.5


def _as_parquet(content: bytes) -> bytes:
    table = pyarrow.Table.from_pylist(list(map(json.loads, content.splitlines())))
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, row_group_size=1000)
    return bytes(sink.getvalue())


FORMATS: dict[str, Callable[[bytes], bytes]] = {
    "jsonl": bytes,
    "jsonl.gz": lambda content: gzip.compress(content, 3),
    "jsonl.zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "parquet": _as_parquet,
}


class Bench:
    def __init__(self, corpus: Path, scratch: Path, share: float, repeats: int) -> None:
        self.corpus, self.scratch, self.share, self.repeats = corpus, scratch, share, repeats
        self.saved, self.files = cache(self._save), cache(self._write_files)
        self.misses: list[str] = []

    @cached_property
    def lines(self) -> list[bytes]:
        """The first `share` of each of the corpus's files, mixed."""
        lines = []
        for name in ("prose", "multi", "code"):
            with (path := self.corpus / f"{name}.jsonl").open("rb") as file:
                lines += file.readlines(int(path.stat().st_size * self.share))
        random.Random(0).shuffle(lines)
        return lines

    @cached_property
    def megabytes(self) -> float:
        return sum(map(len, self.lines)) / 1e6

    def write(self, name: str, content: Iterable[bytes]) -> str:
        path = self.scratch / name
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.writelines(content)
        return str(path)

    def _write_files(self, suffix: str) -> list[str]:
        contents = (b"".join(self.lines[number::FILES]) for number in range(FILES))
        packed = map(FORMATS[suffix], contents)
        return [self.write(f"{suffix}/{n}.{suffix}", [each]) for n, each in enumerate(packed)]

    def _save(self, vocabulary: str) -> Path:
        byte_level_families()[VOCABULARIES[vocabulary]]().save_pretrained(self.scratch / vocabulary)
        return self.scratch / vocabulary

    def cost(self, *arguments: Any, **options: Any) -> Cost:
        return median_of(self.once(*arguments, **options) for _ in range(self.repeats))

    def once(
        self,
        tool: str,
        inputs: list[str],
        vocabulary: str = "GPT-2",
        few: list[str] | None = None,
        **options: Any,
    ) -> Cost:
        if few is None:
            suffix = next((each for each in FORMATS if inputs[0].endswith(each)), "jsonl")
            few = [self.write(f"few.{suffix}", [FORMATS[suffix](b'{"text": "A few."}\n' * 3)])]
        return measure(tool, self.saved(vocabulary), few, inputs, self.scratch / "out", **options)

    def limited(self, what: str, figure: float, limit: float) -> str:
        if figure > limit:
            self.misses.append(f"{what} is {figure:,.2f}, and its limit is {limit}")
        return f"{figure:,.{0 if limit > 100 else 2}f} ({limit})"


def megabytes_in(files: Sequence[str]) -> float:
    return sum(Path(file).stat().st_size for file in files) / 1e6


def row(*cells: object) -> None:
    shown = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def formats(bench: Bench) -> None:
    row(
        "48 files of",
        "output",
        "MB/s of JSON Lines",
        "main process, % of CPU",
        "largest worker, MB",
    )
    for suffix in FORMATS:
        for tool, label in (("megatok_folder", "a folder"), ("megatok_file", "one file")):
            cost, what = bench.cost(tool, bench.files(suffix)), f"from {suffix} to {label}"
            percent = 100 * cost.main_cpu / cost.cpu
            row(
                suffix,
                label,
                bench.megabytes / cost.wall,
                bench.limited(f"The main process's share {what}", percent, MAX_MAIN_PERCENT[tool]),
                bench.limited(f"A worker's MB {what}", cost.worker_megabytes, MAX_WORKER_MEGABYTES),
            )


def cluster(bench: Bench) -> None:
    """Ray's workers are not children of its driver, so only wall time counts them."""
    files = bench.files("jsonl.zst")
    local = bench.cost("megatok_folder", files, "Llama 3")
    tokens = open_dataset(str(bench.scratch / "out")).tokens
    ray = bench.cost("megatok_folder", files, "Llama 3", executor="ray")
    row("zstd to a folder, Llama 3", "MB/s of JSON Lines", "main process, CPU seconds for each GB")
    for label, cost in (("local", local), ("Ray", ray)):
        row(label, bench.megabytes / cost.wall, cost.main_cpu / bench.megabytes * 1e3)
    terabytes = 15e12 / tokens * bench.megabytes / 1e6
    core_hours = local.cpu / bench.megabytes * terabytes * 1e6 / 3600
    print(
        f"\nAt these rates, 15 trillion tokens are {terabytes:.0f} TB of JSON Lines and take "
        f"{core_hours:,.0f} core hours: {core_hours / 64 / 64 * 60:.0f} minutes on 64 nodes of 64 "
        f"cores, if storage could read {terabytes * megabytes_in(files) / bench.megabytes:.0f} TB "
        "of zstd and write 60 TB in that time."
    )


def scale(bench: Bench) -> None:
    draw = random.Random(0)
    words = [word for line in bench.lines[:600] for word in line.split() if word.isalpha()]
    short = [b'{"text":"%s"}\n' % b" ".join(draw.choices(words, k=8)) for _ in range(300_000)]
    to_letters = bytes.maketrans(b"0123456789", b"ghijklmnop")

    def novel(lines: int) -> Iterable[bytes]:
        texts = (draw.randbytes(2000).hex(" ", 5).encode() for _ in range(lines))
        return (b'{"text":"%s"}\n' % text.translate(to_letters) for text in texts)

    def small_files(count: int) -> list[str]:
        return [
            bench.write(f"{count}/{n}.jsonl", short[n * 15 : n * 15 + 15]) for n in range(count)
        ]

    def compare(label: str, small: list[str], large: list[str]) -> None:
        first, second = (bench.cost("megatok_folder", files) for files in (small, large))
        slowing = second.cpu / megabytes_in(large) / (first.cpu / megabytes_in(small))
        growth = second.megabytes / first.megabytes
        row(
            label,
            second.wall,
            bench.limited(f"The time per byte for {label}", slowing, MAX_GROWTH),
            bench.limited(f"The growth in memory for {label}", growth, MAX_GROWTH),
        )

    row("small and large", "seconds, large", "CPU time per byte, large / small", "memory, likewise")
    compare("the corpus, once and 10 times", bench.files("jsonl"), bench.files("jsonl") * 10)
    compare("2,000 and 20,000 small files", small_files(2000), small_files(20_000))
    documents = ([bench.write(f"{times}.jsonl", short * times)] for times in (1, 10))
    compare("0.3 and 3 million one-line documents", *documents)
    unseen = bench.cost("megatok_folder", [bench.write("novel.jsonl", novel(80_000))])
    peak = bench.limited("A worker's MB on new words", unseen.worker_megabytes, MANUALS_MEGABYTES)
    print(f"\nOn 350 MB of never-repeated words, the largest worker takes {peak} MB.")

    tools.megatok_file(str(bench.saved("GPT-2")), [bench.write("5k", short[:5000])], bench.scratch)
    shard = [f"{bench.scratch}/o_text_document"]
    peaks = [bench.cost("megatok_merge", shard * count, few=shard).megabytes for count in (20, 200)]
    print("Merging 20 and 200 shards takes {:.0f} and {:.0f} MB.".format(*peaks))


def main() -> None:
    sections = {each.__name__: each for each in (formats, cluster, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("corpus", type=Path, help="the folder that make_corpus.py wrote")
    add("sections", nargs="*", help=f"of {', '.join(sections)} (default: all)")
    add("--share", type=float, default=0.5, help="how much of the corpus to use (default: 0.5)")
    add("--repeats", type=int, default=3, help="take the median of so many runs (default: 3)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.corpus, Path(scratch), args.share, args.repeats)
        print(f"{bench.megabytes:,.0f} MB of JSON Lines")
        for name in args.sections or sections:
            print(f"\n## {name}\n")
            sections[name](bench)
    if bench.misses:
        sys.exit("\n".join(bench.misses))


if __name__ == "__main__":
    main()
