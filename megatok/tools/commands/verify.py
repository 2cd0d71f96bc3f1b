"""`megatok verify`."""

import argparse

from megatok.builders.flags import add_tokenizer_args
from megatok.data.store.checks.verify import verify
from megatok.data.store.datasets import find_datasets
from megatok.io.urls import without_secrets
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "DATA", "out/web --tokenizer-model my-tokenizer")
    parser.add_argument(
        "prefix",
        metavar="DATA",
        help="a dataset's prefix or folder, or a folder or glob of datasets",
    )
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    datasets = find_datasets([args.prefix], lone_shards=True, unlike=True)
    tokenizer = optional_tokenizer(args)
    for dataset in datasets:
        passed = verify(dataset, tokenizer, allow_tokenizer_mismatch=args.allow_tokenizer_mismatch)
        unchecked = "" if dataset.manifest else "; no manifest, so checksums and tokenizer are not"
        parts = f"{len(dataset.pairs):,} parts; " if len(dataset.pairs) > 1 else ""
        name = printable(without_secrets(dataset.name))
        print(f"{name}: ok ({parts}{', '.join(passed)} checked{unchecked})")
