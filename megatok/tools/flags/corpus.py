"""The flags of every subcommand that reads a corpus."""

import argparse
from typing import Any

from megatok.data.reading.options import BAD_RECORD_POLICIES, INPUT_FORMATS, MAX_DOCUMENT_BYTES

_OPTIONS = ("json_keys", "input_format", "encoding", "on_bad_record", "max_document_bytes")


def add_corpus_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    group.add_argument(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        help="files, folders, globs, fsspec URLs, or - for standard input",
    )
    group.add_argument(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the fields that hold text; a.b is b within a (default: text)",
    )
    group.add_argument(
        "--input-format",
        choices=INPUT_FORMATS,
        default="auto",
        help="text makes each file one document (default: told by content and name)",
    )
    group.add_argument("--encoding", help="the encoding of files without a BOM (default: utf-8)")
    group.add_argument(
        "--on-bad-record",
        choices=BAD_RECORD_POLICIES,
        default="error",
        help="stop at a bad record, or list it and go on (default: error)",
    )
    group.add_argument(
        "--max-document-bytes",
        type=int,
        default=MAX_DOCUMENT_BYTES,
        metavar="N",
        help="a longer record is a bad one (default: 64 MiB)",
    )


def corpus_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _OPTIONS}
