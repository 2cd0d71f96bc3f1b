"""Give mutated files to the parsers that we wrote.

    python -m scripts.fuzz [TARGET ...] --seconds 120

Only a MegatokError may come out, quickly and in bounded memory. Where the standard library can
read the same file, the result must also be the same. A fault is printed with its case's number,
and the file is kept. The same seed gives the same cases.
"""

import argparse
import base64
import bz2
import codecs
import csv
import gzip
import io
import json
import logging
import lzma
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
from pyarrow import ipc

from megatok import MegatokError, build_tokenizer
from megatok.checks import has_surrogates, replace_surrogates
from megatok.data import IndexedReader, preprocess
from megatok.data.reading.conditions.parsing import parse_conditions
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches, shares_of
from megatok.tools.cli import main as run_command
from tests.inputs import good_texts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CASE_SECONDS, GROWTH_BYTES, DATA_BYTES = 5, 256 << 20, 6 << 30
TEXTS = ["one", "", 'a "quoted" \\ {brace}, [bracket]', "Мир\n猫 🦊", "x" * 90]
RECORDS = [{"id": [number, {"a": None}], "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
NUMBERS = [0, 1, -1, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**64, 10**30]
VALUES = [*NUMBERS, None, True, 0.5, 1e308, "", "\0", "..", "(", "x" * 5000, [], {}, [[]], [""]]
SPLINTERS = [bytes([sign]) for sign in b'"\\[]{},:\n\r \0\xff']
SPLINTERS += [codecs.BOM_UTF8, b"\\ud800", b"NaN", b"[" * 5000, b'{"a":' * 5000, b"9" * 5000]


class Seed(NamedTuple):
    """A good file, and what reads whatever is put in its place."""

    path: Path
    read: Callable[[], object]


def mutated(content: bytes, draw: random.Random) -> bytes:
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        # Headers matter most, so the start is drawn more often.
        start = draw.randint(0, min(len(content), draw.choice([64, len(content)])))
        part = content[start : start + draw.choice([1, 4, 8, 60, 600])]
        width = draw.choice([1, 4, 8])
        number = (draw.choice(NUMBERS) % 256**width).to_bytes(width, "little")
        dropped, put = draw.choice(
            [
                (1, draw.randbytes(1)),
                (width, number),
                (len(part), b""),
                (len(content), b""),
                (0, part),
                (draw.randint(0, 1), draw.choice(SPLINTERS)),
            ]
        )
        changed = with_another_value(content, draw) if draw.random() < 0.5 else None
        content = changed or content[:start] + put + content[start + dropped :]
    return content


def with_another_value(content: bytes, draw: random.Random) -> bytes | None:
    """Still valid JSON, which gets further than a flipped byte does."""
    try:
        root = [json.loads(content)]
        node, key = root, 0
        while isinstance(node[key], list | dict) and node[key] and draw.random() < 0.9:
            node = node[key]
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if node is not root and draw.random() < 0.15:
            del node[key]
        else:
            node[key] = draw.choice(VALUES)
        return json.dumps(root[0]).encode()
    except (ValueError, RecursionError):
        return None


def put(path: Path, content: str | bytes) -> Path:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def succeeds(*arguments: object) -> bool:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return run_command(list(map(str, arguments))) == 0


def dataset_seeds(folder: Path, *, suffix: str) -> Iterator[Seed]:
    flags = ["--tokenizer-type", "ByteLevelTokenizer"]
    tok, corpus = build_tokenizer({"tokenizer_type": flags[1]}), put(folder / "in.jsonl", LINES)

    def make(name: str) -> str:
        return preprocess(corpus, folder / name, tok, append_eod=True, workers=1).prefixes[0]

    def read(prefix: str) -> None:
        is_whole = succeeds("verify", prefix, *flags)
        succeeds("inspect", prefix)
        succeeds("inspect", prefix, *flags)
        blend = ["blend", f"a=1:{prefix}", f"b=1:{other}", "--output", folder / "blend.txt"]
        succeeds(*blend)
        succeeds(*blend, "--allow-repeats")
        merge = ["merge", "--input", prefix, other, "--output-prefix", folder / "merged"]
        if succeeds(*merge, "--allow-repeats"):
            assert not is_whole or succeeds("verify", folder / "merged")
        reader = IndexedReader(prefix)
        rows = [row for n in range(len(reader.document_index) - 1) for row in reader.document(n)]
        assert not is_whole or sum(map(len, rows)) == sum(map(len, reader)) == len(reader.tokens)

    other, ours, megatrons = make("other"), make("ours"), make("megatrons")
    Path(f"{megatrons}.json").unlink()
    for prefix in (ours, megatrons):
        assert succeeds("verify", prefix, *flags)
        if Path(prefix + suffix).exists():
            yield Seed(Path(prefix + suffix), partial(read, prefix))


def folder_seeds(folder: Path) -> Iterator[Seed]:
    """A dataset folder's plan and index, and the sources of its parts."""
    tok = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
    corpus, data = put(folder / "in.jsonl", LINES), folder / "data"
    preprocess(corpus, tokenizer=tok, output_dir=data, part_bytes=200, keep_fields="id", workers=1)

    def read() -> None:
        is_whole = succeeds("verify", data)
        succeeds("inspect", data, "--document", 3)
        succeeds("inspect", data, "--token", 20, "--json")
        reader = IndexedReader(data)
        sources = list(map(reader.source, range(len(reader.document_index) - 1)))
        texts = [tok.detokenize(ids) for ids in reader]
        assert not is_whole or texts == list(filter(None, TEXTS))
        assert not is_whole or [source and source.number for source in sources] == [1, 2, 3, 4, 5]

    def read_unfinished() -> None:
        index = (data / "index.json").rename(folder / "index")
        try:
            assert not succeeds("verify", data)
        finally:
            index.rename(data / "index.json")

    yield Seed(data / "plan.json", read_unfinished)
    for path in [data / "index.json", *sorted(data.glob("parts/*.sources"))]:
        yield Seed(path, read)


def texts_by_rule(records: list[Any]) -> list[str]:
    values = [record.get("text") for record in records if isinstance(record, dict)]
    groups = [value if isinstance(value, list) else [value] for value in values]
    good = [group for group in groups if all(isinstance(text, str) for text in group)]
    return [replace_surrogates(text) for group in good for text in group]


def parsed(content: bytes) -> Any:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def line_seeds(folder: Path) -> Iterator[Seed]:
    def read(path: Path) -> None:
        found, content = good_texts(path), path.read_bytes()
        assert good_texts(path, batch_bytes=17) == found
        assert good_texts(put(folder / "packed", gzip.compress(content)), batch_bytes=17) == found
        good_texts(path, batch_bytes=17, max_document_bytes=80)
        if content.startswith(b'{"'):  # else it may rightly be taken for another format
            # We take more than the standard library, such as a bad byte in an unread field.
            rest = iter(found)
            assert all(t in rest for t in texts_by_rule(list(map(parsed, content.splitlines()))))

    forms = [LINES.replace(b"\n", end) for end in (b"\n", b"\r\n", b"\r")]
    for number, content in enumerate([*forms, LINES.decode().encode("utf-16")]):
        path = put(folder / f"{number}.jsonl", content)
        yield Seed(path, partial(read, path))


def array_seeds(folder: Path) -> Iterator[Seed]:
    def read(path: Path) -> None:
        records = parsed(path.read_bytes())
        try:
            found = good_texts(path, batch_bytes=17)
        except MegatokError:
            assert not isinstance(records, list), "a valid array was refused"
            raise
        assert not isinstance(records, list) or found == texts_by_rule(records)
        good_texts(path, max_document_bytes=80)

    objects = "\n".join(json.dumps(record, indent=1) for record in RECORDS)
    for number, text in enumerate([json.dumps(RECORDS), json.dumps(RECORDS, indent=1), objects]):
        path = put(folder / f"{number}.json", text)
        yield Seed(path, partial(read, path))


def archive_seeds(folder: Path) -> Iterator[Seed]:
    def read(path: Path) -> None:
        # Each member has a checksum, so all that can pass is whole members.
        found = good_texts(path, batch_bytes=100)
        assert found == TEXTS * (len(found) // len(TEXTS))

    members = {
        "gz": gzip.compress(LINES, mtime=0),
        "xz": lzma.compress(LINES, preset=0),
        "bz2": bz2.compress(LINES),
        "zst": zstd.compress(LINES, options={zstd.CompressionParameter.checksum_flag: 1}),
    }
    for suffix, member in members.items():
        path = put(folder / f"in.jsonl.{suffix}", member * 2)
        yield Seed(path, partial(read, path))


def spreadsheet_seeds(folder: Path) -> Iterator[Seed]:
    def read(path: Path, separator: str, header: bytes) -> None:
        found, content = good_texts(path), path.read_bytes()
        assert good_texts(path, batch_bytes=17) == found
        good_texts(path, max_document_bytes=80)
        if content.startswith(header + b"0" + separator.encode() + b"o"):
            lines = io.StringIO(content.decode(errors="surrogateescape"), newline="")
            rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) == 2]
            good = [row for row in rows if any(row) and row[1] != "text"]
            rest = iter(found)
            assert all(text in rest for _, text in good if not has_surrogates(text))

    for name, separator in {"0.csv": ",", "1.csv": ";", "2.tsv": "\t"}.items():
        sheet = io.StringIO()
        csv.writer(sheet, delimiter=separator).writerows([("id", "text"), *enumerate(TEXTS)])
        path = put(folder / name, sheet.getvalue())
        yield Seed(path, partial(read, path, separator, f"id{separator}text\r\n".encode()))


def table_seeds(folder: Path) -> Iterator[Seed]:
    """Neither format has to carry a checksum, so a changed text may well pass."""

    def read(path: Path) -> None:
        assert good_texts(path, batch_bytes=17) == good_texts(path)
        reading = Reading(json_keys=(), on_bad_record="skip")
        list(read_batches(shares_of(find_inputs(path)), reading))

    columns = {"text": TEXTS, "kind": pyarrow.array(TEXTS).dictionary_encode()}
    table = pyarrow.table(columns | {"turns": [[{"role": text}] for text in TEXTS]})
    pyarrow.parquet.write_table(table, folder / "in.parquet", row_group_size=3)
    for name, new_writer in {"0.arrow": ipc.new_stream, "1.arrow": ipc.new_file}.items():
        with new_writer(folder / name, table.schema) as writer:
            writer.write_table(table, 3)
    for path in sorted(folder.iterdir()):
        yield Seed(path, partial(read, path))


def condition_seeds(folder: Path) -> Iterator[Seed]:
    corpus = put(folder / "in.jsonl", LINES)

    def read(path: Path) -> None:
        text = path.read_bytes().decode(errors="surrogateescape")
        for condition in parse_conditions(text):
            for value in VALUES:
                with suppress(MegatokError):
                    assert condition.holds(value) in (True, False, None)
        rest = iter(TEXTS)
        assert all(each in rest for each in good_texts(corpus, where=[text]))

    conditions = ["id.a==null and text != 'one'", 'text in (one, "a b", 1e3, true)', "n>=-0.5"]
    for number, text in enumerate(conditions):
        path = put(folder / str(number), text)
        yield Seed(path, partial(read, path))


def use_tokenizer(**options: Any) -> None:
    tok = build_tokenizer(options)
    ids = tok.tokenize("V1 #2" if tok.backend == "symbolic" else "1 2")
    tok.offsets(ids, tok.detokenize(ids))
    assert all(0 <= each < tok.vocab_size for each in ids)


def rank_files(folder: Path) -> dict[Path, dict[str, Any]]:
    """A tiny vocabulary in each format, with the options that it needs."""
    tokens = [*(bytes([code]) for code in range(256)), b" 2", b"ab", b"abc"]
    spelled = [base64.b64encode(token).decode() for token in tokens]
    entries = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(spelled)]
    names = enumerate(["<unk>", "<s>", "</s>"])
    tekken = {
        "config": {
            "pattern": r"\s?\S+|\s+",
            "default_vocab_size": len(tokens) + 8,
            "default_num_special_tokens": 8,
        },
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in names],
        "vocab": entries,
    }
    lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(spelled))
    kind = {"tokenizer_type": "TikTokenizer", "megatron_compat": "legacy"}
    given = kind | {"tiktoken_pattern": "v2", "tiktoken_num_special_tokens": 8}
    return {
        put(folder / "list.json", json.dumps(entries)): given | {"vocab_size": len(tokens) + 8},
        put(folder / "tekken.json", json.dumps(tekken)): kind,
        put(folder / "ranks.tiktoken", lines): given,
    }


