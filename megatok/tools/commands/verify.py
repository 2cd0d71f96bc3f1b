"""`megatok verify`."""

import argparse

from megatok.builders.flags import add_tokenizer_args
from megatok.data.store.datasets import find_datasets
from megatok.data.store.verify import verify
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", help="a dataset's prefix, or a folder or glob of datasets")
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    datasets = find_datasets([args.prefix], apart=True)
    tokenizer = optional_tokenizer(args)
    for dataset in datasets:
        passed = verify(dataset, tokenizer, allow_tokenizer_mismatch=args.allow_tokenizer_mismatch)
        unchecked = "" if dataset.manifest else "; no manifest, so checksums and tokenizer are not"
        print(f"{printable(dataset.prefix)}: ok ({', '.join(passed)} checked{unchecked})")
