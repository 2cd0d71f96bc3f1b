"""Whole commands on web-shaped text: beside Megatron's fast script, and beside the engine alone.

    MEGATRON_LM=CHECKOUT python -m benchmarks.web CORPUS_FOLDER [SECTION...]

Times are CPU seconds of a command and its workers, less those of the same command on three
documents. What is compared takes turns, and each figure is the median of the turns. A ratio is
followed by its limit, and the exit status is 1 if any is missed.
"""

import argparse
import base64
import filecmp
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow.parquet

from benchmarks.chart import note_speeds
from benchmarks.preprocess import MANUALS_MEGABYTES, row
from benchmarks.processes import measure
from benchmarks.web_text import write_web_text
from tests.vocabularies import T5, tokenizer

VOCABULARIES = {"GPT-2": "openai-community/gpt2", "Llama 3": "HuggingFaceTB/SmolLM3-3B"}
GPT2 = VOCABULARIES["GPT-2"]
FEW = ["A few.", "A few.", "A few, 124."]  # the last is held out at 0.01: no side may be empty
WEB_BYTES = 650e6
MAX_OF_MEGATRONS_TIME, MAX_OF_MEGATRONS_START_UP = 0.5, 0.25
MAX_OVER_ENGINE, MAX_OVER_ENGINE_AND_PYARROW = 1.6, 1.3
MAX_FOR_SELECTION = 1.3


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    """Of its largest process."""


class Cost(NamedTuple):
    seconds: float
    start_up: float
    megabytes: float


