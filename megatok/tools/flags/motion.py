"""The flags with which `megatok preprocess` reads motion records."""

import argparse
from typing import TYPE_CHECKING

from megatok.errors import ConfigError
from megatok.tokenizer.motion.spelling import MASK_RATE, TASK_TOKENS

if TYPE_CHECKING:
    from megatok.data.samples.base import SampleFormat

_OPTIONS = ("tasks", "shares", "mask_rate", "seed", "system")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("motion")
    group.add_argument(
        "--motion",
        action="store_true",
        help="read records with motion_tokens and a word or text_query; write ids and a loss mask",
    )
    group.add_argument(
        "--motion-tasks",
        nargs="+",
        choices=TASK_TOKENS,
        help="text to motion, motion to text, denoising: one sample each (default: all three)",
    )
    group.add_argument(
        "--motion-shares",
        nargs="+",
        type=float,
        metavar="SHARE",
        help="draw just one of the tasks per record, with these weights, such as 0.5 0.3 0.2",
    )
    group.add_argument(
        "--motion-mask-rate",
        type=float,
        metavar="RATE",
        help=f"the chance that denoising hides a frame (default: {MASK_RATE})",
    )
    group.add_argument("--motion-seed", type=int, metavar="N", help="seeds both draws (default: 0)")
    group.add_argument("--motion-system", metavar="TEXT", help="a system turn for each sample")


def sample_format(args: argparse.Namespace) -> "SampleFormat | None":
    values = {name: getattr(args, f"motion_{name}") for name in _OPTIONS}
    given = {name: value for name, value in values.items() if value is not None}
    if not args.motion:
        if given:
            flag = f"--motion-{next(iter(given)).replace('_', '-')}"
            raise ConfigError(f"{flag} has no effect without --motion. Add that, or drop the flag.")
        return None

    from megatok.data.samples.motion import MotionSamples

    return MotionSamples(max_length=args.max_length, **given)
