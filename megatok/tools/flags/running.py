"""The flags that say where a pass over a corpus runs."""

import argparse
import re
from typing import Any

from megatok.data.run.schedule import EXECUTORS

_BYTES_IN = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def add_running_args(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Returns their group, for a command's further flags."""
    group = parser.add_argument_group("running (none of these changes an id)")
    add = group.add_argument
    add("--workers", type=int, metavar="N", help="local processes (default: the available CPUs)")
    add("--executor", choices=EXECUTORS, default="local", help="where the work runs")
    add("--ray-address", metavar="ADDRESS", help="the Ray cluster's head, or auto")
    return group


def add_shard_flag(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--shard", type=_shard, metavar="I/N", help="do only share I, from 0, of N")


def running_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("workers", "executor", "ray_address")}


def byte_size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+)([KMGT]?)(I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5000000, 256M or 2G")
    return int(found[1]) * _BYTES_IN[found[2]]


def _shard(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form I/N, such as 0/8")
    return int(found[1]), int(found[2])
