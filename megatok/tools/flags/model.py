"""`--model`, for the commands that change a model along with its vocabulary."""

import argparse
from typing import Any

from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer


def load_model(args: argparse.Namespace, base: Tokenizer) -> Any:
    """The model of `--model`, which must have a row for each id of `base`."""
    from megatok.model import pretrained  # it needs torch

    model = pretrained.load_model(
        args.model, revision=_revision(args), trust_remote_code=args.trust_remote_code
    )
    rows = len(model.get_input_embeddings().weight)
    if rows < base.vocab_size:
        raise ConfigError(
            f"The tokenizer has {base.vocab_size} ids, but {args.model} has only {rows} rows. "
            "Check that they belong together, or grow the model's embedding first."
        )
    return model


def save_model(model: Any, args: argparse.Namespace) -> None:
    from megatok.model import pretrained

    pretrained.save_model(model, args.output, source=args.model, revision=_revision(args))


def _revision(args: argparse.Namespace) -> str | None:
    return args.tokenizer_revision if args.tokenizer_model == args.model else None
