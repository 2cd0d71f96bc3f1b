"""`megatok trace`: the documents in a step of a Megatron job."""

import argparse
import re
import textwrap
from pathlib import Path
from typing import Any

from megatok.builders.flags import add_tokenizer_args
from megatok.checks import whole_number
from megatok.data.store.manifest import check_fit
from megatok.data.trace import SPLITS, JobSamples, TracedSample
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tools.commands import show_document as show
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.terminal import add_json_flag, print_json, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cache",
        type=Path,
        metavar="CACHE",
        help="the job's --data-cache-path; if jobs have shared it, a description file in it",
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
    parser.add_argument("--global-batch-size", type=int, metavar="N", help="goes with --iteration")
    parser.add_argument("--split", choices=SPLITS, default="train", help="(default: train)")
    add_json_flag(parser)
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    wanted, samples = _wanted(args), JobSamples(args.cache, split=args.split)
    if wanted.stop > len(samples):
        raise ConfigError(
            f"This asks for samples up to {wanted.stop - 1:,}, but the job had {len(samples):,}, "
            "counted from 0. Check the iteration and the global batch size."
        )
    tokenizer, checked = optional_tokenizer(args), set()
    for number in wanted:
        sample = samples[number]
        reader = sample.reader
        if tokenizer and not args.allow_tokenizer_mismatch and reader.prefix not in checked:
            checked.add(reader.prefix)
            if reader.manifest:
                check_fit(reader.manifest, tokenizer, reader.prefix)
        if args.json:
            print_json(_as_json(number, sample, tokenizer))
        else:
            _print(number, sample, tokenizer)


def _wanted(args: argparse.Namespace) -> range:
    if (args.iteration is None) != (args.global_batch_size is None):
        raise ConfigError("--iteration and --global-batch-size go together. Give both or neither.")
    if args.iteration is None:
        samples: range = args.samples
        return samples
    iteration = whole_number("--iteration", args.iteration, least=1)
    batch_size = whole_number("--global-batch-size", args.global_batch_size, least=1)
    return range((iteration - 1) * batch_size, iteration * batch_size)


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
    return {"sample": number, "dataset": sample.reader.prefix, "documents": documents}


def _print(number: int, sample: TracedSample, tokenizer: Tokenizer | None) -> None:
    print(printable(f"sample {number}: {sample.reader.prefix}"))
    for document, start, ids, mask in sample.excerpts:
        source = show.source_as_text(sample.reader.source(document))
        print(printable(f"  document {document}, tokens {start}-{start + len(ids) - 1}: {source}"))
        if mask is None:
            text = printable(show.text_of(tokenizer, ids.tolist()), keep_lines=True)
        else:
            text = show.marked(show.trained_runs(tokenizer, ids.tolist(), mask.tolist()))
        print(textwrap.indent(text, "    "))  # so that no text can pass for one of our lines
