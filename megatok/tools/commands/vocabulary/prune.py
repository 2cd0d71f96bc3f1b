"""`megatok prune`: cut a vocabulary, and a model, down to what a corpus uses."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatok.builders.flags import add_tokenizer_args
from megatok.data.reading.listing import find_inputs
from megatok.data.run.job import ENGINES
from megatok.io.files import output_path, read_text, write_atomically
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.pruned import id_map
from megatok.tools.flags import conversation as conversation_flags
from megatok.tools.flags.corpus import add_corpus_args, corpus_inputs, corpus_options
from megatok.tools.flags.help import introduce
from megatok.tools.flags.model import load_model, save_model
from megatok.tools.flags.running import add_running_args, running_options
from megatok.tools.flags.vocabulary import base_tokenizer, check_empty
from megatok.tools.progress import progress_display
from megatok.tools.terminal import add_json_flag, print_fields, print_json
from megatok.vocabulary.pruning import check_limits, prune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "--input FILES --output DIR",
        "--model my-model --input data/web --target-size 16000 --output small",
    )
    group = parser.add_argument_group("pruning")
    add = group.add_argument
    add("--output", type=output_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--target-size", type=int, metavar="N", help="keep this many ids, the most frequent first")
    add("--min-count", type=int, metavar="N", help="keep the tokens that occur this often")
    add(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="TEXT",
        help="tokens to keep, or texts whose tokens to keep",
    )
    add("--keep-file", type=Path, metavar="FILE", help="more of those, one on each line")
    add("--model", metavar="NAME", help="a model's folder or Hub name: cut and save it too")
    add("--engine", choices=ENGINES, default="auto", help="auto takes a fast one known to agree")
    add_json_flag(parser)
    add_corpus_args(parser)
    add_running_args(parser)
    conversation_flags.add_flags(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    check_limits(args.target_size, args.min_count)
    check_empty(args.output)
    samples = conversation_flags.sample_format(args)
    files = find_inputs(corpus_inputs(args), input_format=args.input_format)
    base = base_tokenizer(args, args.model)
    keep = set(_kept_ids(args, base))
    model = None
    if args.model:
        model = load_model(args, base)
        keep |= _ids_in_configs(model, base)
    with progress_display() as progress:
        pruned = prune(
            base,
            files,
            target_size=args.target_size,
            min_count=args.min_count,
            keep=keep,
            samples=samples,
            engine=args.engine,
            progress=progress,
            **running_options(args),
            **corpus_options(args),
        )
    report: dict[str, Any] = {
        "vocab_size": {"before": base.vocab_size, "after": pruned.tokenizer.vocab_size},
        "coverage": pruned.coverage,
        "tokens": {"before": pruned.tokens_before, "after": pruned.tokens_after},
    }

    if model is not None:
        report["parameters"] = _prune_and_save(model, pruned.old_to_new, args)
    with write_atomically(args.output / id_map.FILE_NAME) as file:
        file.write(id_map.to_file(pruned.old_to_new))
    pruned.tokenizer.save_pretrained(args.output)
    if args.json:
        print_json(report)
    else:
        print_fields([*_rows(report), ("saved in", args.output)])


def _kept_ids(args: argparse.Namespace, base: Tokenizer) -> Iterator[int]:
    listed = read_text(args.keep_file).split("\n") if args.keep_file else []
    for text in filter(None, [*args.keep, *listed]):
        yield from base.tokenize(text)
        if (token_id := base.token_id(text)) is not None:
            yield token_id


def _ids_in_configs(model: Any, base: Tokenizer) -> set[int]:
    from megatok.model.config_ids import named_ids

    return named_ids(model) & base.inv_vocab.keys()


def _prune_and_save(model: Any, old_to_new: list[int], args: argparse.Namespace) -> dict[str, int]:
    from megatok.model.pruning import prune_model

    before = model.num_parameters()
    prune_model(model, old_to_new)
    save_model(model, args)
    return {"before": before, "after": model.num_parameters()}


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "vocabulary", _change(**report["vocab_size"])
    yield "coverage", f"{report['coverage']:.3%} of the corpus's tokens are kept"
    yield "corpus tokens", _change(**report["tokens"])
    if "parameters" in report:
        yield "parameters", _change(**report["parameters"])


def _change(before: int, after: int | None) -> str:
    if after is None:
        return f"{before:,} before; a pipe cannot be read again to count them after"
    return f"{before:,} -> {after:,} ({after / before - 1:+.2%})"
