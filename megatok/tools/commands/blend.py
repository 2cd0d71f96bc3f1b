"""`megatok blend`."""

import argparse
import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from megatok.builders.flags import add_tokenizer_args
from megatok.data.blends import blend_file
from megatok.data.store import indexed
from megatok.io.files import output_path, write_atomically
from megatok.io.urls import is_remote
from megatok.tools.flags.dataset import add_combining_flags, combining_options, optional_tokenizer
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import print_fields

_UNITS = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_MEGATRONS_URLS = ("s3://", "msc://")
_DESCRIPTORS_PER_PAIR = 12  # in a stock job with three splits and a cached index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "NAME=WEIGHT:DIR ...",
        "web=0.7:out/web code=0.3:out/code --tokens 300B --output blend.txt",
    )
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
    add_combining_flags(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    components = blend_file.plan_blend(
        args.sources,
        optional_tokenizer(args),
        **combining_options(args),
    )
    content = blend_file.data_args(components)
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
    prefixes = [pair.prefix for component in components for pair in component.pairs]
    rows += [("tokens", f"{trained:,.0f}"), ("use", _flags(args.output, prefixes))]
    print_fields(rows)
    if limits := list(_limits_of_stock_megatron(components, prefixes)):
        print("\n'megatok launch' reads each dataset whole. Without it, Megatron:")
        print("".join(f"- {limit}\n" for limit in limits), end="")


def _flags(file: Path, prefixes: list[str]) -> str:
    flags = ["--data-args-path", str(file)]
    if any(map(is_remote, prefixes)):
        cache = str(file.with_name(f"{file.stem}-cache"))
        flags += ["--data-cache-path", cache, "--object-storage-cache-path", cache]
        flags += ["--no-mmap-bin-files"]
    return shlex.join(flags)


def _limits_of_stock_megatron(
    components: list[blend_file.Component], prefixes: list[str]
) -> Iterator[str]:
    if any(is_remote(each) and not each.startswith(_MEGATRONS_URLS) for each in prefixes):
        yield "cannot read this file, since it knows only s3:// and msc:// URLs."
    if len(prefixes) > indexed.MAX_DATASETS:
        yield (
            f"cannot read this file, since it blends at most {indexed.MAX_DATASETS:,} pairs. "
            "Run 'megatok merge' on each dataset first."
        )
    elif len(prefixes) > len(components):
        if len(components) > 1:
            yield (
                "keeps within a tenth of each weight only over about "
                f"{blend_file.samples_to_hold(components):,} samples. If a step has fewer, "
                "run 'megatok merge' on each dataset first."
            )
        yield (
            f"splits and shuffles each of the {len(prefixes):,} parts by itself, and holds up to "
            f"{_DESCRIPTORS_PER_PAIR * len(prefixes):,} files open. Run 'megatok merge' first if "
            "you use --split, or if 'ulimit -n' is lower."
        )


def _count(text: str) -> float:
    unit = _UNITS.get(text[-1:].upper())
    try:
        if 0 < (count := float(text[:-1]) * unit if unit else float(text)) < math.inf:
            return count
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a count, such as 1.5e9 or 300B")
