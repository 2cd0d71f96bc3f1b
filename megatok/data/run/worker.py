"""What a worker does with a part: read it, encode it, and write it, with its manifest last."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import contains
from typing import Any

import numpy as np

from megatok.checks import replace_surrogates
from megatok.data.reading.batches import BadRecord, Batch
from megatok.data.reading.fields import kept_fields
from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import lines_before
from megatok.data.reading.selection import hold_out, hold_out_texts
from megatok.data.reading.stored.documents import StoredDocuments
from megatok.data.reading.stored.files import StoredFile
from megatok.data.reading.stored.outlines import Outline
from megatok.data.run.documents import encode_batch
from megatok.data.run.job import Job
from megatok.data.run.parts import Assignment
from megatok.data.run.schedule import Report, Tally
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.manifest import Counts, Input, LineRange, Manifest, library_versions
from megatok.data.store.sources import OUTLINE_FIELD, SourceRun
from megatok.data.store.staging import Spool, Staging
from megatok.data.store.writer import PairWriter
from megatok.errors import FileError, RecordError


@dataclass(frozen=True)
class Worker:
    job: Job
    folders: Sequence[DatasetFolder]
    """Where parts go; then, with a holdout, where their held-out records go."""
    is_lasting: bool = False
    """Whether the parts are kept, so that later runs must be able to tell if an input changed."""

    def __call__(self, assignment: Assignment, report: Report) -> tuple[Tally, None]:
        tally = Tally()
        try:
            self._make(assignment, tally, report)
        except FileError:
            # A run that finishes a folder clears away what slower ones are still writing.
            if not all(self._is_finished(folder, assignment) for folder in self.folders):
                raise
        return tally, None

    def _make(self, assignment: Assignment, tally: Tally, report: Report) -> None:
        job, shares = self.job, assignment.shares
        checksums = [share.checksum() for share in shares] if self.is_lasting else []
        with ExitStack() as stagings:
            parts = [
                _PartWriter(job, stagings.enter_context(folder.staging(assignment.name)))
                for folder in self.folders
            ]
            for batch in assignment.batches(job.reading):
                tally.count(batch)
                sides = self._split(batch)
                for part, side in zip(parts, sides, strict=True):
                    part.add(side, tally.usage)
                parts[0].held_out += sum(side.records_read for side in sides[1:])
                bad = [record for side in sides for record in side.bad_records()]
                check_none_bad(bad, job.reading)
                tally.skipped += len(bad)
                report(tally)
            for part, folder in zip(parts, self.folders, strict=True):
                if not self._is_finished(folder, assignment):  # a finished part never changes
                    part.publish(folder, assignment, checksums)

    def _split(self, batch: Batch) -> list[Batch]:
        """The batch and, with a holdout, the records that were taken out of it."""
        samples, keys, fraction = self.job.samples, self.job.reading.json_keys, self.job.holdout
        if fraction is None:
            return [batch]
        if samples:
            return [batch, hold_out(batch, fraction, samples.content)]
        return [batch, hold_out_texts(batch, fraction, keys[0] if keys else "text")]

    def _is_finished(self, folder: DatasetFolder, assignment: Assignment) -> bool:
        return bool(folder.read_manifests(assignment.name, self.job.output_names))


def check_none_bad(bad: Sequence[BadRecord], reading: Reading) -> None:
    """Raise for the first of a batch's bad records, unless they are to be skipped."""
    if bad and reading.on_bad_record == "error":
        first = bad[0]
        if first.counted_from:
            first = first.in_whole_file(lines_before(first.share, reading))
        raise RecordError(f"{first} (--on-bad-record skip goes on, and lists such records.)")


def check_unchanged(shares: Sequence[Share]) -> None:
    for file in {id(file): file for file, _ in shares}.values():  # once for all of its ranges
        if file.changed():
            raise FileError(f"{file} changed during the run. Start the run again.")


def stored_name(file: InputFile) -> str:
    """A file's name as manifests hold it: without a URL's secrets, and valid as UTF-8."""
    return replace_surrogates(str(file))


