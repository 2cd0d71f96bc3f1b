"""The options of `TokenizerConfig` as argparse flags."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from megatok.builders.config import OPTION_TYPES, TOKEN_FILE_OPTIONS, TokenizerConfig
from megatok.builders.table import TYPES

# Megatron 0.16 has these opt-in forms of what is the default here.
_OPT_INS = {
    "--tokenizer-hf-use-fast": "tokenizer_hf_no_use_fast",
    "--tokenizer-hf-include-special-tokens": "tokenizer_hf_no_include_special_tokens",
}
_OPENED = {
    "--tokenizer-type",
    "--tiktoken-pattern",
    "--tokenizer-prompt-format",
    "--sft-tokenizer-prompt-format",
}
# With these, typing the default is not the same as leaving the flag out.
_RECORDED = {"--motion-spelling", "--sft-tokenizer-prompt-format", "--tiktoken-num-special-tokens"}


class _StoreAndRecord(argparse.Action):
    """Takes the place of a flag's own action, which may be Megatron's."""

    def __init__(self, own: argparse.Action) -> None:
        super().__init__(own.option_strings, own.dest)
        self.type = own.type

    def __call__(
        self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        setattr(args, self.dest, value)
        args.given_options = [*args.given_options, self.dest]


def add_tokenizer_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add a flag for each tokenizer option, and return `parser`.

    Flags that the parser already has are left alone, so Megatron's own parser can adopt the
    rest. Its closed lists of types, patterns and formats are opened up to ours.
    """
    taken = parser._option_string_actions
    for flag in taken.keys() & _OPENED:
        taken[flag].choices = None
    group = parser.add_argument_group("tokenizer")
    for option in fields(TokenizerConfig):
        flags = option.metadata["flags"]
        flags = [f"--{option.name.replace('_', '-')}"] if flags is None else flags
        if free := [flag for flag in flags if flag not in taken]:
            help = option.metadata["help"]
            if option.name == "tokenizer_type":
                help += f". One of {', '.join(TYPES)}"
            elif option.default and option.default is not True:
                help += " (default: %(default)s)"
            parsing = _parsing(OPTION_TYPES[option.name], option.default)
            if option.name in TOKEN_FILE_OPTIONS:  # one file a flag, so that an argument may follow
                parsing = {"action": "append", "metavar": "FILE"}
            group.add_argument(
                *free, dest=option.name, default=option.default, help=help, **parsing
            )
    parser.set_defaults(given_options=[])
    for flag in _RECORDED:
        taken[flag] = _StoreAndRecord(taken[flag])
    for flag, name in _OPT_INS.items():
        if flag not in taken:
            group.add_argument(flag, dest=name, action="store_false", default=False, help="default")
    return parser


def _parsing(annotation: Any, default: Any) -> dict[str, Any]:
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(each for each in get_args(annotation) if each is not NoneType)
    if annotation is bool:
        return {"action": "store_false" if default else "store_true"}
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    if get_origin(annotation) is Sequence:
        return {"nargs": "+", "action": "extend", **_parsing(get_args(annotation)[0], None)}
    return {"type": annotation, "metavar": "N" if annotation is int else "TEXT"}
