"""The top of a command's help. argparse's own usage would list each of the tokenizer's flags."""

import argparse


def introduce(parser: argparse.ArgumentParser, usage: str, example: str) -> None:
    """`usage` has what the command needs, and `example` the arguments of a usual run."""
    parser.usage = f"%(prog)s {usage} [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = f"{parser.description}\n\nFor example:\n\n  {parser.prog} {example}"