class _PartWriter:
    """One part in one folder: a pair for each output, and the counts for their manifests."""

    def __init__(self, job: Job, staging: Staging) -> None:
        self._job, self._staging = job, staging
        self._pairs = [PairWriter(staging, output.name, output.dtype) for output in job.outputs]
        self._notes = [Counter[str]() for _ in job.outputs]
        self._empty = [0 for _ in job.outputs]
        self._lines = Counter[Share]()
        self._records = self._skipped = self._filtered = self.held_out = 0

    def add(self, batch: Batch, usage: Counter[str]) -> None:
        encoded = encode_batch(self._job, batch, usage)
        sources = list(_sources(batch, _fields(batch, self._job.reading, encoded.fields)))
        for number, output in enumerate(self._job.outputs):
            documents = encoded.documents[number]
            own = (
                list(_outlined(sources, encoded.outlines[number])) if encoded.outlines else sources
            )
            self._pairs[number].add(documents, None if output.content == "mask" else own)
            self._notes[number].update(+encoded.notes[number])
            self._notes[number].update(batch.notes)  # a condition that removes nothing is told too
            self._empty[number] += int(np.count_nonzero(documents.sizes == 0))
        for bad in batch.bad_records():
            file = bad.share.file
            self._pairs[0].add_skipped(
                stored_name(file), bad.unit, bad.number, bad.cause, bad.counted_from, file.size
            )
            self._skipped += 1
        for extent in batch.extents:
            if extent.unit == "line" and len(extent.share.bytes) < (extent.share.file.size or 0):
                self._lines[extent.share] += extent.count
        self._records += batch.records_read
        self._filtered += batch.filtered

    def publish(self, folder: DatasetFolder, assignment: Assignment, checksums: list[str]) -> None:
        inputs = [Input(stored_name(file), file.size) for file, _ in assignment.shares]
        line_ranges = [
            LineRange(stored_name(file), file.size or 0, held.start, held.stop, lines)
            for (file, held), lines in self._lines.items()
        ]
        files: dict[str, Spool | None] = {}
        for number, output in enumerate(self._job.outputs):
            pair = self._pairs[number]
            manifest = Manifest(
                content=output.content,
                dtype=output.dtype.name,
                counts=self._counts(pair, self._empty[number]),
                notes=dict(sorted(self._notes[number].items())),
                policy=output.policy,
                engine=self._job.engine[0],
                libraries=library_versions(),
                inputs=inputs,
                input_checksums=checksums,
                line_ranges=line_ranges,
                tokenizer=self._job.tokenizer_record,
            )
            files |= pair.finish(folder.prefix(assignment.name, output.name), manifest)
        self._staging.publish(files)

    def _counts(self, pair: PairWriter, empty: int) -> Counts:
        counts = Counts(
            records=self._records + self.held_out,
            written=pair.documents - empty,
            empty=empty,
            skipped=self._skipped,
            filtered=self._filtered,
            held_out=self.held_out,
            documents=pair.documents,
            sequences=pair.sequences,
            tokens=pair.tokens,
        )
        if not counts.add_up():
            raise AssertionError(f"Records have gone missing: {counts}")
        return counts


def _fields(
    batch: Batch, reading: Reading, from_format: list[dict[str, Any]] | None
) -> list[dict[str, Any]] | None:
    """What is kept of each record beside its file and line, if anything is."""
    if not reading.keep_fields and not any(from_format or ()):
        return None
    fields = list(map(dict, from_format)) if from_format else [{} for _ in batch.records]
    for name, column in kept_fields(batch, reading.keep_fields).items():
        for kept, value in zip(fields, column, strict=True):
            if value is not None and name not in kept:
                kept[name] = value
    return fields


def _sources(batch: Batch, fields: list[dict[str, Any]] | None) -> Iterator[SourceRun]:
    """One for each share that has a document in the batch. A stored document keeps its first."""
    which, numbers = batch.origins()
    bounds = np.searchsorted(which, np.arange(len(batch.extents) + 1)).tolist()
    for share, group in groupby(range(len(batch.extents)), key=lambda at: batch.extents[at].share):
        places = list(group)
        extent, own = batch.extents[places[0]], slice(bounds[places[0]], bounds[places[-1] + 1])
        if isinstance(share.file, StoredFile):
            for at in places:
                segment, own = batch.segments[at], slice(bounds[at], bounds[at + 1])
                if isinstance(segment, StoredDocuments):
                    indices = numbers[own] - batch.extents[at].before - 1
                    yield from segment.sources_of(indices, fields and fields[own])
        elif own.start < own.stop:
            yield SourceRun(
                file=stored_name(share.file),
                unit=extent.unit,
                numbers=numbers[own],
                fields=fields and fields[own],
                start=extent.counted_from,
                file_bytes=share.file.size,
            )


def _outlined(runs: Sequence[SourceRun], outlines: dict[int, Outline]) -> Iterator[SourceRun]:
    """With these outlines, in place of any that came from a dataset whose ids are now gone."""
    places, first = sorted(outlines), 0
    for run in runs:
        stop = first + len(run.numbers)
        own = places[bisect_left(places, first) : bisect_left(places, stop)]
        if own or any(map(contains, run.fields or (), repeat(OUTLINE_FIELD))):
            fields = [dict(each) for each in run.fields or [{}] * len(run.numbers)]
            for each in fields:
                each.pop(OUTLINE_FIELD, None)
            for place in own:
                fields[place - first][OUTLINE_FIELD] = outlines[place]
            run = run._replace(fields=fields if any(fields) else None)
        yield run
        first = stop
