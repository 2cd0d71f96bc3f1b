"""Each feature on a small and a large input, as a command and from Python.

python -m benchmarks.features CORPUS [NAME...]

Figures are CPU seconds, with the workers'. A command's include its start-up. Python's are those of
one call in a process that has its tokenizer and has made the same call on the small input before.
"""

import argparse
import io
import json
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from benchmarks.preprocess import row
from megatok import build_tokenizer, data, vocabulary
from tests.vocabularies import SMOLLM2, tokenizer

SIZES = {"small": 100_000, "large": 40_000_000}
SEPARATOR = "<|story|>"


class Feature(NamedTuple):
    command: list[Any] | None
    call: Callable[[], object] | None


def write_inputs(prose: Path, folder: Path, size: int, tok: Any, chat: Any) -> None:
    """The same texts in each form, and finished datasets of them."""
    with prose.open("rb") as file:
        texts = [json.loads(line)["text"] for line in file.readlines(size)]

    def write_lines(name: str, records: Any) -> None:
        (folder / name).write_text("".join(json.dumps(each) + "\n" for each in records))

    folder.mkdir()
    write_lines("texts.jsonl", ({"text": text, "id": n} for n, text in enumerate(texts)))
    write_lines("ids.jsonl", ({"input_ids": ids} for ids in tok.tokenize_batch(texts)))
    write_lines(
        "chats.jsonl", ({"prompt": text[:300], "completion": text[300:] + "."} for text in texts)
    )
    halves = ((text[:300], text[300 : len(text) // 2], text[len(text) // 2 :]) for text in texts)
    write_lines(
        "pairs.jsonl", ({"prompt": a, "chosen": b + ".", "rejected": c} for a, b, c in halves)
    )
    (folder / "stories.txt").write_text(f"\n{SEPARATOR}\n".join(texts))
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.csv.write_csv(table, folder / "texts.csv")
    pyarrow.parquet.write_table(table, folder / "texts.parquet", row_group_size=1000)
    with tarfile.open(folder / "texts.tar", "w") as archive:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(content := text.encode())
            archive.addfile(member, io.BytesIO(content))
    options = {"keep_fields": ["id"], "append_eod": True, "part_bytes": size // 8}
    data.preprocess(folder / "texts.jsonl", tokenizer=tok, output_dir=folder / "web", **options)
    short = data.ConversationSamples(max_length=4096)
    data.preprocess(
        folder / "chats.jsonl", tokenizer=chat, output_dir=folder / "sft", samples=short
    )


def features(
    folder: Path, out: Path, saved: dict[str, Path], tok: Any, chat: Any
) -> dict[str, Feature]:
    texts, web, sft = folder / "texts.jsonl", folder / "web", folder / "sft"
    named = ["--tokenizer-model", saved["text"]]

    def preprocess(file: str, *flags: Any, kind: str = "text", **options: Any) -> Feature:
        command = ["preprocess", "--input", folder / file, "--output-dir", out, *flags]
        with_tokenizer = {"tokenizer": chat if kind == "chat" else tok, "output_dir": out}
        call = partial(data.preprocess, folder / file, **with_tokenizer, **options)
        return Feature([*command, "--tokenizer-model", saved[kind]], call)

    def making(name: str, *flags: Any) -> list[Any]:
        return [name, "--input", texts, "--output", out, *flags]

    def read_at_random() -> None:
        reader = data.IndexedReader(web)
        for sequence in np.random.default_rng(0).permutation(len(reader)).tolist():
            reader[sequence].sum()

    def roll_out() -> None:
        with texts.open() as lines:
            turns = [json.loads(line)["text"][:2000] for line in lines][:400]
        rollout = chat.rollout([{"role": "user", "content": "Go on."}])
        for said, told in pairwise(turns):
            rollout.add_sampled([*chat.tokenize(said), chat.stop_ids[0]])
            rollout.add_messages([{"role": "user", "content": told}])

    takedown = "id not in (1, 2, 3)"
    return {
        "JSON Lines": preprocess("texts.jsonl"),
        "Parquet": preprocess("texts.parquet"),
        "CSV": preprocess("texts.csv"),
        "A tar archive": preprocess("texts.tar"),
        "--separator": preprocess("stories.txt", "--separator", SEPARATOR, separator=SEPARATOR),
        "--pretokenized": preprocess(
            "ids.jsonl", "--pretokenized", samples=data.PretokenizedSamples()
        ),
        "A subset of a dataset": preprocess("web", "--where", takedown, where=[takedown]),
        "--conversations": preprocess(
            "chats.jsonl", "--conversations", kind="chat", samples=data.ConversationSamples()
        ),
        "--preferences": preprocess(
            "pairs.jsonl",
            "--conversations",
            "--preferences",
            kind="chat",
            samples=data.PreferenceSamples(),
        ),
        "count-words": Feature(
            ["count-words", "--input", texts, "--output", out / "words.parquet"],
            partial(vocabulary.count_words, texts),
        ),
        "train-bpe": Feature(
            making("train-bpe", "--vocab-size", 2000),
            partial(vocabulary.train_bpe, texts, vocab_size=2000),
        ),
        "extend": Feature(
            making("extend", "--new-tokens", 200, *named),
            partial(vocabulary.extend, tok, texts, new_tokens=200),
        ),
        "compare": Feature(
            ["compare", saved["text"], "--input", texts],
            partial(vocabulary.compare, {"GPT-2": tok}, {"prose": texts}),
        ),
        "prune": Feature(
            making("prune", "--target-size", 2000, *named),
            partial(vocabulary.prune, tok, texts, target_size=2000),
        ),
        "train-characters": Feature(
            making("train-characters"), partial(vocabulary.train_characters, texts)
        ),
        "verify": Feature(["verify", web], None),
        "inspect": Feature(["inspect", web], None),
        "merge": Feature(["merge", "--input", web, "--output-prefix", out / "merged"], None),
        "blend": Feature(["blend", f"web=1:{web}", "--output", out / "blend.txt"], None),
        "clean": Feature(["clean", web], None),
        "IndexedReader, all at random": Feature(None, read_at_random),
        "PackedSFTDataset, an epoch": Feature(
            None, lambda: list(data.PackedSFTDataset(sft, chat, sequence_length=4096))
        ),
        "to_dataset": Feature(None, partial(data.to_dataset, sft, cache_dir=out)),
        "A rollout of up to 400 turns": Feature(None, roll_out),
    }


def cpu_seconds(call: Callable[[], object] | None, out: Path) -> float | str:
    def clock() -> float:
        workers = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + workers.ru_utime + workers.ru_stime

    if call is None:
        return ""
    shutil.rmtree(out, ignore_errors=True)
    started = clock()
    call()
    return clock() - started


def run_command(words: list[Any]) -> None:
    command = [sys.executable, "-m", "megatok", *map(str, words)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="the folder that make_corpus.py wrote")
    parser.add_argument("names", nargs="*", help="of features (default: all)")
    args = parser.parse_args()
    tok = tokenizer("gpt2")
    options = {"tokenizer_type": "SFTTokenizer", "sft_tokenizer_prompt_format": "default"}
    chat = build_tokenizer({**options, "tokenizer_model": SMOLLM2})
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        out, saved = scratch / "out", {"text": scratch / "gpt2", "chat": scratch / "smollm2"}
        tok.save_pretrained(saved["text"])
        chat.save_pretrained(saved["chat"])
        for size, count in SIZES.items():
            write_inputs(args.corpus / "prose.jsonl", scratch / size, count, tok, chat)
        small, large = (features(scratch / size, out, saved, tok, chat) for size in SIZES)
        row("Feature", "Command, 0.1 MB", "40 MB", "Python, 0.1 MB", "40 MB")
        for feature in args.names or small:
            both = small[feature], large[feature]
            cpu_seconds(small[feature].call, out)
            commands = [each.command and partial(run_command, each.command) for each in both]
            calls = [*commands, *(each.call for each in both)]
            row(feature, *(cpu_seconds(call, out) for call in calls))


if __name__ == "__main__":
    main()
