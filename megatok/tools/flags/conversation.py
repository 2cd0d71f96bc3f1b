"""The flags with which `megatok preprocess` reads conversations."""

import argparse
import json
from typing import Any

from megatok.data.records.base import SampleFormat
from megatok.errors import ConfigError

_OPTIONS = (
    "preferences",
    "too_long",
    "last_turn_only",
    "split_turns",
    "template_options",
    "image_tokens",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("conversations")
    group.add_argument(
        "--conversations",
        action="store_true",
        help="read conversations (OpenAI, ShareGPT, prompt and completion, Alpaca, preference "
        "pairs); write ids and a loss mask",
    )
    group.add_argument(
        "--preferences",
        action="store_true",
        default=None,
        help="keep both answers of each preference pair, as two sequences of one document",
    )
    group.add_argument(
        "--max-length", type=int, metavar="N", help="the most ids in a sample with a loss mask"
    )
    group.add_argument(
        "--too-long",
        choices=("cut", "drop", "error"),
        help="keep the beginning of a longer conversation (the default), leave it out, or "
        "treat it as a bad record",
    )
    group.add_argument(
        "--last-turn-only",
        action="store_true",
        default=None,
        help="train only the last assistant turn",
    )
    group.add_argument(
        "--split-turns",
        action="store_true",
        default=None,
        help="write a sample for each assistant turn, so that reasoning which the template "
        "strips from earlier turns is still trained",
    )
    group.add_argument(
        "--template-options",
        type=_json_object,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )
    group.add_argument(
        "--image-tokens",
        type=int,
        metavar="N",
        help="the positions of each image or video (default: 1)",
    )


def sample_format(args: argparse.Namespace) -> SampleFormat | None:
    given = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if not args.conversations:
        if args.max_length is not None and not getattr(args, "motion", False):
            given["max_length"] = args.max_length
        if given:
            flag = f"--{next(iter(given)).replace('_', '-')}"
            raise ConfigError(
                f"{flag} has no effect without --conversations. Add that, or drop it."
            )
        return None
    if "too_long" in given and args.max_length is None:
        raise ConfigError("--too-long has no effect without --max-length. Add that, or drop it.")

    from megatok.data.records.conversations import ConversationSamples
    from megatok.data.records.preferences import PreferenceSamples

    kind = PreferenceSamples if given.pop("preferences", False) else ConversationSamples
    return kind(max_length=args.max_length, **given)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not a JSON object")
    return value
