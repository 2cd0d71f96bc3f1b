"""Flags that the subcommands on finished datasets share."""

import argparse

from megatok.builders.build import build_tokenizer
from megatok.tokenizer.base import Tokenizer


def add_mismatch_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-tokenizer-mismatch",
        action="store_true",
        help="go on although a manifest names another tokenizer",
    )


def optional_tokenizer(args: argparse.Namespace) -> Tokenizer | None:
    named = args.tokenizer_type or args.tokenizer_model or args.vocab_file
    return build_tokenizer(args) if named else None
