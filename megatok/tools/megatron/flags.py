"""The flags that `megatok launch` adds to a Megatron script."""

from argparse import ArgumentParser, Namespace

from megatok.builders.flags import add_tokenizer_args
from megatok.errors import ConfigError
from megatok.io.locations import locate
from megatok.io.urls import without_secrets
from megatok.tokenizer.formats import saved_folder

JOB_FLAGS = {
    "--allow-tokenizer-mismatch": "go on if the data or the checkpoint has another tokenizer",
    "--allow-data-change": "resume although the data, or its order, is not the checkpoint's",
    "--allow-mixed-data": "go on although datasets differ in eod, BOS or sentence splitting",
    "--train-only-new-rows": (
        "of the embedding and the head, train only the rows of tokens that were added to a "
        "checkpoint's vocabulary"
    ),
    "--mask-padding-logits": "give the ids that pad the vocabulary no probability",
}


def has_flag(parser: ArgumentParser, flag: str) -> bool:
    return flag in parser._option_string_actions


def add_launch_flags(parser: ArgumentParser) -> None:
    """Flags that the parser has already are left alone."""
    add_tokenizer_args(parser)
    group = parser.add_argument_group("megatok launch")
    for flag, help in JOB_FLAGS.items():
        if not has_flag(parser, flag):
            group.add_argument(flag, action="store_true", help=help)
    if not has_flag(parser, "--start-token"):
        group.add_argument(
            "--start-token",
            nargs=2,
            action="append",
            metavar=("TOKEN", "TEXT"),
            help="start the rows of an added token from this text",
        )


def keep_secrets_out(args: Namespace) -> None:
    """Megatron prints its arguments, and saves them in every checkpoint."""
    for option in ("tokenizer_model", "vocab_file", "merge_file"):
        name = getattr(args, option, None)
        if name and without_secrets(name) != name:
            setattr(args, option, locate(name).name)
    for option in ("data_path", "train_data_path", "valid_data_path", "test_data_path"):
        paths = getattr(args, option, None)
        for path in paths if isinstance(paths, list) else ():
            if without_secrets(path) != path:
                raise ConfigError(
                    f"{without_secrets(path)} is given with a secret, which Megatron would print "
                    "and save. Leave that out, and set it in the environment or in fsspec's config."
                )


def complete_saved_type(args: Namespace) -> None:
    """The script would fill an unset type with its default, which a saved folder refuses."""
    if args.tokenizer_model and args.tokenizer_type is None:
        folder = saved_folder.find(args.tokenizer_model, revision=args.tokenizer_revision)
        if folder:
            args.tokenizer_model, args.tokenizer_type = str(folder), saved_folder.saved_type(folder)
