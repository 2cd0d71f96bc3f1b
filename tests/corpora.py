"""Small corpora, and what Megatron makes of them."""

import json
import random
from functools import partial
from pathlib import Path

import pytest

from megatok.data import IndexedReader
from megatok.data.reading.options import Reading
from megatok.data.run import parts
from megatok.data.run.folders import planning

WORDS = ["the", "river", "bends;", "12,345", "boats\n\tМир", "猫", "🦊", "café", "don't", "x=y+1"]
WORDS += ['"quoted"', "back\\slash"]


def sentences(count, *, seed=0, words=30):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, words))) for _ in range(count)]


def jsonl(values, key="text"):
    return "".join(json.dumps({key: value}, ensure_ascii=False) + "\n" for value in values)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pair(prefix):
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def byte_texts(prefix):
    """The documents of a dataset that ByteLevelTokenizer made without eod."""
    reader = IndexedReader(prefix)
    documents = map(reader.document, range(len(reader.document_index) - 1))
    return [b"".join(bytes(row.tolist()) for row in rows).decode() for rows in documents]


def megatron_pair(folder, tok, values, *, append_eod):
    """What megatron-core's builder writes from `tok`'s own ids, by the rules of Megatron's tool."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{folder}/m.bin", dtype=DType.optimal_dtype(tok.vocab_size))
    for value in values:
        rows = map(tok.tokenize, value if isinstance(value, list) else [value])
        rows = [row for row in rows if row]
        if rows and append_eod:
            rows[-1].append(tok.eod)
        builder.add_document([each for row in rows for each in row], [len(row) for row in rows])
    builder.finalize(f"{folder}/m.idx")
    return pair(f"{folder}/m")


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a small corpus span many parts, and a part several batches."""
    monkeypatch.setattr(Reading, "of", partial(Reading.of, batch_bytes=700))
    for module in (parts, planning):
        monkeypatch.setattr(module, "default_part_bytes", lambda corpus_bytes: 4000)
