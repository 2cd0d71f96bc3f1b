"""`megatok encode`."""

import argparse

from megatok.builders.build import build_tokenizer
from megatok.builders.flags import add_tokenizer_args
from megatok.tokenizer.base import Tokenizer
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_json, print_marked, read_standard_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser, "[TEXT | --conversation FILE]", "'Hello, world' --tokenizer-model my-tokenizer"
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("text", nargs="?", help="the text (default: standard input)")
    what.add_argument(
        "--conversation", metavar="FILE", help="show what is trained in a conversation"
    )
    add_json_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    tokenizer = build_tokenizer(args)
    if args.conversation:
        from megatok.tools.commands.show_conversation import show

        show(tokenizer, args.conversation, as_json=args.json)
        return
    text = read_standard_input("the text") if args.text is None else args.text
    ids = tokenizer.tokenize(text)
    tokens = token_texts(tokenizer, ids)
    if args.json:
        print_json({"ids": ids, "tokens": tokens, "offsets": tokenizer.offsets(ids, text)})
    else:
        print(" ".join(map(str, ids)))
        print_marked(tokens)


def token_texts(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token's text. A character that takes several tokens goes with the last of them."""
    stream = tokenizer.stream()
    return [stream.step(token_id) or tokenizer.control_names.get(token_id, "") for token_id in ids]