def rank_seeds(folder: Path) -> Iterator[Seed]:
    for path, options in rank_files(folder).items():
        yield Seed(path, partial(use_tokenizer, tokenizer_model=path, **options))


def saved_seeds(folder: Path) -> Iterator[Seed]:
    path, ranks = next(iter(rank_files(folder).items()))
    ranks = ranks | {"tokenizer_model": path}
    motion = {"tokenizer_type": "MotionTokenizer", "base_tokenizer_type": "ByteLevelTokenizer"}
    kinds = [
        {"tokenizer_type": "ByteLevelTokenizer"},
        {"tokenizer_type": "NullTokenizer", "vocab_size": 10},
        {"tokenizer_type": "NullMultimodalTokenizer", "vocab_size": 10},
        {"tokenizer_type": "SymbolicTokenizer"},
        motion | {"motion_codebook_size": 4},
        ranks,
    ]
    for number, options in enumerate(kinds):
        saved = folder / str(number)
        build_tokenizer(options).save_pretrained(saved)
        yield Seed(saved / "megatok.json", partial(use_tokenizer, tokenizer_model=saved))


TARGETS: dict[str, Callable[[Path], Iterator[Seed]]] = {
    "idx": partial(dataset_seeds, suffix=".idx"),
    "manifest": partial(dataset_seeds, suffix=".json"),
    "folder": folder_seeds,
    "lines": line_seeds,
    "arrays": array_seeds,
    "archives": archive_seeds,
    "spreadsheets": spreadsheet_seeds,
    "tables": table_seeds,
    "conditions": condition_seeds,
    "saved": saved_seeds,
    "ranks": rank_seeds,
}


