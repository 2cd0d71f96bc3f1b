"""`megatok train-bpe`: a new byte-level BPE tokenizer."""

import argparse
import re

from megatok.io.files import existing_path, output_path
from megatok.tools.flags.corpus import corpus_inputs
from megatok.tools.flags.running import add_running_args, running_options
from megatok.tools.flags.vocabulary import (
    add_pattern_flag,
    add_table_flag,
    add_text_args,
    check_empty,
    dropped,
    text_options,
)
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields
from megatok.vocabulary.training import train_bpe

_WEIGHTED = re.compile(r"([-+]?[\d.]*\d(?:e[-+]?\d+)?):(.+)", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    add = group.add_argument
    add("--output", type=output_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--vocab-size", type=int, required=True, metavar="N", help="all ids, special ones too")
    add(
        "--counts",
        nargs="+",
        action="extend",
        default=[],
        type=_weighted,
        metavar="[WEIGHT:]FILE",
        help="tables of count-words, in the place of --input; a weight multiplies the counts",
    )
    add_pattern_flag(group)
    add(
        "--add-special-tokens",
        nargs="+",
        action="extend",
        default=[],
        metavar="TOKEN",
        help="further special tokens, after <|endoftext|>",
    )
    add("--reserve", type=int, default=0, metavar="N", help="spare special tokens, to name later")
    add_table_flag(group)
    add_text_args(parser)
    add_running_args(parser)


def run(args: argparse.Namespace) -> None:
    check_empty(args.output)
    with progress_display() as progress:
        trained = train_bpe(
            corpus_inputs(args) if args.input or args.input_list else None,
            vocab_size=args.vocab_size,
            counts=args.counts,
            pattern=args.pattern,
            special_tokens=args.add_special_tokens,
            reserve=args.reserve,
            table_bytes=args.table_bytes,
            progress=progress,
            **running_options(args),
            **text_options(args),
        )
    tokenizer = trained.tokenizer
    tokenizer.save_pretrained(args.output)
    specials = len(tokenizer.special_ids)
    kinds = f"256 bytes, {tokenizer.vocab_size - 256 - specials:,} merges, {specials:,} special"
    print_fields(
        [
            ("vocabulary", f"{tokenizer.vocab_size:,} ids: {kinds}"),
            ("pattern", trained.pattern),
            ("distinct words", trained.distinct_words),
            dropped(trained.dropped_share),
            ("saved in", args.output),
        ]
    )


def _weighted(text: str) -> tuple[str, float]:
    found = _WEIGHTED.fullmatch(text)
    return (found[2], float(found[1])) if found and not existing_path(text) else (text, 1)
