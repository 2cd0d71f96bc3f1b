"""`megatok merge`: the flags of Megatron's tools/merge_datasets.py."""

import argparse

from megatok.data.store.merge import merge
from megatok.data.store.pairs import Pair
from megatok.tools.flags.dataset import add_combining_flags, combining_options
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        help="folders, globs or prefixes; the prefix given to --shard runs finds all their parts",
    )
    parser.add_argument(
        "--output-prefix",
        required=True,
        metavar="P",
        help="a path or URL; writes P.bin and P.idx, or P_ids.* and P_mask.* for data with masks",
    )
    parser.add_argument("--multimodal", action="store_true", help="the inputs have sequence modes")
    add_combining_flags(parser)


def run(args: argparse.Namespace) -> None:
    with progress_display() as progress:
        datasets, merged = merge(
            args.input,
            args.output_prefix,
            multimodal=args.multimodal,
            progress=progress,
            **combining_options(args),
        )
    written = [*merged.pairs, *(merged.masks or ())]
    print_fields(
        [
            *(("files", f"{pair.prefix}.{{{_suffixes(pair)}}}") for pair in written),
            ("parts", sum(len(dataset.pairs) for dataset in datasets)),
            ("documents", merged.documents),
            ("tokens", merged.tokens),
        ]
    )


def _suffixes(pair: Pair) -> str:
    return "bin,idx,json" if pair.manifest else "bin,idx"
