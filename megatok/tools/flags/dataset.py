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


def add_combining_flags(parser: argparse.ArgumentParser) -> None:
    add_mismatch_flag(parser)
    for flag, help in (
        ("--allow-repeats", "go on although documents count twice"),
        ("--allow-mixed-data", "go on although datasets differ in eod, BOS or sentence splitting"),
    ):
        parser.add_argument(flag, action="store_true", help=help)


def combining_options(args: argparse.Namespace) -> dict[str, bool]:
    names = ("allow_tokenizer_mismatch", "allow_repeats", "allow_mixed_data")
    return {name: getattr(args, name) for name in names}


def optional_tokenizer(args: argparse.Namespace) -> Tokenizer | None:
    named = args.tokenizer_type or args.tokenizer_model or args.vocab_file
    return build_tokenizer(args) if named else None
