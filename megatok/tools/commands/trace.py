"""`megatok trace`: the documents in a step of a Megatron job."""

import argparse
import re
import textwrap
from pathlib import Path
from typing import Any

from megatok.builders.flags import add_tokenizer_args
from megatok.checks import whole_number
from megatok.data.store.manifest import check_fit
from megatok.data.trace.runs import Found, find_runs, run_of_sample, samples_of_iteration
from megatok.data.trace.samples import SPLITS, RunSamples, TracedSample
from megatok.io.urls import without_secrets
from megatok.tokenizer.base import Tokenizer
from megatok.tools.commands import show_document as show
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "CACHE (--iteration I | --samples A:B)",
        "out/cache --iteration 3 --tokenizer-model my-tokenizer",
    )
    parser.add_argument(
        "cache",
        type=Path,
        metavar="CACHE",
        help="the job's --data-cache-path; if jobs have shared it, the file in it that trace names",
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "--iteration", type=int, metavar="I", help="a step, counted from 1 as in the job's log"
    )
    which.add_argument(
        "--samples",
        type=_sample_range,
        metavar="A:B",
        help="the samples from A up to but not including B, counted from 0; or one sample",
    )
    parser.add_argument(
        "--unrecorded",
        action="store_true",
        help="for a job that did not run under launch: trust that it had the default data loader "
        "and one phase, and that its data has not changed",
    )
    parser.add_argument(
        "--global-batch-size", type=int, metavar="N", help="for --iteration with --unrecorded"
    )
    parser.add_argument("--split", choices=SPLITS, default="train", help="(default: train)")
    add_json_flag(parser)
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    runs = find_runs(args.cache, args.split, unrecorded=args.unrecorded)
    tokenizer, checked = optional_tokenizer(args), set()
    opened: dict[Path, RunSamples] = {}
    for number in _wanted(args, runs):
        found = run_of_sample(runs, number)
        if found.file not in opened:
            opened[found.file] = RunSamples(found)
        sample = opened[found.file][number]
        reader = sample.reader
        if tokenizer and not args.allow_tokenizer_mismatch and reader.prefix not in checked:
            checked.add(reader.prefix)
            if reader.manifest:
                check_fit(reader.manifest, tokenizer, reader.prefix)
        if args.json:
            print_json(_as_json(number, sample, tokenizer))
        else:
            _print(number, sample, tokenizer)


def _wanted(args: argparse.Namespace, runs: list[Found]) -> range:
    if args.iteration is None:
        samples: range = args.samples
        return samples
    iteration, batch_size = whole_number("--iteration", args.iteration, least=1), None
    if args.global_batch_size is not None:
        batch_size = whole_number("--global-batch-size", args.global_batch_size, least=1)
    return samples_of_iteration(runs, iteration, batch_size)


def _sample_range(text: str) -> range:
    if found := re.fullmatch(r"(\d+)(?::(\d+))?", text):
        first = int(found[1])
        if samples := range(first, int(found[2] or first + 1)):
            return samples
    raise argparse.ArgumentTypeError(f"{text!r} is no range of samples, such as 4096:4608")


def _as_json(number: int, sample: TracedSample, tokenizer: Tokenizer | None) -> dict[str, Any]:
    documents = [
        {
            "document": document,
            "source": show.source_as_json(sample.reader.source(document)),
            "start": start,
            "ids": ids.tolist(),
            "mask": None if mask is None else mask.tolist(),
            "text": tokenizer.detokenize(ids.tolist()) if tokenizer else None,
        }
        for document, start, ids, mask in sample.excerpts
    ]
    dataset = without_secrets(sample.reader.prefix)
    return {"sample": number, "dataset": dataset, "documents": documents}


def _print(number: int, sample: TracedSample, tokenizer: Tokenizer | None) -> None:
    print(printable(f"sample {number}: {without_secrets(sample.reader.prefix)}"))
    for document, start, ids, mask in sample.excerpts:
        source = show.source_as_text(sample.reader.source(document))
        print(printable(f"  document {document}, tokens {start}-{start + len(ids) - 1}: {source}"))
        if mask is None:
            text = printable(show.text_of(tokenizer, ids.tolist()), keep_lines=True)
        else:
            text = show.marked(show.trained_runs(tokenizer, ids.tolist(), mask.tolist()))
        print(textwrap.indent(text, "    "))  # so that no text can pass for one of our lines
