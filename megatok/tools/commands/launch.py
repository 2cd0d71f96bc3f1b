"""`megatok launch`: a stock Megatron-LM script, run with megatok's tokenizer."""

import argparse
import runpy
import sys
from pathlib import Path

from megatok.errors import FileError
from megatok.tools.megatron.flags import JOB_FLAGS
from megatok.tools.megatron.installation import import_megatron


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "On many ranks: torchrun --nproc-per-node 8 -m megatok launch SCRIPT ..."
    parser.add_argument("script", type=Path, help="pretrain_gpt.py, or another Megatron-LM script")
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        help=f"the script's flags, the tokenizer flags, --start-token, {', '.join(JOB_FLAGS)}",
    )


def run(args: argparse.Namespace) -> None:
    script: Path = args.script
    if not script.is_file():
        raise FileError(
            f"There is no script {script}. Give the path of pretrain_gpt.py, or of another script "
            "in a Megatron-LM checkout, before its flags."
        )
    import_megatron(script)
    from megatok.tools.megatron.hooks import Hooks  # it imports torch, which --help does not need

    sys.argv = [str(script), *args.arguments]
    Hooks().install()
    runpy.run_path(str(script), run_name="__main__")
