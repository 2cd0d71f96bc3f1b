"""`megatok compare`: how well some tokenizers serve some sources of text."""

import argparse
import re
from collections import defaultdict
from dataclasses import asdict
from itertools import groupby

from megatok.data.run.job import ENGINES
from megatok.errors import ConfigError
from megatok.io.files import existing_path
from megatok.io.urls import without_secrets
from megatok.tokenizer.base import Tokenizer
from megatok.tools.commands.encode import token_texts
from megatok.tools.flags.corpus import corpus_inputs
from megatok.tools.flags.running import add_running_args, running_options
from megatok.tools.flags.vocabulary import add_text_args, text_options
from megatok.tools.progress import progress_display
from megatok.tools.terminal import add_json_flag, print_json, print_marked, printable
from megatok.vocabulary.comparing import Measures, compare, loaded

_NAMED = re.compile(r"([^/=:]+)=(.+)")
_BAR_WIDTH = 16
_HEADER = [
    "tokenizer",
    "tokens",
    "bytes/token",
    "",
    "tokens/word",
    "in use",
    "unknown",
    "bytes",
    "changed",
]
_LEFT_ALIGNED = (0, 3)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TOKENIZER ... (--input [NAME=]PATH ... | --text TEXT) [options]"
    parser.epilog = "Each input is a source of its own. Inputs with the same NAME are one source."
    parser.add_argument("tokenizers", nargs="+", metavar="TOKENIZER", help="a folder or Hub name")
    parser.add_argument("--text", help="show how each splits this text")
    add_json_flag(parser)
    add_text_args(parser)
    add_running_args(parser).add_argument(
        "--engine", choices=ENGINES, default="auto", help="auto takes a fast one known to agree"
    )


def run(args: argparse.Namespace) -> None:
    has_inputs = args.input or args.input_list
    if args.text is None and not has_inputs:
        raise ConfigError("There is nothing to compare them on. Add --input or --text.")
    sources = _sources(corpus_inputs(args)) if has_inputs else {}
    tokenizers = loaded({without_secrets(name): name for name in args.tokenizers})
    with progress_display() as progress:
        options = {"progress": progress, **running_options(args), **text_options(args)}
        found = compare(tokenizers, sources, engine=args.engine, **options) if sources else []
    if args.json:
        for measures in found:
            words = _worst_words(measures, tokenizers[measures.tokenizer])
            print_json(asdict(measures) | {"worst_words": words})
    else:
        for _, rows in groupby(found, key=lambda measures: measures.source):
            _show_source(list(rows))
    if args.text is not None:
        _show_text(args.text, tokenizers, as_json=args.json)


def _sources(inputs: list[str]) -> dict[str, list[str]]:
    sources = defaultdict(list)
    for given in inputs:
        # A folder such as lang=ru is a path.
        named = not existing_path(given.partition("/")[0]) and _NAMED.fullmatch(given)
        name, path = named.groups() if named else (without_secrets(given), given)
        sources[name].append(path)
    return sources


def _show_source(rows: list[Measures]) -> None:
    first = rows[0]
    sizes = f"{first.documents:,} documents, {first.bytes:,} bytes, {first.words:,} words"
    print(f"{printable(first.source)}: {sizes}")
    longest = max(row.bytes_per_token for row in rows)
    table = [_HEADER, *(_cells(row, longest) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        padded = (
            cell.ljust(width) if column in _LEFT_ALIGNED else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        print("", *padded, sep="  ")
    if any(row.worst_words for row in rows):
        print("  frequent words that split worst, and their tokens")
    for row in rows:
        if row.worst_words:
            words = (f"{word.strip()} {len(ids)}" for word, ids in row.worst_words.items())
            print(f"  {printable(row.tokenizer):<{widths[0]}}  {printable(', '.join(words))}")
    print()


def _cells(row: Measures, longest: float) -> list[str]:
    tokens = max(row.tokens, 1)
    return [
        printable(row.tokenizer),
        f"{row.tokens:,}",
        f"{row.bytes_per_token:.2f}",
        "#" * round(_BAR_WIDTH * row.bytes_per_token / longest),
        f"{row.tokens_per_word:.2f}",
        f"{row.vocabulary_in_use:.1%}",
        f"{row.unknown_tokens / tokens:.2%}",
        f"{row.byte_tokens / tokens:.2%}",
        f"{row.documents_changed:,}",
    ]


def _worst_words(measures: Measures, tokenizer: Tokenizer) -> dict[str, list[str]]:
    return {word: token_texts(tokenizer, ids) for word, ids in measures.worst_words.items()}


def _show_text(text: str, tokenizers: dict[str, Tokenizer], *, as_json: bool) -> None:
    width = max(len(printable(name)) for name in tokenizers)
    for name, tokenizer in tokenizers.items():
        ids = tokenizer.tokenize(text, bos=False, eos=False)
        pieces = token_texts(tokenizer, ids)
        if as_json:
            print_json({"tokenizer": name, "tokens": len(ids), "ids": ids, "pieces": pieces})
        else:
            print(f"{printable(name):<{width}}  {len(ids):>4}  ", end="")
            print_marked(pieces)
