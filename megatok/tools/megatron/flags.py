"""The flags that `megatok launch` adds to a Megatron script."""

from argparse import ArgumentParser, Namespace

from megatok.builders.flags import add_tokenizer_args
from megatok.tokenizer.formats import saved_folder

JOB_FLAGS = {
    "--allow-tokenizer-mismatch": "go on if the data or the checkpoint has another tokenizer",
    "--allow-data-change": "resume with the data as it is now, though the checkpoint had other",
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


def complete_saved_type(args: Namespace) -> None:
    """The script would fill an unset type with its default, which a saved folder refuses."""
    if args.tokenizer_model and args.tokenizer_type is None:
        folder = saved_folder.find(args.tokenizer_model, revision=args.tokenizer_revision)
        if folder:
            args.tokenizer_model, args.tokenizer_type = str(folder), saved_folder.saved_type(folder)
