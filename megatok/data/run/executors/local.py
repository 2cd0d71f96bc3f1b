"""Worker processes on this machine.

The standard library's pools share one result pipe, so a worker that is killed while it writes
leaves the parent waiting for ever. Here each worker has a socket of its own, which closes with it.
"""

import ctypes
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from megatok.data.reading.pieces import Piece
from megatok.data.run.worker import Result, Worker
from megatok.errors import MegatokError, RunError

_SIZE = struct.Struct("Q")
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def available_cpus() -> int:
    """The CPUs that this process may use, under its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # noqa: PTH123
        quota, period = map(int, limit.read().split())
        cpus = min(cpus, -(-quota // period))
    return cpus


class LocalExecutor:
    def __init__(self, parallelism: int) -> None:
        self.parallelism = parallelism
        self.idle: queue.SimpleQueue[tuple[BaseProcess, socket.socket]] = queue.SimpleQueue()
        self.threads = ThreadPoolExecutor(parallelism)

    def submit(self, piece: Piece) -> Future[Result]:
        return self.threads.submit(self._call, piece)

    def _call(self, piece: Piece) -> Result:
        process, channel = worker = self.idle.get()
        try:
            _send(channel, piece)
            answer: Result | BaseException = _receive(channel)
        except (EOFError, OSError) as error:
            process.join(5)
            raise RunError(
                f"A worker died with exit code {process.exitcode} while reading {piece.source}. "
                "If memory ran out, lower --workers. The same command resumes the run."
            ) from error
        finally:
            self.idle.put(worker)
        if isinstance(answer, BaseException):
            raise answer
        return answer


@contextmanager
def local_executor(worker: Worker, processes: int) -> Iterator[LocalExecutor]:
    # A fork shares the loaded vocabulary and engine, and starts at once.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    executor = LocalExecutor(processes)
    with ExitStack() as channels, ExitStack() as running:
        channels.callback(executor.threads.shutdown, cancel_futures=True)
        for _ in range(processes):
            ours, theirs = socket.socketpair()
            process = context.Process(
                target=_serve, args=(worker, theirs, os.getpid()), daemon=True
            )
            with theirs, signals_held():
                process.start()
                running.callback(_stop, process, ours)
            executor.idle.put((process, ours))
        yield executor


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the end of the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(process: BaseProcess, channel: socket.socket) -> None:
    process.kill()
    process.join()
    channel.close()


def _serve(worker: Worker, channel: socket.socket, parent: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach the whole group. They stay blocked here, as they were
    # at the fork, so that the parent alone answers them; it takes its workers with it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            piece = _receive(channel)
            try:
                answer: Result | Exception = worker(piece)
            except MegatokError as error:
                answer = error
            except MemoryError:
                answer = RunError(f"A worker ran out of memory on {piece.source}. Lower --workers.")
            except Exception:
                answer = RuntimeError(f"A worker failed:\n{traceback.format_exc()}")
            _send(channel, answer)


def _send(channel: socket.socket, message: object) -> None:
    """Arrays travel beside the pickle, so that they are not copied into it and out again."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    channel.sendall(b"".join(map(_SIZE.pack, (len(parts), *map(len, parts)))))
    for part in parts:
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    (count,) = _SIZE.unpack(_read(channel, _SIZE.size))
    sizes = _SIZE.iter_unpack(_read(channel, _SIZE.size * count))
    pickled, *buffers = (_read(channel, size) for (size,) in sizes)
    return pickle.loads(pickled, buffers=buffers)


def _read(channel: socket.socket, size: int) -> memoryview:
    rest = whole = np.empty(size, np.uint8).data  # unlike a bytearray, not zeroed first
    while rest:
        if not (received := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return whole
