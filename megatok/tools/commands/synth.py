"""`megatok synth`: samples of the synthetic tasks, to read or as JSON Lines."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from megatok.checks import whole_number
from megatok.data.synthetic.batches import Batches
from megatok.data.synthetic.tasks import TASKS
from megatok.io.files import output_path, write_atomically
from megatok.tokenizer.symbolic import NULL, SymbolicTokenizer
from megatok.tools.terminal import print_fields, print_json

_POSITIONS_PER_BATCH = 1 << 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, default: int, help: str) -> None:
        help += " (default: %(default)s)"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=help)

    parser.add_argument("--task", required=True, choices=TASKS, help="the task to sample")
    number("--samples", 3, "how many samples")
    number("--min-length", 10, "the least length; for addition, in digits")
    number("--max-length", 20, "the greatest length")
    number("--num-vocab", 26, "the number of words, before the task adjusts it")
    number("--num-numbers", 5, "the number of number tokens, likewise")
    number("--seed", 0, "the same seed gives the same samples")
    parser.add_argument("--p", type=float, default=0.2, help="the chance of a number token")
    parser.add_argument(
        "--force-answer", action="store_true", help="give every decode-recall-last sample a label"
    )
    parser.add_argument("--output", metavar="FILE", help="write JSON Lines; - is standard output")
    parser.add_argument("--save-tokenizer", metavar="DIR", help="save the samples' tokenizer")


def run(args: argparse.Namespace) -> None:
    batches = _batches(args)
    symbols = batches.task.symbols
    samples = itertools.islice(_samples(batches), whole_number("--samples", args.samples))
    if args.save_tokenizer:
        symbols.save_pretrained(args.save_tokenizer)
    if args.output is None:
        print("\n\n".join(map(_columns, samples)))
    elif args.output == "-":
        for sample in samples:
            print_json(sample)
    else:
        with write_atomically(output_path(args.output)) as file:
            file.writelines(msgspec.json.encode(sample) + b"\n" for sample in samples)
        print_fields(
            [("samples", args.samples), ("vocabulary", len(symbols)), ("written to", args.output)]
        )


def _batches(args: argparse.Namespace) -> Batches:
    kind = TASKS[args.task]
    words = whole_number("--num-vocab", args.num_vocab, least=1)
    words, numbers = kind.forced_sizes(words, args.num_numbers)
    least = whole_number("--min-length", args.min_length, least=1)
    most = kind.forced_length(whole_number("--max-length", args.max_length, least=least))
    symbols = SymbolicTokenizer(
        num_vocab=words, num_numbers=numbers, first_number=kind.first_number
    )
    return Batches(
        task=kind(symbols, args.p, args.force_answer),
        split="eval",
        min_length=kind.forced_length(least),
        max_length=most,
        sequence_length=most + 2,
        batch_size=max(1, _POSITIONS_PER_BATCH // most),
        seed=args.seed,
    )


def _samples(batches: Batches) -> Iterator[dict[str, Any]]:
    spell = batches.task.symbols.inv_vocab.__getitem__
    for batch in map(batches.at, itertools.count()):
        for row, size in enumerate(batch["segment_ids"].sum(axis=1).tolist()):
            names = ("input_ids", "output_ids", "mask", "labels")
            ids = {name: batch[name][row, :size].tolist() for name in names}
            texts = {name: " ".join(map(spell, ids[f"{name}_ids"])) for name in ("input", "output")}
            yield texts | ids


def _columns(sample: dict[str, Any]) -> str:
    rows = [
        ["input", *sample["input"].replace(NULL, "_").split()],
        ["label", *sample["output"].replace(NULL, "_").split()],
        ["mask", *map(str, sample["mask"])],
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(" ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
