"""What a run is asked to do, and what it reports, whichever kind of output it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from megatok.checks import whole_number
from megatok.data.remote import is_remote
from megatok.data.run.job import Job
from megatok.data.run.schedule import Scheduler, StartExecutor
from megatok.data.store.manifest import Manifest
from megatok.data.store.writer import Progress
from megatok.errors import ConfigError, RecordError
from megatok.tokenizer.engines.encoder import reference_share

# A run stops early only if the rest of its input could not make up for what it has skipped,
# even by holding this many times as many records for its size.
_DENSITY_MARGIN = 4


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    locations: Sequence[str]
    """The output's prefix or folder; then, with a holdout, that of the held-out records."""
    shard: tuple[int, int] | None
    part_bytes: int | None
    follow_changes: bool
    max_bad_fraction: float | None
    start_executor: StartExecutor
    progress: Callable[[Progress], None] | None

    def __post_init__(self) -> None:
        if (self.job.holdout is None) != (len(self.locations) == 1):
            raise ConfigError("--holdout and --holdout-output go together. Give both, or neither.")
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            index, count = self.shard
            raise ConfigError(
                f"There is no shard {index}/{count}. Give I/N with I from 0 to N - 1."
            )
        if self.part_bytes is not None:
            whole_number("part_bytes", self.part_bytes, least=1)
        if (fraction := self.max_bad_fraction) is not None:
            if not 0 <= fraction <= 1:
                raise ConfigError(f"--max-bad-fraction is {fraction}. Give a number from 0 to 1.")
            if self.job.reading.on_bad_record != "skip":
                raise ConfigError("--max-bad-fraction caps skipping. Add --on-bad-record skip.")

    def check_skipped(self, manifests: Sequence[Manifest]) -> None:
        """Judge new output before it is published, by one manifest for each of `locations`."""
        counts = manifests[0].counts
        skipped = sum(manifest.counts.skipped for manifest in manifests)
        if skipped and skipped == counts.records - counts.filtered:
            raise RecordError(
                f"All {skipped:,} records are bad, so there is nothing to write. "
                "Run without --on-bad-record skip to see why."
            )
        self._check_fraction(skipped, counts.records, allowed_for=counts.records)

    def check_skipped_so_far(self, scheduler: Scheduler) -> None:
        made, total = scheduler.made, scheduler.total_bytes
        if total and made.stored_bytes:
            expected = made.records * total / made.stored_bytes
            self._check_fraction(made.skipped, made.records, allowed_for=_DENSITY_MARGIN * expected)

    def _check_fraction(self, skipped: int, records: int, *, allowed_for: float) -> None:
        if self.max_bad_fraction is not None and skipped > self.max_bad_fraction * allowed_for:
            raise RecordError(
                f"{skipped:,} of {records:,} records are bad, which is over --max-bad-fraction "
                f"{self.max_bad_fraction:g}. Raise that, or run without --on-bad-record skip to "
                "see why. Finished parts are kept."
            )


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a run wrote. `prefixes` and `manifests` have an entry for each dataset."""

    prefixes: list[str]
    manifests: list[Manifest]
    """Of a whole dataset folder if it is finished, and else of the parts of this run's shard."""
    skipped_file: Path | str | None
    """A str if it is a URL."""
    engine: str
    engine_reason: str
    resumed_records: int
    """Those that earlier runs had done."""
    input_bytes: int
    """Read in this run, after decompression."""
    seconds: float
    reference_share: str | None = None
    """A sentence on how much text the reference took over from the engine, if that is over 1%."""
    held_out_prefixes: list[str] = field(default_factory=list)
    held_out_manifests: list[Manifest] = field(default_factory=list)
    parts: int = 0
    """In a dataset folder."""
    made_parts: int = 0
    """Of those, how many this run made."""
    missing_parts: int = 0
    """Of those, how many other shards have yet to write. Until then the folder is unfinished."""

    @classmethod
    def of(
        cls,
        job: Job,
        scheduler: Scheduler,
        prefixes: list[list[str]],
        manifests: list[list[Manifest]],
    ) -> "Summary":
        """`prefixes` and `manifests` have a list for each of the request's locations."""
        records = sum(manifest.counts.records for manifest in manifests[0][:1])
        skipped_file: Path | str | None = None
        if manifests[0] and manifests[0][0].counts.skipped:
            location = f"{prefixes[0][0]}.skipped"
            skipped_file = location if is_remote(location) else Path(location)
        return cls(
            prefixes=prefixes[0],
            manifests=manifests[0],
            held_out_prefixes=list(chain(*prefixes[1:])),
            held_out_manifests=list(chain(*manifests[1:])),
            skipped_file=skipped_file,
            engine=job.encoder.name,
            engine_reason=job.encoder.reason,
            reference_share=reference_share(scheduler.made.usage),
            resumed_records=records - scheduler.made.records,
            input_bytes=scheduler.made.input_bytes,
            seconds=0,
        )
