"""`megatok merge`: the flags of Megatron's tools/merge_datasets.py."""

import argparse

from megatok.data.store.merge import merge
from megatok.tools.flags.dataset import add_mismatch_flag
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        nargs="+",
        required=True,
        help="folders, globs or prefixes; the prefix given to --shard runs finds all their parts",
    )
    parser.add_argument(
        "--output-prefix", required=True, metavar="P", help="writes P.bin and P.idx"
    )
    parser.add_argument("--multimodal", action="store_true", help="the inputs have sequence modes")
    add_mismatch_flag(parser)


def run(args: argparse.Namespace) -> None:
    with progress_display() as progress:
        parts, merged = merge(
            args.input,
            args.output_prefix,
            multimodal=args.multimodal,
            allow_tokenizer_mismatch=args.allow_tokenizer_mismatch,
            progress=progress,
        )
    print_fields(
        [
            ("files", f"{merged.prefix}.{{bin,idx{',json' if merged.manifest else ''}}}"),
            ("parts", len(parts)),
            ("documents", merged.sections.document_index.size - 1),
            ("tokens", merged.sections.tokens.size),
        ]
    )
