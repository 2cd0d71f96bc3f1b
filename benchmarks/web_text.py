"""Records with the shape of a web crawl, made from the paragraphs of make_corpus.py's prose.

A document has 3 KB on average and FineWeb's fields, and three in four hold typographic quotes.
Paragraphs recur, so an engine's cache of words fills early, as it does on a crawl of terabytes.
That makes the engine fast, and shows whatever else a job spends.
"""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet

_SHORTEST_PARAGRAPH = 120
_ROWS_IN_GROUP = 1000


def write_web_text(prose: Path, lines: Path, table: Path, size: float) -> None:
    """The same records as JSON Lines of about `size` bytes, and as Parquet."""
    records = _records(_paragraphs(prose))
    schema = pyarrow.Table.from_pylist([next(records)]).schema
    with lines.open("wb") as file, pyarrow.parquet.ParquetWriter(table, schema) as writer:
        while file.tell() < size:
            group = [next(records) for _ in range(_ROWS_IN_GROUP)]
            file.write(msgspec.json.Encoder().encode_lines(group))
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


def _paragraphs(prose: Path) -> list[str]:
    with prose.open("rb") as file:
        texts = (msgspec.json.decode(line)["text"] for line in file)
        blocks = (block for text in texts for block in text.split("\n\n"))
        return [" ".join(block.split()) for block in blocks if len(block) > _SHORTEST_PARAGRAPH]


def _records(paragraphs: list[str]) -> Iterator[dict[str, Any]]:
    draw = random.Random(0)
    for number in count():
        length = max(1, int(draw.lognormvariate(1.6, 0.9)))
        text = "\n".join(draw.choices(paragraphs, k=length))
        if draw.random() < 0.75:
            text = text.replace("'", "’").replace(" - ", " — ") + " “ok”"
        yield {
            "text": text,
            "id": f"<urn:uuid:{draw.getrandbits(128):032x}>",
            "dump": "CC-MAIN-2024-10",
            "url": f"https://example.org/{number}",
            "date": "2024-02-21T00:00:00Z",
            "language": "en",
            "language_score": draw.random(),
            "token_count": len(text) // 4,
        }
