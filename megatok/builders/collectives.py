"""Passing small messages between ranks, so that no rank waits for one that has failed."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from megatok import errors
from megatok.errors import ConfigError, MegatokError, RunError, first_line, import_extra
from megatok.tokenizer.core.layout import as_ranges

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

_RUNS_SHOWN = 8


class Ranks:
    """The members of a process group. A process without a group is the only member of its own.

    Every member must make the same calls in the same order. Messages are msgpack, not pickles.
    """

    def __init__(self, group: Any = None) -> None:
        self._torch = import_extra("torch", extra="torch")
        self._distributed = distributed = self._torch.distributed
        self._group = group
        self.members = [0]
        """The global rank of each member, which is what users know them by."""
        self.is_first = True
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        if distributed.get_rank(group) < 0:
            raise ConfigError(
                f"Rank {distributed.get_rank()} is not in the given process group. Call this only "
                "on the group's members."
            )
        if distributed.get_backend(group) != "fake":  # its peers are simulated, and say nothing
            self._group = group or distributed.group.WORLD
            self.members = distributed.get_process_group_ranks(self._group)
            self.is_first = distributed.get_rank(group) == 0

    @classmethod
    def joined(cls, group: Any = None) -> "Ranks":
        """The same, but refusing a process that was started with peers and has not met them."""
        ranks, started = cls(group), os.environ.get("WORLD_SIZE", "1")
        if started not in ("", "1") and not ranks._distributed.is_initialized():
            raise ConfigError(
                f"WORLD_SIZE is {started}, but there is no process group yet. Call "
                "torch.distributed.init_process_group first."
            )
        return ranks

    def together(self, work: Callable[[], T]) -> T:
        """The result of `work` on this rank. If it raises on any rank, this raises on all."""
        if len(self.members) == 1:
            return work()
        cause, failure = None, None
        try:
            result = work()
        except Exception as error:
            cause, failure = error, _describe(error)
        failures = {rank: tuple(each) for rank, each in self.gather(failure).items() if each}
        if not failures:
            return result
        kinds = ranks_by_value(failures)
        lines = [f"Failed on {ranks}: {message}" for (_, message), ranks in kinds.items()]
        error_type: type[MegatokError] = getattr(errors, next(iter(kinds))[0])
        raise error_type("\n".join(lines[:_RUNS_SHOWN])) from cause

    def from_first(self, work: Callable[[], T]) -> T:
        """The result of `work` on the first rank, which alone runs it. It must be plain data."""
        message = self.together(lambda: msgspec.msgpack.encode(work()) if self.is_first else b"")
        if len(self.members) > 1:
            size = self._gather_sizes(message)[0]
            buffer = self._buffer(message, size)
            with _peers_may_leave():
                self._distributed.broadcast(buffer, src=self.members[0], group=self._group)
            message = buffer.cpu().numpy().tobytes()
        result: T = msgspec.msgpack.decode(message)
        return result

    def gather(self, value: Any) -> dict[int, Any]:
        """Each member's plain `value`, by global rank."""
        if len(self.members) == 1:
            return {self.members[0]: value}
        message = msgspec.msgpack.encode(value)
        sizes = self._gather_sizes(message)
        rows = self._all_gather(self._buffer(message, max(sizes))).numpy()
        return {
            rank: msgspec.msgpack.decode(row[:size].tobytes())
            for rank, row, size in zip(self.members, rows, sizes, strict=True)
        }

    def _gather_sizes(self, message: bytes) -> list[int]:
        size = self._torch.tensor([len(message)], device=self._device())
        return list(self._all_gather(size).flatten().tolist())

    def _all_gather(self, own: Any) -> Any:
        rows = own.new_empty((len(self.members), *own.shape))
        with _peers_may_leave():
            self._distributed.all_gather(list(rows), own, group=self._group)
        return rows.cpu()

    def _buffer(self, message: bytes, size: int) -> Any:
        filled = bytearray(message.ljust(size, b"\0"))
        return self._torch.frombuffer(filled, dtype=self._torch.uint8).to(self._device())

    def _device(self) -> Any:
        kind = device_type(self._distributed.get_backend_config(self._group))
        if kind == "cpu":
            return self._torch.device(kind)
        current = self._torch.get_device_module(kind).current_device
        return self._group.bound_device_id or self._torch.device(kind, current())


def device_type(backend_config: str) -> str:
    """Where a group's tensors must lie, given torch's 'cuda:nccl' or 'cpu:gloo,cuda:nccl'."""
    kinds = [pair.partition(":")[0] for pair in backend_config.split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def ranks_by_value(values: Mapping[int, Key]) -> dict[Key, str]:
    """Each distinct value with the ranks that have it, as in 'ranks 0-2, 5'."""
    holders: dict[Key, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    return {value: _name_ranks(ranks) for value, ranks in holders.items()}


def _name_ranks(ranks: list[int]) -> str:
    runs = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in as_ranges(ranks)]
    rest = f", ... ({len(ranks)} in all)" if len(runs) > _RUNS_SHOWN else ""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(runs[:_RUNS_SHOWN])}{rest}"


def _describe(error: Exception) -> tuple[str, str]:
    """The name of the nearest of our error types, and the message."""
    if isinstance(error, MegatokError):
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        name, message = kind.__name__, str(error)
    else:
        name, message = RunError.__name__, f"{type(error).__name__}: {first_line(error)}"
    return name, message.encode(errors="backslashreplace").decode()  # paths may not be UTF-8


@contextmanager
def _peers_may_leave() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"Lost touch with another rank: {first_line(error)} Look for the cause in the other "
            "ranks' logs, and check that every rank of the group makes this call."
        ) from error
