"""Write a small corpus as it might reach you: gzip and xz archives, and a Parquet file.

python examples/sample_corpus.py FOLDER
"""

import gzip
import json
import lzma
import sys
from itertools import permutations
from pathlib import Path

import pyarrow
import pyarrow.parquet


def main(folder: Path) -> None:
    lines = Path(__file__).with_name("corpus.jsonl").read_text("utf-8").splitlines()
    paragraphs = [json.loads(line)["text"] for line in lines]
    records = [
        {"url": f"https://example.org/{number}", "text": "\n\n".join(pair)}
        for number, pair in enumerate(permutations(paragraphs, 2))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, open_archive, share in (
        ("crawl.jsonl.gz", gzip.open, records[0::3]),
        ("news.jsonl.xz", lzma.open, records[1::3]),
    ):
        with open_archive(folder / name, "wt", encoding="utf-8") as archive:
            archive.writelines(json.dumps(record) + "\n" for record in share)
    # Sources seldom agree on names: this one calls its text "content".
    table = pyarrow.Table.from_pylist(records[2::3]).rename_columns(["url", "content"])
    pyarrow.parquet.write_table(table, folder / "books.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
