"""What a job trains on, and what of that a resumed job must find again."""

import math
from collections.abc import Iterator

import msgspec

from megatok.data.blends.regrouping import Member
from megatok.data.blends.snapshot import Snapshot
from megatok.data.store.pairs import sampled_checksum
from megatok.errors import MismatchError, first_few
from megatok.io import storage
from megatok.io.urls import is_remote, without_secrets

_SHOWN = 8


class JobDataset(msgspec.Struct, frozen=True):
    """One dataset of a blend."""

    path: str
    weight: float | None
    snapshot: Snapshot | None = None
    """None for what only the script can read, such as JSON Lines."""
    checksum: str | None = None
    """Of such a file, if it is a local one."""
    is_pair: bool = True
    """Whether stock Megatron would read the same dataset at `path`."""

    @classmethod
    def of(cls, member: Member) -> "JobDataset":
        (path, *others), weight, dataset = member
        if dataset is None:
            is_file = not is_remote(path) and storage.exists(path)
            return cls(path, weight, checksum=sampled_checksum([path]) if is_file else None)
        is_pair = not others and [pair.prefix for pair in dataset.pairs] == [path]
        return cls(dataset.name if others else path, weight, Snapshot.of(dataset), None, is_pair)

    def for_storing(self) -> "JobDataset":
        snapshot = self.snapshot and self.snapshot.for_storing()
        return msgspec.structs.replace(self, path=without_secrets(self.path), snapshot=snapshot)


class JobData(msgspec.Struct, frozen=True):
    blends: dict[str, list[JobDataset]]
    """By the names of `data.SPLITS`, or the one blend `data.ALL_SPLITS` that `--split` divides."""
    has_masks: bool
    split: list[tuple[float, float] | None] | None = None
    ordered_by: dict[str, int | None] = {}
    """The job's other settings that decide the order of its samples, by their names for users."""

    @property
    def entries(self) -> list[JobDataset]:
        return [entry for blend in self.blends.values() for entry in blend]

    def for_storing(self) -> "JobData":
        blends = {
            name: list(map(JobDataset.for_storing, each)) for name, each in self.blends.items()
        }
        return msgspec.structs.replace(self, blends=blends)

    def within(self, today: "JobData") -> "JobData":
        """This same data, where it lies today. Raises with the difference if it is not there."""
        if difference := next(self._differences(today), None):
            raise MismatchError(difference)
        blends = {
            name: list(map(_found_again, blend, today.blends[name]))
            for name, blend in self.blends.items()
        }
        return msgspec.structs.replace(today, blends=blends)

    def growth(self, today: "JobData") -> Iterator[str]:
        """What a job that keeps to this data leaves out of today's."""
        for then, now in zip(self.entries, today.entries, strict=True):
            if then.snapshot and now.snapshot:
                kept, present = len(then.snapshot.parts), len(now.snapshot.parts)
                if kept < present:
                    yield f"{without_secrets(now.path)} has grown from {kept:,} to {present:,}"

    def _differences(self, today: "JobData") -> Iterator[str]:
        if self.blends.keys() != today.blends.keys():
            yield f"it had data for {_listed(self.blends)}, and now for {_listed(today.blends)}"
        if self.split != today.split:
            yield f"--split was {_shares(self.split)}, and is now {_shares(today.split)}"
        for name, then in self.blends.items():
            now = today.blends.get(name, [])
            if len(then) != len(now):
                yield f"it had {_paths(then)} for {name}, and now has {_paths(now)}"
            elif not _same_weights(then, now):
                yield f"the weights for {name} were {_weights(then)}, and are now {_weights(now)}"


def _found_again(then: JobDataset, now: JobDataset) -> JobDataset:
    if then.snapshot and now.snapshot:
        snapshot = then.snapshot.within(now.snapshot)
        return JobDataset(now.path, then.weight, snapshot, None, now.is_pair)
    shown = without_secrets(now.path)
    if then.snapshot or now.snapshot or (then.checksum or then.path) != (now.checksum or shown):
        raise MismatchError(f"{shown} holds other data than {then.path} did")
    return msgspec.structs.replace(now, weight=then.weight)


def _normalized(blend: list[JobDataset]) -> list[float]:
    weights = [entry.weight for entry in blend if entry.weight is not None]
    total = math.fsum(weights) or 1
    return [weight / total for weight in weights]


def _same_weights(then: list[JobDataset], now: list[JobDataset]) -> bool:
    old, new = _normalized(then), _normalized(now)
    return len(old) == len(new) and all(map(math.isclose, old, new))


def _weights(blend: list[JobDataset]) -> str:
    return first_few([f"{share:.9g}" for share in _normalized(blend)], _SHOWN) or "not given"


def _paths(blend: list[JobDataset]) -> str:
    return f"{len(blend)} dataset(s), {first_few([without_secrets(e.path) for e in blend], _SHOWN)}"


def _listed(blends: dict[str, list[JobDataset]]) -> str:
    return " and ".join(blends)


def _shares(split: list[tuple[float, float] | None] | None) -> str:
    return ",".join(f"{span[1] - span[0]:.6g}" if span else "0" for span in split or ())
