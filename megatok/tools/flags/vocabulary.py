"""What the commands that make vocabularies share."""

import argparse
from pathlib import Path

from megatok.builders.build import build_tokenizer, saved_folder
from megatok.builders.config import TokenizerConfig
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer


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