class TooSlow(BaseException):
    """Not an Exception, or the code under test would report it as a damaged file."""


@contextmanager
def within_limits() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TooSlow(f"over {CASE_SECONDS} s of CPU")

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    before = peak()
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        yield
    except MegatokError as error:
        if isinstance(error.__cause__ or error.__context__, MemoryError):
            raise MemoryError from error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if peak() - before > GROWTH_BYTES:
        raise MemoryError(f"the peak grew by {peak() - before:,} bytes")


def fuzz(target: str, *, seed: int, seconds: float, cases: int | None) -> int:
    """The number of different faults found."""
    faults: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        seeds = [(each, each.path.read_bytes()) for each in TARGETS[target](Path(folder))]
        for each, _ in seeds:
            each.read()  # or every case could end in the same early error
        deadline = time.process_time() + seconds
        for case in count():
            if case == cases or time.process_time() > deadline:
                break
            (path, read), good = seeds[case % len(seeds)]
            content = mutated(good, random.Random(f"{target} {seed} {case}"))
            path.write_bytes(content)
            try:
                with within_limits():
                    read()
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in Rust is no Exception either
                where = traceback.extract_tb(error.__traceback__)[-1]
                if (kind := f"{type(error)} {where.filename} {where.lineno}") not in faults:
                    faults.add(kind)
                    kept = put(Path(tempfile.mkdtemp(prefix="fuzz-"), path.name), content)
                    print(f"{target}, case {case}: {kept}\n{traceback.format_exc(-3)}")
            path.write_bytes(good)
    print(f"{target}: {case} cases, {len(faults)} faults", flush=True)
    return len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description="Give mutated files to megatok's parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=120, help="CPU time for each target")
    parser.add_argument("--cases", type=int, help="stop each target after so many")
    parser.add_argument("--seed", type=int, default=0, help="another gives other cases")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(TARGETS)}")
    logging.disable(logging.WARNING)
    if sys.platform == "linux":  # a parser that believes a header must not take the machine down
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_BYTES, DATA_BYTES))
    options = {"seed": args.seed, "seconds": args.seconds, "cases": args.cases}
    return int(sum(fuzz(target, **options) for target in args.targets or TARGETS) > 0)


if __name__ == "__main__":
    sys.exit(main())
