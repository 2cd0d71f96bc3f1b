"""Timing and weighing whole processes."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.peers import WORKERS

Command = Sequence[str | Path]
_ENVIRONMENT = os.environ | {"RAYON_NUM_THREADS": str(WORKERS)}


def _start(command: Command, output: Path) -> subprocess.Popen[bytes]:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    os.sync()  # or this run would pay for the last one's writes
    with (output.parent / "log").open("wb") as log:
        return subprocess.Popen(command, env=_ENVIRONMENT, stdout=log, stderr=log)


def _finish(process: subprocess.Popen[bytes], output: Path) -> None:
    if process.wait():
        raise SystemExit((output.parent / "log").read_text())


def seconds(command: Command, output: Path) -> float:
    """`output` is the folder that the command writes to, which is emptied first."""
    process = _start(command, output)
    start = time.perf_counter()
    _finish(process, output)
    return time.perf_counter() - start


def peak_megabytes(command: Command, output: Path) -> float:
    """The proportional set size of all its processes. Sampling costs time, so it runs apart."""
    process, peak = _start(command, output), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            family = [root, *root.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.05)
    _finish(process, output)
    return peak / 1e6
