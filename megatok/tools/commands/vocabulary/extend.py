"""`megatok extend`: more tokens for a BPE vocabulary, learned from a corpus."""

import argparse
from collections.abc import Iterator
from typing import Any

from megatok.builders.flags import add_tokenizer_args
from megatok.io.files import output_path
from megatok.tools.flags.corpus import add_corpus_args, corpus_inputs, corpus_options
from megatok.tools.flags.running import add_running_args, running_options
from megatok.tools.flags.vocabulary import add_table_flag, base_tokenizer, check_empty, dropped
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields, print_json
from megatok.vocabulary.extending import extend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("extending")
    add = group.add_argument
    add("--output", type=output_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--new-tokens", type=int, required=True, metavar="N", help="how many tokens to learn")
    add(
        "--scripts",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="only tokens of these scripts, such as Cyrillic Han, so that other text keeps its ids",
    )
    add_table_flag(group)
    add("--json", action="store_true", help="print the report as JSON")
    add_corpus_args(parser)
    add_running_args(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    check_empty(args.output)
    inputs = corpus_inputs(args)
    base = base_tokenizer(args)
    with progress_display() as progress:
        extended = extend(
            base,
            inputs,
            new_tokens=args.new_tokens,
            scripts=args.scripts,
            table_bytes=args.table_bytes,
            progress=progress,
            **running_options(args),
            **corpus_options(args),
        )
    report: dict[str, Any] = {
        "vocab_size": {"before": base.vocab_size, "after": extended.tokenizer.vocab_size},
        "held_out_bytes": sum(len(text.encode()) for text in extended.held_out),
        "bytes_per_token": {
            "before": extended.bytes_per_token_before,
            "after": extended.bytes_per_token_after,
        },
        "dropped_share": extended.dropped_share,
    }
    extended.tokenizer.save_pretrained(args.output)
    if args.json:
        print_json(report)
    else:
        print_fields([*_rows(report), ("saved in", args.output)])


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "vocabulary", "{before:,} -> {after:,}".format(**report["vocab_size"])
    if report["bytes_per_token"]["before"] is None:
        yield "bytes per token", "not measured: the corpus is too small to hold any of it out"
    else:
        change = "{before:.2f} -> {after:.2f}".format(**report["bytes_per_token"])
        yield "bytes per token", f"{change} on {report['held_out_bytes']:,} held-out bytes"
    yield dropped(report["dropped_share"])
