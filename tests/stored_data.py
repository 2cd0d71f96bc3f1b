"""Datasets for the tests of reading them, and running a command on them in this process."""

import json
from pathlib import Path

import numpy as np
import pytest

from megatok import build_tokenizer
from megatok.data import ConversationSamples, preprocess
from megatok.tokenizer import SFTTokenizer
from megatok.tools.cli import main
from tests.corpora import write

BYTES = ["--tokenizer-type", "ByteLevelTokenizer"]
EOD = 256


@pytest.fixture
def run(capsys):
    """Gives what the command printed: its error if it `fails`. `run.warnings` is its stderr."""

    def run(*arguments, fails=False):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == fails, printed.err
        run.warnings = printed.err
        return printed.err if fails else printed.out

    return run


def write_records(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def encode(inputs, prefix=None, **options):
    """Preprocess with one id for each byte. Gives the name of the first dataset."""
    options = {"append_eod": "samples" not in options, "workers": 1, **options}
    tok = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
    if "samples" in options:
        tok = SFTTokenizer(tok, "identity")
    return preprocess(inputs, prefix, tok, **options).prefixes[0]


def encode_chats(corpus, exchanges, prefix=None, **options):
    """Each exchange is a question and its answer, which are joined with nothing between."""
    records = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
        for asked, said in exchanges
    ]
    if not corpus.exists():
        write_records(corpus, records)
    return encode(corpus, prefix, samples=ConversationSamples(), **options)


def by_megatron(prefix, documents, *, dtype=np.uint16, multimodal=False):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, multimodal=multimodal)
    for ids in documents:
        builder.add_document(ids, [len(ids)], [len(ids) % 2])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def overwrite(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


def rows(reader):
    return [row.tolist() for row in reader]
