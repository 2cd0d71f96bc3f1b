"""Parts as tasks on a Ray cluster. Its nodes must see the inputs under the same names."""

import gc
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from megatok.errors import MegatokError, RunError, first_line, import_extra

_RETRIES = 10
_CENSUS_SECONDS = 5
_CANCEL_SECONDS = 30
CONNECT_SECONDS = 20  # a job script may have started the head only just now

# Ray keeps its processes between tasks, so the tokenizer and engine are built once in each.
_work_of_run: dict[str, Callable[..., Any]] = {}


class RayExecutor:
    def __init__(self, ray: Any, work: Callable[..., Any]) -> None:
        self._ray, self._run = ray, secrets.token_hex(8)
        self._work = ray.put(work)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(
            _run
        )
        self._unfinished: set[Any] = set()  # held, so that Ray can redo a task whose node died
        self._cpus, self._counted_at = 1, -float("inf")

    @property
    def parallelism(self) -> int:
        if time.monotonic() - self._counted_at > _CENSUS_SECONDS:  # nodes come and go
            self._cpus = max(int(self._ray.cluster_resources().get("CPU", 1)), 1)
            self._counted_at = time.monotonic()
        return self._cpus

    def submit(self, assignment: object, report: Callable[[Any], None]) -> Future[Any]:
        """A task is heard of only at its end, so `report` is not called."""
        future: Future[Any] = Future()

        def relay(done: Future[Any]) -> None:
            self._unfinished.discard(reference)
            if error := done.exception():
                cause = first_line(getattr(error, "cause", error))
                failure = RunError(f"A Ray task failed: {cause} Run the same command again.")
                future.set_exception(failure)
            elif isinstance(answer := done.result(), MegatokError):
                future.set_exception(answer)
            else:
                future.set_result(answer)

        # In a list, or Ray would fetch and unpickle the work for every task.
        reference = self._task.remote(self._run, [self._work], assignment)
        self._unfinished.add(reference)
        reference.future().add_done_callback(relay)
        return future

    def cancel(self) -> None:
        """Tasks write files, so none may outlive a run that has failed."""
        if references := list(self._unfinished):
            for reference in references:
                self._ray.cancel(reference, force=True)
            self._ray.wait(references, num_returns=len(references), timeout=_CANCEL_SECONDS)


def _run(run: str, work: list[Any], assignment: object) -> Any:
    import ray

    try:
        if run not in _work_of_run:
            _work_of_run.clear()
            gc.unfreeze()
            _work_of_run[run] = ray.get(work[0])
            gc.freeze()  # or each full collection walks the vocabulary
        return _work_of_run[run](assignment, lambda news: None)
    except MegatokError as error:
        return error


@contextmanager
def ray_executor(work: Callable[..., Any], address: str | None) -> Iterator[RayExecutor]:
    """Uses the caller's connection if there is one. Without an address, Ray finds or starts one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", extra="ray")
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                _wait_for_head(address or "auto")
                ray.init(address=address, include_dashboard=False, logging_level="warning")
            except (OSError, RuntimeError, ValueError) as error:
                raise RunError(
                    f"Cannot reach a Ray cluster at {address}: {first_line(error)} "
                    "Check --ray-address."
                ) from error
            cleanup.callback(ray.shutdown)
        executor = RayExecutor(ray, work)
        cleanup.callback(executor.cancel)
        yield executor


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
