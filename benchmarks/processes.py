"""Timing and weighing one of the tools in peers.py, in a process of its own."""

import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import peers
from tests.ray_cluster import cluster_of, run_isolated


class Cost(NamedTuple):
    """Times are in seconds, and all but the first are without the start-up."""

    start_up: float
    """Of a first call on a few documents, with its imports."""
    wall: float
    cpu: float
    main_cpu: float
    main_megabytes: float
    worker_megabytes: float
    """The peak resident size of the largest worker, with the pages that it shares."""

    @property
    def megabytes(self) -> float:
        return max(self.main_megabytes, self.worker_megabytes)


def median_of(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def measure(
    tool: str, tokenizer: Path, few: list[str], inputs: list[str], output: Path, **options: Any
) -> Cost:
    """`few` is a tiny input of the same kind, whose cost is taken off that of `inputs`."""
    command = [sys.executable, "-m", "benchmarks.processes"]
    order = json.dumps([tool, str(tokenizer), few, inputs, str(output), options])
    if options.get("executor") == "ray":
        done = run_isolated(command, input=order)
    else:
        environment = os.environ | {"RAYON_NUM_THREADS": str(peers.WORKERS)}
        done = subprocess.run(command, input=order, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{tool} failed:\n{done.stderr}")
    cost = Cost(*json.loads(done.stdout.splitlines()[-1]))
    if cost.wall <= 0 and tool != "megatok_merge":  # of a merge, only the memory is shown
        raise SystemExit(f"The time of {tool} is lost in the noise. Raise --share.")
    return cost


def _clocks() -> list[float]:
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = time.process_time()
    return [time.perf_counter(), own + workers.ru_utime + workers.ru_stime, own]


def _timed(call: Callable[[], object]) -> list[float]:
    before = _clocks()
    call()
    return _less(_clocks(), before)


def _timed_without_loading(call: Callable[[], object]) -> list[float]:
    """megatok's time to load an engine varies by more than all else that its main process does."""
    from megatok.data.run.job import Job

    loads, prepare = [], Job.prepare
    with mock.patch.object(Job, "prepare", lambda job: loads.append(_timed(lambda: prepare(job)))):
        times = _timed(call)
    return reduce(_less, loads, times)


def _less(times: list[float], others: list[float]) -> list[float]:
    return [mine - other for mine, other in zip(times, others, strict=True)]


def _measure_here(
    tool: str, tokenizer: str, few: list[str], inputs: list[str], output: str, options: Any
) -> Cost:
    def call(files: list[str], timer: Callable[..., list[float]]) -> list[float]:
        shutil.rmtree(output, ignore_errors=True)
        Path(output).mkdir()
        return timer(lambda: getattr(peers, tool)(tokenizer, files, output, **options))

    timer = _timed_without_loading if tool.startswith("megatok") else _timed
    with cluster_of(peers.WORKERS) if options.get("executor") == "ray" else nullcontext():
        first, fixed, whole = call(few, _timed), call(few, timer), call(inputs, timer)
    # getrusage would count the memory of the process that started this one.
    own_peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    peaks = [int(own_peak), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]
    megabytes = (kibibytes * 1024 / 1e6 for kibibytes in peaks)
    return Cost(first[0], *_less(whole, fixed), *megabytes)


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.load(sys.stdin))))
