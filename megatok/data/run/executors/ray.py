"""Pieces as tasks on a Ray cluster. Its nodes must see the inputs under the same names."""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from megatok.data.reading.pieces import Piece
from megatok.data.run.worker import Result, Worker
from megatok.errors import MegatokError, RunError, first_line, import_extra

_RETRIES = 10
_CENSUS_SECONDS = 5
CONNECT_SECONDS = 20  # a job script may have started the head only just now

# Ray keeps its processes between tasks, so the tokenizer and engine are built once in each.
_worker_of_run: dict[str, Worker] = {}


class RayExecutor:
    def __init__(self, ray: Any, worker: Worker) -> None:
        self._ray, self._run = ray, secrets.token_hex(8)
        self._worker = ray.put(worker)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(
            _run
        )
        self._cpus, self._counted_at = 1, -float("inf")

    @property
    def parallelism(self) -> int:
        if time.monotonic() - self._counted_at > _CENSUS_SECONDS:  # nodes come and go
            self._cpus = max(int(self._ray.cluster_resources().get("CPU", 1)), 1)
            self._counted_at = time.monotonic()
        return self._cpus

    def submit(self, piece: Piece) -> Future[Result]:
        future: Future[Result] = Future()
        # In a list, or Ray would fetch and unpickle the worker for every task.
        reference = self._task.remote(self._run, [self._worker], piece)
        reference.future().add_done_callback(lambda done: _relay(done, future, reference))
        return future


def _relay(done: Future[Any], future: Future[Result], reference: object) -> None:
    """`reference` is held until here, so that Ray can still redo a task whose node died."""
    if error := done.exception():
        cause = first_line(getattr(error, "cause", error))
        future.set_exception(RunError(f"A Ray task failed: {cause} The same command resumes."))
    elif isinstance(answer := done.result(), MegatokError):
        future.set_exception(answer)
    else:
        future.set_result(answer)


def _run(run: str, worker: list[Any], piece: Piece) -> Result | MegatokError:
    import ray

    try:
        if run not in _worker_of_run:
            _worker_of_run.clear()
            _worker_of_run[run] = ray.get(worker[0])
        return _worker_of_run[run](piece)
    except MegatokError as error:
        return error


@contextmanager
def ray_executor(worker: Worker, address: str | None) -> Iterator[RayExecutor]:
    """Uses the caller's connection if there is one. Without an address, Ray finds or starts one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", extra="ray")
    connects = not ray.is_initialized()
    if connects:
        try:
            _wait_for_head(address or "auto")
            ray.init(address=address, include_dashboard=False, logging_level="warning")
        except (OSError, RuntimeError, ValueError) as error:
            raise RunError(
                f"Cannot reach a Ray cluster at {address}: {first_line(error)} Check --ray-address."
            ) from error
    try:
        yield RayExecutor(ray, worker)
    finally:
        if connects:
            ray.shutdown()


def _wait_for_head(address: str) -> None:
    """Left to itself, Ray goes on trying a wrong address for many minutes."""
    head = urlsplit(address if "://" in address else f"//{address}")
    deadline = time.monotonic() + CONNECT_SECONDS
    while head.port:  # "auto" and "local" have none
        try:
            socket.create_connection((head.hostname, head.port), CONNECT_SECONDS).close()
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
