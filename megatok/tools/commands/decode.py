"""`megatok decode`."""

import argparse
import re
import sys

from megatok.builders.build import build_tokenizer
from megatok.builders.flags import add_tokenizer_args
from megatok.errors import TokenizationError
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_json, printable, read_standard_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[ID ...]", "15496 995 --tokenizer-model my-tokenizer")
    parser.add_argument("ids", nargs="*", help="as 1 2 3 or [1, 2, 3] (default: standard input)")
    parser.add_argument("--skip-special-tokens", action="store_true", help="leave those out")
    add_json_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    tokenizer = build_tokenizer(args)
    words = re.findall(r"[^\s,\[\]]+", " ".join(args.ids) or read_standard_input("the ids"))
    try:
        ids = list(map(int, words))
    except ValueError as error:
        raise TokenizationError(f"Give ids as integers, such as 1 2 3: {error}.") from None
    text = tokenizer.detokenize(ids, skip_special_tokens=args.skip_special_tokens)
    if args.json:
        print_json({"text": text})
    else:
        print(printable(text, keep_lines=True) if sys.stdout.isatty() else text)
