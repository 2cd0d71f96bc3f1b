"""The flags of every subcommand that reads a corpus."""

import argparse
import re
from pathlib import Path
from typing import Any

from megatok.builders.build import build_tokenizer, saved_folder
from megatok.builders.config import TokenizerConfig
from megatok.builders.table import TYPES
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import BAD_RECORD_POLICIES, INPUT_FORMATS, MAX_DOCUMENT_BYTES
from megatok.data.reading.stored.files import StoredFile
from megatok.errors import ConfigError, FileError
from megatok.io.files import read_text
from megatok.tokenizer.base import Tokenizer

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_OPTIONS = ("separator", "input_format", "encoding", "on_bad_record", "max_document_bytes")


def add_corpus_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    group.add_argument(
        "--input",
        nargs="+",
        action="extend",
        help="files, folders, globs, fsspec URLs, or - for standard input",
    )
    group.add_argument(
        "--input-list",
        action="append",
        type=Path,
        metavar="FILE",
        help="a file that names inputs, one a line; they follow those of --input",
    )
    group.add_argument(
        "--json-keys",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="the fields that hold text; a.b is b within a (default: text)",
    )
    group.add_argument(
        "--rename",
        nargs="+",
        action="extend",
        metavar="OLD=NEW",
        help="give a field another name in the records that have it, as in content=text",
    )
    group.add_argument(
        "--where",
        nargs="+",
        action="extend",
        metavar="CONDITION",
        help="take only the records that meet all of these, as in 'score>=0.5' 'lang in (en, de)' "
        "'id not in @FILE' 'text not contains @FILE'",
    )
    group.add_argument(
        "--input-format",
        choices=INPUT_FORMATS,
        default="auto",
        help="text makes each file one document (default: told by content and name)",
    )
    group.add_argument(
        "--input-tokenizer",
        metavar="NAME",
        help="the tokenizer that made a finished dataset, whose text is then decoded: a saved "
        "folder, or the --tokenizer-model or the type that it was made with",
    )
    group.add_argument(
        "--as-decoded",
        action="store_true",
        help="take a dataset's text as it decodes, though its tokenizer lowercases or the like",
    )
    group.add_argument(
        "--separator",
        type=_unescaped,
        metavar="TEXT",
        help=r"what stands between the documents of a text file, as in '<|endoftext|>' or '\n\n'",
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


def corpus_inputs(args: argparse.Namespace) -> list[str]:
    inputs = list(args.input or [])
    for path in args.input_list or []:
        lines = (line.strip() for line in read_text(path).splitlines())
        if not (names := [line for line in lines if line and not line.startswith("#")]):
            raise FileError(f"{path} names no input. Write one path, glob or URL a line.")
        inputs += names
    if not inputs:
        raise ConfigError("No input is given. Add --input or --input-list.")
    return inputs


def corpus_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTIONS}
    options["json_keys"] = args.json_keys or ["text"]
    if args.rename:
        options["rename"] = _new_names(args.rename)
    if args.where:
        options["where"] = args.where
    if args.input_tokenizer:
        options["input_tokenizer"] = _input_tokenizer(args)
    if args.as_decoded:
        options["as_decoded"] = True
    return options


def _input_tokenizer(args: argparse.Namespace) -> Tokenizer:
    """One flag names it, since a dataset's manifest knows the type."""
    name = args.input_tokenizer
    if name in TYPES:
        return build_tokenizer({"tokenizer_type": name})
    if saved_folder(TokenizerConfig.of({"tokenizer_model": name})):
        return build_tokenizer({"tokenizer_model": name})
    files = find_inputs(corpus_inputs(args), input_format=args.input_format)
    made_by = next((each.form.tokenizer for each in files if isinstance(each, StoredFile)), None)
    options = {
        "tokenizer_model": name,
        "tokenizer_type": (made_by and made_by.tokenizer_type) or "HuggingFaceTokenizer",
        "megatron_compat": (made_by and made_by.megatron_compat) or "legacy",
    }
    try:
        return build_tokenizer(options)
    except ConfigError as error:
        raise ConfigError(
            f"Cannot build the --input-tokenizer: {error} If it needs more flags than its name, "
            "write it to a folder with 'megatok save', and name that."
        ) from error


def _unescaped(text: str) -> str:
    return re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], text)


def _new_names(pairs: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new or "=" in new:
            raise ConfigError(f"Cannot read --rename {pair!r}. Write OLD=NEW, as in content=text.")
        if names.setdefault(old, new) != new:
            raise ConfigError(f"--rename gives {old!r} two new names. Keep one.")
    return names
