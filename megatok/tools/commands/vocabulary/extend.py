"""`megatok extend`: more tokens for a BPE vocabulary, learned from a corpus."""

import argparse
from collections.abc import Iterator
from typing import Any

from megatok.builders.flags import add_tokenizer_args
from megatok.io.files import output_path
from megatok.tokenizer.base import Tokenizer
from megatok.tools.flags.corpus import corpus_inputs
from megatok.tools.flags.help import introduce
from megatok.tools.flags.model import load_model, save_model
from megatok.tools.flags.running import add_running_args, byte_size, running_options
from megatok.tools.flags.vocabulary import (
    add_table_flag,
    add_text_args,
    base_tokenizer,
    check_empty,
    dropped,
    text_options,
)
from megatok.tools.progress import progress_display
from megatok.tools.terminal import add_json_flag, print_fields, print_json
from megatok.vocabulary.extending import Extended, extend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "--input FILES --new-tokens N --output DIR",
        "--model my-model --input ru --scripts Cyrillic --new-tokens 8000 --output grown",
    )
    group = parser.add_argument_group("extending")
    add = group.add_argument
    add("--output", type=output_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--new-tokens", type=int, required=True, metavar="N", help="how many tokens to learn")
    add(
        "--scripts",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="only tokens of these scripts, such as Cyrillic Han, so that other text keeps its ids",
    )
    add("--model", metavar="NAME", help="a model's folder or Hub name: grow and save it too")
    add(
        "--score-bytes",
        type=byte_size,
        default=20_000,
        metavar="SIZE",
        help="how much held-out text to score the model on, before and after (default: 20000)",
    )
    add_table_flag(group)
    add_json_flag(parser)
    add_text_args(parser)
    add_running_args(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    check_empty(args.output)
    inputs = corpus_inputs(args)
    base = base_tokenizer(args, args.model)
    model = load_model(args, base) if args.model else None
    with progress_display() as progress:
        extended = extend(
            base,
            inputs,
            new_tokens=args.new_tokens,
            scripts=args.scripts,
            table_bytes=args.table_bytes,
            progress=progress,
            **running_options(args),
            **text_options(args),
        )
    report: dict[str, Any] = {
        "vocab_size": {"before": base.vocab_size, "after": extended.tokenizer.vocab_size},
        "held_out_bytes": sum(len(text.encode()) for text in extended.held_out),
        "bytes_per_token": {
            "before": extended.bytes_per_token_before,
            "after": extended.bytes_per_token_after,
        },
        "dropped_share": extended.dropped_share,
    }
    if model is not None:
        report |= _grow_and_save(model, base, extended, args)
    extended.tokenizer.save_pretrained(args.output)
    if args.json:
        print_json(report)
    else:
        print_fields([*_rows(report), ("saved in", args.output)])


def _grow_and_save(
    model: Any, base: Tokenizer, extended: Extended, args: argparse.Namespace
) -> dict[str, Any]:
    from megatok.model import bits_per_byte, grow_embeddings  # they need torch
    from megatok.model.scoring import is_causal

    texts = _first_bytes(extended.held_out, args.score_bytes) if is_causal(model) else []

    def measure(tokenizer: Tokenizer) -> tuple[int, float | None]:
        return model.num_parameters(), bits_per_byte(model, tokenizer, texts) if texts else None

    parameters_before, bits_before = measure(base)
    grow_embeddings(model, extended.tokenizer, known=base.vocab_size, pad=False)
    parameters_after, bits_after = measure(extended.tokenizer)
    save_model(model, args)
    return {
        "parameters": {"before": parameters_before, "after": parameters_after},
        "scored_bytes": sum(len(text.encode()) for text in texts),
        "bits_per_byte": {"before": bits_before, "after": bits_after},
    }


def _first_bytes(texts: list[str], size: int) -> list[str]:
    taken = []
    for text in texts:
        if part := text.encode()[:size].decode(errors="ignore"):
            taken.append(part)
        size = max(size - len(text.encode()), 0)
    return taken


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "vocabulary", "{before:,} -> {after:,}".format(**report["vocab_size"])
    if report["bytes_per_token"]["before"] is None:
        yield "bytes per token", "not measured: the corpus is too small to hold any of it out"
    else:
        change = "{before:.2f} -> {after:.2f}".format(**report["bytes_per_token"])
        yield "bytes per token", f"{change} on {report['held_out_bytes']:,} held-out bytes"
    if "parameters" in report:
        yield "parameters", "{before:,} -> {after:,}".format(**report["parameters"])
        if report["scored_bytes"]:
            change = "{before:.2f} -> {after:.2f}".format(**report["bits_per_byte"])
            yield "bits per byte", f"{change} on {report['scored_bytes']:,} held-out bytes"
        else:
            yield (
                "bits per byte",
                "not measured: that takes a causal model, held-out text and --score-bytes",
            )
    yield dropped(report["dropped_share"])
