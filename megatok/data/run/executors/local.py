"""Worker processes on this machine.

The standard library's pools share one result pipe, so a worker that is killed while it writes
leaves the parent waiting for ever. Here each worker has a socket of its own, which closes with it.
"""

import ctypes
import gc
import multiprocessing
import os
import queue
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from megatok.errors import MegatokError, RunError

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def available_cpus() -> int:
    """The CPUs that this process may use, under its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # noqa: PTH123
        quota, period = map(int, limit.read().split())
        cpus = min(cpus, -(-quota // period))
    return cpus


class _Interim(NamedTuple):
    """What a worker says before its answer."""

    news: object


class LocalExecutor:
    def __init__(self, parallelism: int) -> None:
        self.parallelism = parallelism
        self.idle: queue.SimpleQueue[tuple[BaseProcess, Connection]] = queue.SimpleQueue()
        self.threads = ThreadPoolExecutor(parallelism)

    def submit(self, assignment: object, report: Callable[[Any], None]) -> Future[Any]:
        return self.threads.submit(self._call, assignment, report)

    def _call(self, assignment: object, report: Callable[[Any], None]) -> Any:
        process, channel = worker = self.idle.get()
        try:
            channel.send(assignment)
            while isinstance(answer := channel.recv(), _Interim):
                report(answer.news)
        except (EOFError, OSError) as error:
            process.join(5)
            raise RunError(
                f"A worker died with exit code {process.exitcode} while reading {assignment}. "
                "If memory ran out, lower --workers. Then run the same command again."
            ) from error
        finally:
            self.idle.put(worker)
        if isinstance(answer, BaseException):
            raise answer
        return answer


@contextmanager
def local_executor(work: Callable[..., Any], processes: int) -> Iterator[LocalExecutor]:
    # A fork shares the loaded vocabulary and engine, and starts at once.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    executor = LocalExecutor(processes)
    with ExitStack() as channels, executor.threads, ExitStack() as running:
        # The threads end after the workers, which they may be waiting for, and before the channels.
        for _ in range(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, theirs, os.getpid()), daemon=True)
            with theirs, signals_held():
                process.start()
                channels.enter_context(ours)
                running.callback(_stop, process)
            executor.idle.put((process, ours))
        running.callback(executor.threads.shutdown, wait=False, cancel_futures=True)
        yield executor


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the end of the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(process: BaseProcess) -> None:
    process.kill()
    process.join()


def _serve(work: Callable[..., Any], channel: Connection, parent: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach the whole group. They stay blocked here, as they were
    # at the fork, so that the parent alone answers them; it takes its workers with it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.freeze()  # or each full collection walks the vocabularies, and copies their pages
    if pyarrow := sys.modules.get("pyarrow"):
        # Arrow's own pool gives its pages back between calls, and has them cleared again.
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            assignment = channel.recv()
            try:
                answer = work(assignment, lambda news: channel.send(_Interim(news)))
            except MegatokError as error:
                answer = error
            except MemoryError:
                answer = RunError(f"A worker ran out of memory on {assignment}. Lower --workers.")
            except Exception:
                answer = RuntimeError(f"A worker failed:\n{traceback.format_exc()}")
            channel.send(answer)
