"""`megatok train-characters`: a character vocabulary from a corpus."""

import argparse
from typing import get_args

from megatok.tokenizer.character.counts import Order
from megatok.tools.flags.corpus import corpus_inputs
from megatok.tools.flags.running import add_running_args, running_options
from megatok.tools.flags.vocabulary import add_text_args, text_options
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields
from megatok.vocabulary.characters import train_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_args(parser)
    add_running_args(parser)
    group = parser.add_argument_group("vocabulary")
    group.add_argument("--output", required=True, metavar="DIR", help="the folder to save it in")
    group.add_argument(
        "--min-count", type=int, default=1, metavar="N", help="leave out rarer characters"
    )
    group.add_argument(
        "--max-size", type=int, metavar="N", help="the most ids, special and byte tokens included"
    )
    group.add_argument(
        "--byte-fallback",
        action="store_true",
        help="add 256 byte tokens, so that no character becomes [UNK]",
    )
    group.add_argument(
        "--order",
        choices=get_args(Order),
        default="appearance",
        help="number the characters by first appearance (the default) or by code point",
    )
    group.add_argument(
        "--special-tokens-in-text",
        choices=["parse", "literal"],
        default="parse",
        help="whether text that spells [EOS] or the like gets its id (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    with progress_display() as progress:
        tokenizer = train_characters(
            corpus_inputs(args),
            min_count=args.min_count,
            max_size=args.max_size,
            order=args.order,
            byte_fallback=args.byte_fallback,
            parse_special=args.special_tokens_in_text == "parse",
            progress=progress,
            **running_options(args),
            **text_options(args),
        )
    tokenizer.save_pretrained(args.output)

    counts = tokenizer.character_counts
    left_out = [count for each, count in counts.items() if each not in tokenizer.vocab]
    total, fate = sum(counts.values()), "bytes" if args.byte_fallback else "[UNK]"
    print_fields(
        [
            ("characters read", total),
            ("distinct", len(counts)),
            ("kept", len(counts) - len(left_out)),
            (f"left to {fate}", f"{sum(left_out):,} ({sum(left_out) / total:.4%} of the text)"),
            ("vocabulary", tokenizer.vocab_size),
            ("saved in", args.output),
        ]
    )
