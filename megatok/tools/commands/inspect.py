"""`megatok inspect`."""

import argparse
from dataclasses import asdict
from typing import Any

import numpy as np

from megatok.builders.flags import add_tokenizer_args
from megatok.data.store.datasets import Dataset, find_datasets
from megatok.data.store.indexed import IndexedReader
from megatok.data.store.manifest import check_fit
from megatok.data.store.statistics import statistics_of
from megatok.data.store.verify import check_structure
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.terminal import add_json_flag, print_fields, print_json

_SAMPLE_TOKENS, _BAR_WIDTH = 48, 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", help="a dataset's prefix; tokenizer flags decode its samples")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="documents to show")
    add_json_flag(parser)
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    dataset, *others = find_datasets([args.prefix], apart=True)
    if others:
        raise ConfigError(
            f"{args.prefix} names several datasets. Give one, such as {dataset.prefix}."
        )
    check_structure(dataset.sections)
    tokenizer, manifest = optional_tokenizer(args), dataset.manifest
    if tokenizer and manifest and not args.allow_tokenizer_mismatch:
        check_fit(manifest, tokenizer, dataset.prefix)
    report = _report(dataset, tokenizer, args.samples)
    print_json(report) if args.json else _print_report(report)


def _report(dataset: Dataset, tokenizer: Tokenizer | None, samples: int) -> dict[str, Any]:
    reader, manifest = IndexedReader(dataset.prefix), dataset.manifest
    known = tokenizer or (manifest.tokenizer if manifest else None)
    if manifest and manifest.content == "mask":
        known = tokenizer = None
    documents = len(reader.document_index) - 1
    found = statistics_of(
        reader, bos=known.bos if known else None, eod=known.eod if known else None
    )
    picks = np.linspace(0, documents - 1, max(min(samples, documents), 0), dtype=np.int64)
    return {
        "documents": documents,
        "sequences": len(reader),
        "tokens": len(reader.tokens),
        "dtype": reader.dtype.name,
        "tokenizer_type": manifest.tokenizer.tokenizer_type if manifest else None,
        "fingerprint": manifest.tokenizer.fingerprint if manifest else None,
        **asdict(found),
        "samples": [_sample(reader, number, tokenizer) for number in picks.tolist()],
    }


def _sample(reader: IndexedReader, number: int, tokenizer: Tokenizer | None) -> dict[str, Any]:
    sequences = reader.document(number)
    ids = [each for row in sequences[:_SAMPLE_TOKENS] for each in row[:_SAMPLE_TOKENS].tolist()]
    ids = ids[:_SAMPLE_TOKENS]
    text = tokenizer.detokenize(ids) if tokenizer else None
    return {"document": number, "tokens": sum(map(len, sequences)), "ids": ids, "text": text}


def _print_report(report: dict[str, Any]) -> None:
    histogram, samples = report.pop("histogram"), report.pop("samples")
    rows = [
        (name.replace("_", " "), f"{value:.1%}" if isinstance(value, float) else value)
        for name, value in report.items()
        if value is not None
    ]
    for least, count in histogram.items():
        bar = "#" * -(-count * _BAR_WIDTH // max(histogram.values()))
        rows.append((f"length {least}-{2 * least - 1}", f"{bar:<{_BAR_WIDTH}} {count:,}"))
    for sample in samples:
        shown = " ".join(map(str, sample["ids"])) if sample["text"] is None else sample["text"]
        is_cut = sample["tokens"] > len(sample["ids"])
        rows.append((f"document {sample['document']}", shown + " ..." * is_cut))
    print_fields(rows)
