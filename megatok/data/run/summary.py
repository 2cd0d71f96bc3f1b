"""What a run reports."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from megatok.data.reading.selection import in_order_of
from megatok.data.run.job import Job
from megatok.data.run.schedule import Scheduler
from megatok.data.store.manifest import Manifest
from megatok.io.urls import is_remote
from megatok.tokenizer.engines.encoder import reference_share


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
        for manifest in manifests[0]:
            manifest.notes = in_order_of(job.reading.conditions, manifest.notes)
        return cls(
            prefixes=prefixes[0],
            manifests=manifests[0],
            held_out_prefixes=list(chain(*prefixes[1:])),
            held_out_manifests=list(chain(*manifests[1:])),
            skipped_file=skipped_file,
            engine=job.engine[0],
            engine_reason=job.engine[1],
            reference_share=reference_share(scheduler.made.usage),
            resumed_records=records - scheduler.made.records,
            input_bytes=scheduler.made.input_bytes,
            seconds=0,
        )
