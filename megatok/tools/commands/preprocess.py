"""`megatok preprocess`: the flags of Megatron's tools/preprocess_data.py, and more."""

import argparse
import logging
import signal
import sys
from collections.abc import Iterator

from megatok.builders.build import build_tokenizer
from megatok.builders.flags import add_tokenizer_args
from megatok.data.records.pretokenized import PretokenizedSamples
from megatok.data.run.job import ENGINES
from megatok.data.run.pipeline import preprocess
from megatok.data.run.summary import Summary
from megatok.data.store.manifest import Counts, Manifest
from megatok.errors import ConfigError
from megatok.tools.flags import conversation as conversation_flags
from megatok.tools.flags import motion as motion_flags
from megatok.tools.flags.corpus import add_corpus_args, corpus_inputs, corpus_options
from megatok.tools.flags.help import introduce
from megatok.tools.flags.running import add_running_args, add_shard_flag, byte_size
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields

logger = logging.getLogger("megatok")

_MOST_RUNS = """\
--input data/web --output-dir out/web --append-eod \\
      --tokenizer-model my-tokenizer

Most runs need only these four flags:

  --input            files, folders, globs or URLs; the text is in the field "text"
  --output-dir       a dataset folder, which can grow (--output-prefix writes one file)
  --append-eod       end each document with the end-of-document token
  --tokenizer-model  a tokenizer that megatok saved; for any other, add --tokenizer-type,
                     as in --tokenizer-type HuggingFaceTokenizer

After an interruption, or when new files have come, run the same command again.
@FILE stands for the flags in that file."""
_SAMPLE_FLAGS = (conversation_flags, motion_flags)
_PASSED_ON = """
    output_dir append_eod split_sentences keep_newlines lang keep_fields part_bytes follow_changes
    holdout holdout_output max_bad_fraction engine workers executor ray_address shard append
    prepend_bos
"""

Row = tuple[str, object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "--input FILES (--output-dir DIR | --output-prefix P)", _MOST_RUNS)
    add = parser.add_argument_group("output").add_argument
    add("--output-dir", metavar="DIR", help="a dataset folder: a path, or a URL such as s3://")
    add("--output-prefix", metavar="P", help="one file instead: P_KEY_document.{bin,idx,json}")
    add("--append-eod", action="store_true", help="end each document with the eod token")
    add("--prepend-bos", action="store_true", help="start each document with exactly one BOS")
    add(
        "--keep-fields",
        nargs="+",
        action="extend",
        default=[],
        metavar="FIELD",
        help="keep these with each document's file and line, for 'megatok inspect'",
    )
    add("--holdout", type=float, metavar="FRACTION", help="set aside this share of the records")
    add("--holdout-output", metavar="PATH", help="their folder or prefix, like the output's")
    add(
        "--max-bad-fraction",
        type=float,
        metavar="FRACTION",
        help="fail if --on-bad-record skip leaves out more than this share",
    )
    add(
        "--follow-changes",
        action="store_true",
        help="update a dataset folder although some of its inputs have changed or gone",
    )
    add(
        "--append",
        action="store_true",
        help="add the inputs to a dataset folder without naming its earlier ones",
    )
    add("--split-sentences", action="store_true", help="write a sequence per sentence, with NLTK")
    add("--keep-newlines", action="store_true", help="keep the whitespace between sentences")
    add("--lang", default="english", help="the language for splitting (default: english)")
    add(
        "--pretokenized",
        nargs="?",
        const="ids",
        choices=("ids", "masked"),
        help="read input_ids instead of text; masked also writes their labels or loss_mask",
    )
    add_corpus_args(parser)

    running = add_running_args(parser)
    add_shard_flag(running)
    add = running.add_argument
    add(
        "--part-bytes",
        type=byte_size,
        metavar="SIZE",
        help="the input for each part, such as 256M (default: by the corpus's size)",
    )
    add("--engine", choices=ENGINES, default="auto", help="auto takes a fast one known to agree")
    add("--log-interval", type=int, default=1000, metavar="N", help="fewest records per log line")

    add_tokenizer_args(parser)
    for flags in _SAMPLE_FLAGS:
        flags.add_flags(parser)

    add = parser.add_argument_group("accepted from Megatron's tool, without effect").add_argument
    add("--partitions", type=int, metavar="N", help="workers share any input as it is")
    add("--keep-sequential-samples", action="store_true", help="the order is always the input's")
    add("--find-optimal-num-workers", action="store_true", help="one per CPU is the default")
    add(
        "--workers-to-check",
        nargs="+",
        action="extend",
        metavar="N",
        help="goes with the flag above",
    )
    add("--max-documents", type=int, metavar="N", help="goes with the flag above")
    add("--performance-dir", metavar="DIR", help="goes with the flag above")


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    formats = [found for flags in _SAMPLE_FLAGS if (found := flags.sample_format(args))]
    if args.pretokenized:
        formats.append(PretokenizedSamples(masked=args.pretokenized == "masked"))
    if len(formats) > 1:
        raise ConfigError(
            "--conversations, --motion and --pretokenized read different records. Give only one."
        )
    if args.find_optimal_num_workers or args.max_documents:
        logger.warning("The search for a number of workers is ignored: the whole input is written.")
    if args.vocab_extra_ids:
        logger.warning("vocab_extra_ids is ignored in preprocessing, as it is by Megatron's tool.")
        args.vocab_extra_ids = 0
    inputs, tokenizer = corpus_inputs(args), build_tokenizer(args)
    with progress_display(args.log_interval) as progress:
        summary = preprocess(
            inputs,
            args.output_prefix,
            tokenizer,
            samples=formats[0] if formats else None,
            progress=progress,
            **corpus_options(args),
            **{name: getattr(args, name) for name in _PASSED_ON.split()},
        )
    if not summary.missing_parts:
        prefixes = [*summary.prefixes, *summary.held_out_prefixes]
        manifests = [*summary.manifests, *summary.held_out_manifests]
        for prefix, manifest in zip(prefixes, manifests, strict=True):
            if not manifest.counts.tokens:
                logger.warning("%a has no tokens, so Megatron cannot open it by itself.", prefix)
    print_fields([*_output_rows(summary), *_run_rows(summary)])


