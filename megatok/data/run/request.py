"""What a run is asked to do, whichever kind of output it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatok.checks import whole_number
from megatok.data.reading.fields import not_kept_note
from megatok.data.reading.input_files import InputFile
from megatok.data.reading.reader import check_shard
from megatok.data.reading.selection import check_options_used
from megatok.data.run.job import Job
from megatok.data.run.schedule import Scheduler, StartExecutor
from megatok.data.store.manifest import Manifest
from megatok.data.store.writer import Progress
from megatok.errors import ConfigError, RecordError

# A run stops early only if the rest of its input could not make up for what it has skipped,
# even by holding this many times as many records for its size.
_DENSITY_MARGIN = 4
_MOST_PARTS = 1_000_000  # more are refused before the inputs are cut, which would take minutes


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    locations: Sequence[str]
    """The output's prefix or folder; then, with a holdout, that of the held-out records."""
    shard: tuple[int, int] | None
    part_bytes: int | None
    follow_changes: bool
    append: bool
    max_bad_fraction: float | None
    start_executor: StartExecutor
    progress: Callable[[Progress], None] | None

    def __post_init__(self) -> None:
        if (self.job.holdout is None) != (len(self.locations) == 1):
            raise ConfigError("--holdout and --holdout-output go together. Give both, or neither.")
        if self.shard:
            check_shard(*self.shard)
        if self.part_bytes is not None:
            whole_number("part_bytes", self.part_bytes, least=1)
        if (fraction := self.max_bad_fraction) is not None:
            if not 0 <= fraction <= 1:
                raise ConfigError(f"--max-bad-fraction is {fraction}. Give a number from 0 to 1.")
            if self.job.reading.on_bad_record != "skip":
                raise ConfigError("--max-bad-fraction caps skipping. Add --on-bad-record skip.")

    def check_part_bytes(self, files: Sequence[InputFile]) -> None:
        total = sum(file.size or 0 for file in files)
        if self.part_bytes and total // self.part_bytes > _MOST_PARTS:
            raise ConfigError(
                f"--part-bytes {self.part_bytes:,} would cut {total:,} bytes into "
                f"{total // self.part_bytes:,} parts. Give a size with its unit, as in 256M."
            )

    def check_whole(self, manifests: Sequence[Sequence[Manifest]]) -> None:
        """Judge a whole output, of which a shard or a folder's new parts are only some.

        `manifests` has those of each of `locations`.
        """
        whole = manifests[0][0]
        check_options_used(self.job.reading, whole.notes, whole.counts.records)
        if not whole.counts.records:
            raise RecordError(
                "The inputs hold no record, so there is nothing to write. Check them."
            )
        if whole.counts.records == whole.counts.filtered:
            raise RecordError(
                f"None of the {whole.counts.records:,} records meets --where, so there is nothing "
                "to write. Check the names of the fields, and the values."
            )
        self._check_tokens(manifests)
        for field in self.job.reading.keep_fields:
            lacking = sum(own[0].notes.get(not_kept_note(field), 0) for own in manifests)
            if lacking == sum(own[0].counts.documents for own in manifests):
                raise ConfigError(
                    f"--keep-fields names {field!r}, but none of the {lacking:,} documents has "
                    "that field. Check its spelling, or drop it."
                )

    def _check_tokens(self, manifests: Sequence[Sequence[Manifest]]) -> None:
        """Megatron cannot open a dataset that has none."""
        for number, name in enumerate(self.job.output_names):
            sides = [own[number] for own in manifests]
            tokens = [side.counts.tokens for side in sides]
            documents = sum(side.counts.documents for side in sides)
            if not any(tokens):
                raise RecordError(
                    f"All {documents:,} documents of {name} are empty, so there is nothing to "
                    "train on. Check the inputs, and which field holds their text."
                )
            if not all(tokens):
                raise RecordError(
                    f"--holdout {self.job.holdout:g} sets aside {'none' if tokens[0] else 'all'} "
                    f"of the {sum(tokens):,} tokens. Choose another fraction. A text always gets "
                    "the same side, so data that was split before needs a larger one to be split "
                    "again, or if it was held out, a smaller one."
                )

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
        if self.max_bad_fraction is None or not skipped:
            return
        if skipped / allowed_for > self.max_bad_fraction:
            raise RecordError(
                f"{skipped:,} of {records:,} records are bad, which is over --max-bad-fraction "
                f"{self.max_bad_fraction:g}. Raise that, or run without --on-bad-record skip to "
                "see why. Finished parts are kept."
            )
