"""The `megatok` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import gc
import importlib
import logging
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from megatok.errors import FileError, MegatokError, library_failure
from megatok.io.files import existing_path, read_text
from megatok.secrecy import hide_secrets

_VOCABULARY_COMMANDS = {
    "compare": "measure tokenizers on your own text, side by side",
    "extend": "learn more BPE tokens, such as a new language's",
    "train-bpe": "train a byte-level BPE tokenizer",
    "count-words": "count a corpus's words, to train vocabularies on",
    "prune": "cut a vocabulary, and a model, down to what a corpus uses",
    "train-characters": "build a character vocabulary from a corpus",
}
_GROUPS = {
    "make datasets": {
        "preprocess": "turn a corpus into Megatron's .bin and .idx files",
        "inspect": "show what a dataset holds",
        "verify": "check a dataset's structure, ids, checksums and tokenizer",
        "blend": "write the weights and paths for Megatron's --data-args-path",
        "merge": "join datasets into one",
        "clean": "delete a folder's withdrawn parts and abandoned work",
        "synth": "print or write samples of the synthetic tasks",
    },
    "train with Megatron": {
        "launch": "run a stock Megatron-LM script with megatok's tokenizer",
        "trace": "show the documents in a step of a Megatron job",
    },
    "use a tokenizer": {
        "save": "write a tokenizer's folder, and check it with AutoTokenizer",
        "info": "show a tokenizer's sizes, special ids and shards",
        "encode": "show the ids of a text or conversation",
        "decode": "show the text of ids",
    },
    "make vocabularies": _VOCABULARY_COMMANDS,
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}
_TAKE_ANY_TEXT = ("encode", "launch")  # a text, or another program's arguments
_WORD_OR_COMMENT = re.compile(
    r"""\\\n | \#[^\n]* | (?: \\. | '[^']*' | "(?:\\.|[^"\\])*" | \S )+""", re.VERBOSE | re.DOTALL
)
# Vocabularies and batches of records are many small objects, none of them garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    # transformers advises installing torch, which tokenizers do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if argv[:1] != ["launch"]:  # that process is Megatron's
        # numpy would start a thread for each core, which spins, and has no work here.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        args = _parser(chosen=argv[0] if argv else None).parse_args(_with_flag_files(argv))
        with _logging_to_stderr():
            status: int | None = args.run(args)
        sys.stdout.flush()
    except MegatokError as error:
        from megatok.tools.terminal import printable

        print(f"megatok: error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("megatok: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; keep Python's last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status or 0


def _words_in(text: str) -> list[str]:
    """shlex alone would start a comment within a word too, as in `lang==C#`."""
    words = [word.replace("\\\n", "") for word in _WORD_OR_COMMENT.findall(text)]
    return shlex.split(" ".join(word for word in words if not word.startswith("#")))


def _with_flag_files(argv: list[str]) -> list[str]:
    """`argv`, with the flags in FILE in place of each `@FILE`. They are quoted as in a shell.

    An argument such as the JSON key `@id`, which names no file, stays as it is.
    """
    if not argv or argv[0] in _TAKE_ANY_TEXT:
        return argv
    expanded = []
    for argument in argv:
        if argument.startswith("@") and (path := existing_path(argument[1:])):
            with library_failure(FileError, f"Cannot read the flags in {path}", "Mend the file."):
                expanded += _words_in(read_text(path))
        elif argument.startswith("@") and "/" in argument:
            raise FileError(f"There is no file of flags {argument[1:]}. Check the path.")
        else:
            expanded.append(argument)
    return expanded


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(hide_secrets(message))


def _overview() -> str:
    """argparse can list commands only under one title."""
    lines = ["Tokenizers and preprocessing for Megatron-style training."]
    for title, group in _GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<18}{summary}" for name, summary in group.items())]
    return "\n".join(lines)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="megatok", description=_overview(), formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(
        metavar="COMMAND", required=True, help="one of the above; 'COMMAND --help' lists its flags"
    )
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        if name == chosen:  # the others' imports are not paid for
            package = "commands.vocabulary" if name in _VOCABULARY_COMMANDS else "commands"
            module = importlib.import_module(f"megatok.tools.{package}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


class _Printable(logging.Formatter):
    """Warnings quote users' file names and texts, which must not steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        from megatok.tools.terminal import printable

        return printable(super().format(record), keep_lines=True)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """The root logger is left alone: under `launch` it is Megatron's to set up."""
    logger, handler = logging.getLogger("megatok"), logging.StreamHandler()
    handler.setFormatter(_Printable("megatok: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
