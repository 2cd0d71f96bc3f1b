"""What the commands that make vocabularies share."""

import argparse
from pathlib import Path
from typing import Any

from megatok.builders.build import build_tokenizer, saved_folder
from megatok.builders.config import TokenizerConfig
from megatok.data.records.conversations import ConversationSamples
from megatok.data.records.preferences import PreferenceSamples
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tools.flags.corpus import add_corpus_args, corpus_options
from megatok.tools.flags.running import byte_size
from megatok.vocabulary.counting import DEFAULT_PATTERN, TABLE_BYTES


def add_text_args(parser: argparse.ArgumentParser) -> None:
    """For a command that counts texts, and so needs no template to read conversations."""
    add_corpus_args(parser)
    add = parser.add_argument_group("conversations").add_argument
    add("--conversations", action="store_true", help="read conversations: what their turns say")
    add("--preferences", action="store_true", help="take both answers of each preference pair")


def text_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.preferences and not args.conversations:
        raise ConfigError(
            "--preferences has no effect without --conversations. Add that, or drop it."
        )
    kind = PreferenceSamples if args.preferences else ConversationSamples
    return corpus_options(args) | {"samples": kind() if args.conversations else None}


def add_pattern_flag(group: argparse._ArgumentGroup) -> None:
    names = ", ".join(PATTERNS)
    help = f"how text is split into words: {names} (default: {DEFAULT_PATTERN})"
    group.add_argument("--pattern", metavar="NAME", help=help)


def add_table_flag(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--table-bytes",
        type=byte_size,
        default=TABLE_BYTES,
        metavar="SIZE",
        help="the most bytes of distinct words to keep, which bounds memory (default: 64M)",
    )


def dropped(share: float) -> tuple[str, str]:
    """A row of a summary, on the words that did not fit into `--table-bytes`."""
    rarest = f"the rarest, {share * 100:.3g}% of the text; --table-bytes keeps more"
    return "words dropped", rarest if share else "none: all were counted"


def check_empty(folder: Path) -> None:
    """Files of another vocabulary or model would be loaded along with the new ones."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder. Remove it, or name another.")


def base_tokenizer(args: argparse.Namespace, model: str | None = None) -> Tokenizer:
    """The tokenizer of the flags, or else of `model`. A Hub name or folder needs no type."""
    if args.tokenizer_type is None:
        args.tokenizer_model = args.tokenizer_model or model
        if args.tokenizer_model and not saved_folder(TokenizerConfig.of(args)):
            args.tokenizer_type = "HuggingFaceTokenizer"
    return build_tokenizer(args)