def _output_rows(summary: Summary) -> Iterator[Row]:
    # A shard of a folder may have had no part to make, and so no manifests.
    for prefix, manifest in zip(summary.prefixes, summary.manifests, strict=False):
        yield ("dataset", prefix) if summary.parts else ("files", f"{prefix}.{{bin,idx,json}}")
        if manifest.content != "mask":
            yield "documents", _outcomes(manifest.counts)
            yield "tokens", f"{manifest.counts.tokens:,} as {manifest.dtype}"
            yield from (("note", f"{what}: {count:,}") for what, count in manifest.notes.items())
    for prefix, manifest in zip(
        summary.held_out_prefixes, summary.held_out_manifests, strict=False
    ):
        if manifest.content != "mask":
            counts = manifest.counts
            yield "held out", f"{_outcomes(counts)}; {counts.tokens:,} tokens in {prefix}"
    if summary.skipped_file:
        yield "skipped", f"listed in {summary.skipped_file}"
    if summary.manifests:
        yield "eod", _use_of_eod(summary.manifests[0])


def _outcomes(counts: Counts) -> str:
    always = f"{counts.written:,} written, {counts.empty:,} empty, {counts.skipped:,} skipped"
    chosen = {"filtered": counts.filtered, "held out": counts.held_out}
    more = "".join(f", {count:,} {what}" for what, count in chosen.items() if count)
    return f"{always}{more}, of {counts.records:,} records" if more else always


def _use_of_eod(manifest: Manifest) -> str:
    if manifest.tokenizer.eod is None:
        return "none"
    if manifest.content != "text":
        return f"{manifest.tokenizer.eod}, where the format puts it"
    is_appended = manifest.policy and manifest.policy.append_eod
    return f"{manifest.tokenizer.eod}, {'after each document' if is_appended else 'not appended'}"


def _run_rows(summary: Summary) -> Iterator[Row]:
    if summary.parts:
        yield "parts", f"{summary.parts:,}, of which this run made {summary.made_parts:,}"
        if summary.missing_parts:
            yield "unfinished", f"other shards have {summary.missing_parts:,} part(s) to make"
    elif summary.resumed_records:
        yield "resumed", f"after {summary.resumed_records:,} records"
    yield "engine", f"{summary.engine}: {summary.engine_reason}"
    if summary.reference_share:
        yield "reference", summary.reference_share
    megabytes = summary.input_bytes / 1e6
    speed = f"{megabytes / summary.seconds:,.1f} MB/s"
    yield "speed", f"{speed} ({megabytes:,.1f} MB in {summary.seconds:,.1f} s)"
