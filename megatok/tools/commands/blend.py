"""`megatok blend`."""

import argparse
import math

from megatok.data.store.blend import data_args, plan_blend
from megatok.io.files import output_path, write_atomically
from megatok.tools.flags.dataset import add_mismatch_flag
from megatok.tools.terminal import print_fields

_UNITS = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="NAME=WEIGHT:DIR",
        help="DIR may also be a glob, a prefix or a URL",
    )
    parser.add_argument(
        "--tokens",
        type=_count,
        metavar="T",
        help="the tokens to train on, such as 300B, for the epochs (default: as many as there are)",
    )
    parser.add_argument(
        "--output",
        type=output_path,
        default="blend.txt",
        help="the file to write (default: blend.txt)",
    )
    add_mismatch_flag(parser)


def run(args: argparse.Namespace) -> None:
    components = plan_blend(args.sources, allow_tokenizer_mismatch=args.allow_tokenizer_mismatch)
    content = data_args(components)
    with write_atomically(args.output) as file:
        file.write(content.encode(errors="surrogateescape"))
    trained = args.tokens or sum(component.tokens for component in components)
    rows = [
        (
            component.name,
            f"{component.share:.1%}, {component.tokens:,} tokens in "
            f"{len(component.pairs)} part(s), {component.epochs(trained):,.2f} epochs",
        )
        for component in components
    ]
    print_fields([*rows, ("tokens", f"{trained:,.0f}"), ("use", f"--data-args-path {args.output}")])


def _count(text: str) -> float:
    unit = _UNITS.get(text[-1:].upper())
    try:
        if 0 < (count := float(text[:-1]) * unit if unit else float(text)) < math.inf:
            return count
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a count, such as 1.5e9 or 300B")
