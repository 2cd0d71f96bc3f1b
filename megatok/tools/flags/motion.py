"""The flags with which `megatok preprocess` reads motion records."""

import argparse

from megatok.data.records.base import SampleFormat
from megatok.errors import ConfigError
from megatok.tokenizer.motion.spelling import FRAME_RATE, MASK_RATE, TASK_TOKENS

# The end of each flag's name, and the field of MotionSamples that it sets.
_FIELDS = {
    **{name: name for name in ("tasks", "shares", "mask_rate", "seed", "system", "frame_rate")},
    "codes": "codes_folder",
    "texts": "texts_folder",
    "use_codebook": "codebook",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("motion")
    group.add_argument(
        "--motion",
        action="store_true",
        help="read records with motion_tokens and captions; write ids and a loss mask",
    )
    group.add_argument(
        "--motion-codes",
        metavar="DIR",
        help="the folder with a .npy file for each clip. Each input is then a list of clips, such "
        "as HumanML3D's train.txt",
    )
    group.add_argument(
        "--motion-texts",
        metavar="DIR",
        help="the folder with a .txt file for each clip (default: texts, beside the list)",
    )
    group.add_argument(
        "--motion-frame-rate",
        type=float,
        metavar="RATE",
        help="frames of codes in a second, for captions with a start and an end "
        f"(default: {FRAME_RATE:g})",
    )
    group.add_argument(
        "--motion-use-codebook",
        metavar="SPELLING",
        help="the codebook that the codes belong to (default: the one added last)",
    )
    group.add_argument(
        "--motion-tasks",
        nargs="+",
        action="extend",
        choices=TASK_TOKENS,
        help="text to motion, motion to text, denoising: one sample each (default: all three)",
    )
    group.add_argument(
        "--motion-shares",
        nargs="+",
        action="extend",
        type=float,
        metavar="SHARE",
        help="draw just one of the tasks per caption, with these weights, such as 0.5 0.3 0.2",
    )
    group.add_argument(
        "--motion-mask-rate",
        type=float,
        metavar="RATE",
        help=f"the chance that denoising hides a frame (default: {MASK_RATE})",
    )
    group.add_argument("--motion-seed", type=int, metavar="N", help="seeds both draws (default: 0)")
    group.add_argument("--motion-system", metavar="TEXT", help="a system turn for each sample")


def sample_format(args: argparse.Namespace) -> SampleFormat | None:
    values = {name: getattr(args, f"motion_{name}") for name in _FIELDS}
    given = {name: value for name, value in values.items() if value is not None}
    if not args.motion:
        if given:
            flag = f"--motion-{next(iter(given)).replace('_', '-')}"
            raise ConfigError(f"{flag} has no effect without --motion. Add that, or drop the flag.")
        return None

    from megatok.data.records.motion import MotionSamples

    options = {_FIELDS[name]: value for name, value in given.items()}
    return MotionSamples(max_length=args.max_length, **options)
