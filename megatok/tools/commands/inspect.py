"""`megatok inspect`: a whole dataset in figures, or one document with its source."""

import argparse
import math
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.builders.flags import add_tokenizer_args
from megatok.checks import whole_number
from megatok.data.rows.packing import pack
from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import check_fit
from megatok.data.store.reader import IndexedReader
from megatok.data.store.statistics import statistics_of, trained_in
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tools.commands import show_document as show
from megatok.tools.flags.dataset import add_mismatch_flag, optional_tokenizer
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_fields, print_json, printable

_BAR_WIDTH = 40
_SHOWN_TOKENS, _SHOWN_TOKENS_WITH_MASK = 48, 1024  # a prompt may be long, and its answer matters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "DATA", "out/web --document 3 --tokenizer-model my-tokenizer")
    parser.add_argument(
        "prefix", metavar="DATA", help="a dataset's prefix or folder; tokenizer flags decode it"
    )
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="documents to show")
    one = parser.add_mutually_exclusive_group()
    one.add_argument(
        "--document", type=int, metavar="N", help="show document N (from 0) whole, with its source"
    )
    one.add_argument(
        "--token", type=int, metavar="T", help="show the document that holds token T (from 0)"
    )
    one.add_argument(
        "--sequence-length",
        "--seq-length",
        type=int,
        metavar="L",
        help="for data with masks: how well its samples pack into rows of L tokens",
    )
    add_json_flag(parser)
    add_mismatch_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    reader, tokenizer = IndexedReader(args.prefix), optional_tokenizer(args)
    if tokenizer and reader.manifest and not args.allow_tokenizer_mismatch:
        check_fit(reader.manifest, tokenizer, reader.prefix)
    if reader.dataset.content == "mask":
        tokenizer = None
    if args.document is None and args.token is None:
        _show_dataset(reader, tokenizer, args)
    else:
        _show_one(reader, tokenizer, args)


def _show_one(reader: IndexedReader, tokenizer: Tokenizer | None, args: argparse.Namespace) -> None:
    if args.token is None:
        number, position = _within("document", args.document, reader.dataset.documents), None
    else:
        number, position = reader.document_at(_within("token", args.token, reader.dataset.tokens))
    if args.json:
        print_json(_document_as_json(reader, number, tokenizer, None) | {"position": position})
        return
    if position is not None:
        token_id = int(np.concatenate(reader.document(number))[position])
        spelled = f" {tokenizer.detokenize([token_id])!r}" if tokenizer else ""
        print(f"Token {args.token:,} is {token_id}{printable(spelled)}, at {position:,} in:")
    _print_document(reader, number, tokenizer, None)


def _within(what: str, number: int, count: int) -> int:
    if not 0 <= number < count:
        raise ConfigError(f"There is no {what} {number:,}: the data has {count:,}, counted from 0.")
    return number


def _show_dataset(
    reader: IndexedReader, tokenizer: Tokenizer | None, args: argparse.Namespace
) -> None:
    report = _figures(reader, tokenizer) | _training_figures(reader, args.sequence_length)
    count = max(min(args.samples, reader.dataset.documents), 0)
    picks = np.linspace(0, reader.dataset.documents - 1, count, dtype=np.int64).tolist()
    limit = _SHOWN_TOKENS if reader.mask is None else _SHOWN_TOKENS_WITH_MASK
    if args.json:
        samples = [_document_as_json(reader, number, tokenizer, limit) for number in picks]
        print_json(report | {"samples": samples})
        return
    _print_figures(report)
    for number in picks:
        print()
        _print_document(reader, number, tokenizer, limit)


def _figures(reader: IndexedReader, tokenizer: Tokenizer | None) -> dict[str, Any]:
    dataset, made_by = reader.dataset, reader.manifest.tokenizer if reader.manifest else None
    known = None if dataset.content == "mask" else tokenizer or made_by
    found = statistics_of(
        dataset, bos=known.bos if known else None, eod=known.eod if known else None
    )
    return {
        "parts": len(dataset.pairs),
        **_record_counts(dataset),
        "documents": dataset.documents,
        "sequences": dataset.sequences,
        "tokens": dataset.tokens,
        "dtype": reader.dtype.name,
        "tokenizer_type": made_by.tokenizer_type if made_by else None,
        "fingerprint": made_by.fingerprint if made_by else None,
        **asdict(found),
    }


def _record_counts(dataset: Dataset) -> dict[str, int]:
    """What became of the records that were read, if the manifests tell."""
    counts = [pair.manifest.counts for pair in dataset.pairs if pair.manifest]
    if len(counts) < len(dataset.pairs):
        return {}
    names = ("records", "skipped", "filtered", "held_out")
    return {name: sum(getattr(each, name) for each in counts) for name in names}


