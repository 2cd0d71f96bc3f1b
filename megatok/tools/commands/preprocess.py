"""`megatok preprocess`: the flags of Megatron's tools/preprocess_data.py, and more."""

import argparse
import logging
import re
import signal
import sys

from megatok.builders.build import build_tokenizer
from megatok.builders.flags import add_tokenizer_args
from megatok.data.run.pipeline import ENGINES, EXECUTORS, Summary, preprocess
from megatok.errors import ConfigError
from megatok.tools.flags import conversation as conversation_flags
from megatok.tools.flags import motion as motion_flags
from megatok.tools.flags.corpus import add_corpus_args, corpus_options
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields

logger = logging.getLogger("megatok")

_SAMPLE_FLAGS = (conversation_flags, motion_flags)
_PASSED_ON = (
    "append_eod split_sentences keep_newlines lang engine workers executor ray_address shard"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_args(parser)
    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", required=True, metavar="P", help="writes P_KEY_document.{bin,idx,json}")
    add("--append-eod", action="store_true", help="end each document with the eod token")
    add("--split-sentences", action="store_true", help="write a sequence per sentence, with NLTK")
    add("--keep-newlines", action="store_true", help="keep the whitespace between sentences")
    add("--lang", default="english", help="the language for splitting (default: english)")

    add = parser.add_argument_group("running (none of these changes the bytes)").add_argument
    add("--workers", type=int, metavar="N", help="local processes (default: the available CPUs)")
    add("--engine", choices=ENGINES, default="auto", help="auto takes a fast one known to agree")
    add("--executor", choices=EXECUTORS, default="local", help="where the work runs")
    add("--ray-address", metavar="ADDRESS", help="the Ray cluster's head, or auto")
    add("--shard", type=_shard, metavar="I/N", help="do only part I, from 0, of N; see merge")
    add("--log-interval", type=int, default=1000, metavar="N", help="fewest records per log line")

    add = parser.add_argument_group("accepted from Megatron's tool, without effect").add_argument
    add("--partitions", type=int, metavar="N", help="workers share any input as it is")
    add("--keep-sequential-samples", action="store_true", help="the order is always the input's")
    add("--find-optimal-num-workers", action="store_true", help="one per CPU is the default")
    add("--workers-to-check", nargs="+", metavar="N", help="goes with the flag above")
    add("--max-documents", type=int, metavar="N", help="goes with the flag above")
    add("--performance-dir", metavar="DIR", help="goes with the flag above")

    for flags in _SAMPLE_FLAGS:
        flags.add_flags(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    formats = [found for flags in _SAMPLE_FLAGS if (found := flags.sample_format(args))]
    if len(formats) > 1:
        raise ConfigError("--conversations and --motion read different records. Give only one.")
    if formats and getattr(formats[0], "append_eod", False):
        args.append_eod = False  # the format appends it, and decides whether it is trained
    if args.find_optimal_num_workers or args.max_documents:
        logger.warning("The search for a number of workers is ignored: the whole input is written.")
    if args.vocab_extra_ids:
        logger.warning("vocab_extra_ids is ignored in preprocessing, as it is by Megatron's tool.")
        args.vocab_extra_ids = 0
    tokenizer = build_tokenizer(args)
    with progress_display(args.log_interval) as progress:
        summary = preprocess(
            args.input,
            args.output_prefix,
            tokenizer,
            samples=formats[0] if formats else None,
            progress=progress,
            **corpus_options(args),
            **{name: getattr(args, name) for name in _PASSED_ON.split()},
        )
    _print_summary(summary)


def _shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N, such as 0/8")
    return int(found[1]), int(found[2])


def _print_summary(summary: Summary) -> None:
    rows: list[tuple[str, object]] = []
    for prefix, manifest in zip(summary.prefixes, summary.manifests, strict=True):
        rows.append(("files", f"{prefix}.{{bin,idx,json}}"))
        counts = manifest.counts
        if not counts.tokens:
            logger.warning("%a has no tokens, and Megatron cannot open such a dataset.", prefix)
        if manifest.content != "mask":
            outcomes = f"{counts.empty:,} empty, {counts.skipped:,} skipped"
            rows.append(("documents", f"{counts.written:,} written, {outcomes}"))
            rows.append(("tokens", f"{counts.tokens:,} as {manifest.dtype}"))
            rows += [("note", f"{what}: {count:,}") for what, count in manifest.notes.items()]
    if summary.skipped_file:
        rows.append(("skipped", f"listed in {summary.skipped_file}"))
    if summary.resumed_records:
        rows.append(("resumed", f"after {summary.resumed_records:,} records"))
    first, megabytes = summary.manifests[0], summary.input_bytes / 1e6
    use = "after each document" if first.policy and first.policy.append_eod else "not appended"
    if first.content != "text":
        use = "where the format puts it"
    speed = f"{megabytes / summary.seconds:,.1f} MB/s"
    rows += [
        ("eod", "none" if first.tokenizer.eod is None else f"{first.tokenizer.eod}, {use}"),
        ("engine", f"{summary.engine}: {summary.engine_reason}"),
        ("speed", f"{speed} ({megabytes:,.1f} MB in {summary.seconds:,.1f} s)"),
    ]
    print_fields(rows)