Command = Callable[[Path], list[Any]]
"""For an input, the words of a command."""


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.corpus, self.share, self.turns = args.corpus, args.share, args.turns
        self.megatron_python, self.scratch = args.megatron_python, scratch
        self.output = scratch / "out"
        self.misses: list[str] = []
        self.few = {".jsonl": self.write("few.jsonl", FEW)}
        self.few[".parquet"] = scratch / "few.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"text": FEW}), self.few[".parquet"])

    def write(self, name: str, texts: Iterable[str]) -> Path:
        records = [{"text": text, "id": "a", "url": "b", "language_score": 1} for text in texts]
        (self.scratch / name).write_bytes(msgspec.json.Encoder().encode_lines(records))
        return self.scratch / name

    @cached_property
    def web(self) -> Path:
        """JSON Lines, with the same records beside it as Parquet."""
        path, size = self.scratch / "web.jsonl", WEB_BYTES * self.share
        write_web_text(self.corpus / "prose.jsonl", path, path.with_suffix(".parquet"), size)
        return path

    def megatok(self, vocabulary: str, *flags: Any, to: str = "--output-prefix") -> Command:
        program = [sys.executable, "-m", "megatok", "preprocess", to, self.output / "o"]
        command = _with_input([*program, *flags], vocabulary)
        self.run(command(self.few[".jsonl"]))  # the first run downloads, and fills the cache
        return command

    def run(self, words: Sequence[Any], **environment: str) -> Usage:
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                list(map(str, words)), stdout=log, stderr=log, env=os.environ | environment
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = status
            if status:
                log.seek(0)
                raise SystemExit(f"{words} failed:\n{log.read()}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)

    def cost(self, command: Command, source: Path, **environment: str) -> Cost:
        start_up = self.run(command(self.few[source.suffix]), **environment).seconds
        whole = self.run(command(source), **environment)
        return Cost(whole.seconds - start_up, start_up, whole.megabytes)

    def compare(self, what: str, turns: Sequence[tuple[float, float]], limit: float) -> None:
        ours, other = map(statistics.median, zip(*turns, strict=True))
        ratio = statistics.median(first / second for first, second in turns)
        row(what, ours, other, self.limited(what, ratio, limit))

    def limited(self, what: str, figure: float, limit: float) -> str:
        if not 0 < figure <= limit:  # below 0, a time is lost in the noise of the start-up
            self.misses.append(f"{what}: {figure:,.2f}, and its limit is {limit}")
        return f"{figure:,.2f} ({limit})"


def _with_input(program: list[Any], vocabulary: str) -> Command:
    tokenizer = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", vocabulary]
    return lambda source: [*program, *tokenizer, "--append-eod", "--input", source]


def memory(bench: Bench) -> None:
    """It runs first, since a process starts with the peak of the one that started it."""
    draw, new_letter = random.Random(0), "\u088f"
    blob = base64.b64encode(draw.randbytes(7_500_000)).decode()
    lines = "\n".join("".join(draw.choices("абвгдежзиклмнопрст", k=40)) for _ in range(125_000))
    row("one document of 10 MB", "CPU seconds", "largest process, MB", "outcome")
    for what, vocabulary, text in (
        ("base64, T5", T5, blob),
        ("base64 and a new letter, GPT-2", GPT2, blob + new_letter),
        ("Cyrillic lines and a new letter, GPT-2", GPT2, lines + new_letter),
    ):
        command = bench.megatok(vocabulary, "--on-bad-record", "skip")
        usage = bench.run(command(bench.write("unbroken.jsonl", [text, "Another."])))
        outcome = "refused" if any(bench.output.glob("*.skipped")) else "encoded"
        row(what, usage.seconds, bench.limited(what, usage.megabytes, MANUALS_MEGABYTES), outcome)


def megatron(bench: Bench) -> None:
    """Each tool uses all cores, as it does by default."""
    if not (checkout := os.environ.get("MEGATRON_LM")):
        print("Not measured: set MEGATRON_LM to a checkout that has preprocess_data_fast.py.")
        return
    script = [bench.megatron_python, Path(checkout, "tools", "preprocess_data_fast.py")]
    script += ["--use-gigatoken", "--output-prefix", bench.output / "o"]
    row("", "megatok", "Megatron's fast script", "ratio")
    for name, vocabulary in VOCABULARIES.items():
        ours, theirs = bench.megatok(vocabulary), _with_input(script, vocabulary)
        jobs, start_ups, written = [], [], bench.scratch / "megatok's"
        for _ in range(bench.turns):
            first = bench.cost(ours, bench.web)
            bench.output.rename(written)
            second = bench.cost(theirs, bench.web, PYTHONPATH=checkout)
            for file in ("o_text_document.bin", "o_text_document.idx"):
                if not filecmp.cmp(written / file, bench.output / file, shallow=False):
                    raise SystemExit(f"With {name}, the two wrote another {file}.")
            shutil.rmtree(written)
            jobs.append((first.seconds, second.seconds))
            start_ups.append((first.start_up, second.start_up))
        bench.compare(f"{name}, the same bytes", jobs, MAX_OF_MEGATRONS_TIME)
        bench.compare(f"{name}, start-up by Hub name", start_ups, MAX_OF_MEGATRONS_START_UP)
        row(f"{name}, MB of the largest process", round(first.megabytes), round(second.megabytes))
        if vocabulary == GPT2:
            seconds = [statistics.median(each) for each in zip(*jobs, strict=True)]
    speeds = [bench.web.stat().st_size / 1e6 / each for each in seconds]
    tools = ("megatok", "Megatron's fast script", "datatrove")
    by_tool = dict(zip(tools, [*speeds, _datatroves_speed(bench)], strict=True))
    print("\nGPT-2, MB per CPU second:", *(f"{tool} {each:.1f};" for tool, each in by_tool.items()))
    note_speeds(bench.corpus, "preprocessing", by_tool)


def _datatroves_speed(bench: Bench) -> float:
    """On the first 20 MB, since it is some hundred times slower."""
    with bench.web.open("rb") as file:
        (sample := bench.scratch / "sample.jsonl").write_bytes(b"".join(file.readlines(20_000_000)))
    tokenizer("gpt2").save_pretrained(saved := bench.scratch / "gpt2")
    cost = measure("datatrove", saved, [str(bench.few[".jsonl"])], [str(sample)], bench.output)
    return sample.stat().st_size / 1e6 / cost.cpu


def overhead(bench: Bench) -> None:
    """With one worker, since each worker has a cache to fill."""
    corpus, table = _mixed_corpus(bench), bench.web.with_suffix(".parquet")
    to_file = bench.megatok(GPT2, "--workers", 1)
    to_folder = bench.megatok(GPT2, "--workers", 1, to="--output-dir")
    files, folders, tables = [], [], []
    for _ in range(bench.turns):
        engine = _engine_seconds(_texts_in_lines(corpus))
        files.append((bench.cost(to_file, corpus).seconds, engine))
        folders.append((bench.cost(to_folder, corpus).seconds, engine))
        ready = (column.to_pylist() for column in _columns_in(table))
        libraries = _engine_seconds(ready) + _seconds(sum, map(len, _columns_in(table)))
        tables.append((bench.cost(to_folder, table).seconds, libraries))
    row("GPT-2", "megatok", "the libraries alone", "ratio")
    bench.compare("The corpus to one file, over the engine", files, MAX_OVER_ENGINE)
    bench.compare("The corpus to a folder, over the engine", folders, MAX_OVER_ENGINE)
    what = "Web text from Parquet, over the engine and pyarrow"
    bench.compare(what, tables, MAX_OVER_ENGINE_AND_PYARROW)


def selection(bench: Bench) -> None:
    """The condition takes out 1% of the records, so that the two jobs encode about as much."""
    flags = ["--where", "language_score>=0.01", "--keep-fields", "id", "url"]
    flags += ["--holdout", 0.01, "--holdout-output", bench.output / "held"]
    commands = [bench.megatok(GPT2, *each, to="--output-dir") for each in (flags, [])]
    turns = [[bench.cost(each, bench.web).seconds for each in commands] for _ in range(bench.turns)]
    row("GPT-2", "with", "without", "ratio")
    bench.compare("--where, --keep-fields and --holdout", turns, MAX_FOR_SELECTION)


def _mixed_corpus(bench: Bench) -> Path:
    """The first half of each of the corpus's files."""
    lines = []
    for name in ("prose", "multi", "code"):
        with (path := bench.corpus / f"{name}.jsonl").open("rb") as file:
            lines += file.readlines(int(path.stat().st_size * bench.share / 2))
    random.Random(0).shuffle(lines)
    with (mixed := bench.scratch / "mixed.jsonl").open("wb") as file:
        file.writelines(lines)
    return mixed


def _texts_in_lines(path: Path) -> Iterator[list[str]]:
    with path.open("rb") as file:
        while lines := list(islice(file, 1000)):
            yield [msgspec.json.decode(line)["text"] for line in lines]


def _columns_in(path: Path) -> Iterator[Any]:
    table = pyarrow.parquet.ParquetFile(path)
    for batch in table.iter_batches(1000, columns=["text"], use_threads=False):
        yield batch["text"]


def _engine_seconds(batches: Iterable[list[str]]) -> float:
    """On texts that are ready in memory as UTF-8."""
    import gigatoken
    from huggingface_hub import hf_hub_download

    engine = gigatoken.Tokenizer(hf_hub_download(GPT2, "tokenizer.json"))
    engine.encode_batch(["Its first batch imports a library."], parallel=False)
    ready = (list(map(str.encode, texts)) for texts in batches)
    return sum(_seconds(engine.encode_batch, texts, parallel=False) for texts in ready)


def _seconds(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    started = time.process_time()
    function(*arguments, **options)
    return time.process_time() - started


def main() -> None:
    sections = {each.__name__: each for each in (memory, megatron, overhead, selection)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("corpus", type=Path, help="the folder that make_corpus.py wrote")
    add("sections", nargs="*", help=f"of {', '.join(sections)} (default: all)")
    add("--share", type=float, default=1, help="of 650 MB of web text, and of half the corpus")
    add("--turns", type=int, default=3, help="take the median of so many (default: 3)")
    add("--megatron-python", default=".venv-megatron/bin/python", help="that runs its script")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for name in args.sections or sections:
            print(f"\n## {name}\n")
            sections[name](bench)
    if bench.misses:
        sys.exit("\n".join(bench.misses))


if __name__ == "__main__":
    main()