def _training_figures(reader: IndexedReader, sequence_length: int | None) -> dict[str, Any]:
    if reader.mask is None:
        if sequence_length is not None:
            raise ConfigError(
                f"{reader.prefix} has no loss mask, so Megatron cuts it into full rows and packs "
                "nothing. Drop --sequence-length."
            )
        return {}
    trained = trained_in(reader.mask.dataset.pairs)
    figures = {
        "trained_tokens": trained.tokens,
        "trained_share": trained.tokens / max(reader.dataset.tokens, 1),
        "untrained_samples": trained.untrained_samples,
    }
    if sequence_length is None:
        return figures
    length = whole_number("--sequence-length", sequence_length, least=1)
    lengths = reader.lengths.astype(np.int64)
    fitting = lengths[(lengths > 0) & (lengths <= length)]
    rows = int(pack(fitting, length).max()) + 1 if len(fitting) else 0
    return figures | {
        "sequence_length": length,
        "too_long_samples": int(np.count_nonzero(lengths > length)),
        "packed_rows": rows,
        "packing_efficiency": int(fitting.sum()) / max(rows * length, 1),
    }


def _print_figures(report: dict[str, Any]) -> None:
    histogram = report.pop("histogram")
    rows = [
        (name.replace("_", " "), f"{value:.1%}" if isinstance(value, float) else value)
        for name, value in report.items()
        if value is not None
    ]
    for least, count in histogram.items():
        bar = "#" * math.ceil(count * _BAR_WIDTH / max(histogram.values()))
        rows.append((f"length {least}-{2 * least - 1}", f"{bar:<{_BAR_WIDTH}} {count:,}"))
    print_fields(rows)


def _document_as_json(
    reader: IndexedReader, number: int, tokenizer: Tokenizer | None, limit: int | None
) -> dict[str, Any]:
    sequences = reader.document(number)
    ids = list(chain.from_iterable(_first(sequences, limit)))
    shown = {
        "document": number,
        "tokens": sum(map(len, sequences)),
        "source": show.source_as_json(reader.source(number)),
        "sequence_lengths": list(map(len, sequences)),
        "ids": ids,
        "text": tokenizer.detokenize(ids) if tokenizer else None,
    }
    if reader.mask is None:
        return shown
    mask = list(chain.from_iterable(_first(reader.mask.document(number), limit)))
    trained = [text for text, is_trained in show.trained_runs(tokenizer, ids, mask) if is_trained]
    return shown | {"mask": mask, "trained": trained if tokenizer else None}


def _print_document(
    reader: IndexedReader, number: int, tokenizer: Tokenizer | None, limit: int | None
) -> None:
    sequences = reader.document(number)
    tokens, source = sum(map(len, sequences)), show.source_as_text(reader.source(number))
    if sequences and reader.mask is not None and reader.dataset.holds_pairs:
        print(printable(f"document {number} (a pair of {tokens:,} tokens): {source}"))
        _print_pair(sequences, int(reader.mask.document(number)[0].argmax()), tokenizer, limit)
        return
    marks = "" if reader.mask is None else f", the trained ones {show.legend()}"
    print(printable(f"document {number} ({tokens:,} tokens{marks}): {source}"))
    if reader.mask is None:
        for ids in _first(sequences, limit):
            print(printable(show.text_of(tokenizer, ids), keep_lines=True))
    else:
        masks = _first(reader.mask.document(number), limit)
        for ids, mask in zip(_first(sequences, limit), masks, strict=True):
            print(show.marked(show.trained_runs(tokenizer, ids, mask)))
    if limit is not None and tokens > limit:
        print(f"... (--document {number} shows all)")


def _print_pair(
    sides: list[NDArray[Any]], start: int, tokenizer: Tokenizer | None, limit: int | None
) -> None:
    """The prompt once, and below it the two answers, which begin at `start`."""

    def text(ids: NDArray[Any]) -> str:
        more = " ..." if limit is not None and len(ids) > limit else ""
        return show.text_of(tokenizer, ids[:limit].tolist()) + more

    print(printable(text(sides[0][:start]).rstrip("\n"), keep_lines=True))
    print(show.side_by_side(*(text(ids[start:]) for ids in sides)))


def _first(sequences: list[NDArray[Any]], limit: int | None) -> list[list[int]]:
    """The sequences, as far as `limit` tokens reach."""
    room = sum(map(len, sequences)) if limit is None else limit
    kept = []
    for sequence in sequences:
        if room <= 0:
            break
        kept.append(sequence[:room].tolist())
        room -= len(sequence)
    return kept
