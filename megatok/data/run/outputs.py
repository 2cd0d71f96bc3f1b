"""The datasets that a run writes: their names, their running counts and their manifests."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from megatok.checks import replace_surrogates
from megatok.data.reading.plan import Share
from megatok.data.reading.sources import without_secrets
from megatok.data.run.walk import BadRecord, Place
from megatok.data.run.worker import MASK_DTYPE, Result, Worker
from megatok.data.run.workspace import Workspace
from megatok.data.store import manifest
from megatok.data.store.indexed import IndexedWriter, Spool, dtype_for, file_of
from megatok.data.store.manifest import Counts, Input, Manifest, Policy, Shard, TokenizerRecord


@dataclass
class Tally:
    empty: int = 0
    notes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    prefix: str
    content: str
    dtype: np.dtype[Any]
    policy: Policy


def shard_suffix(shard: tuple[int, int] | None) -> str:
    """Padded with zeros, so that sorted names are in order for Megatron's merge tool too."""
    if shard is None:
        return ""
    width = max(5, len(str(shard[1])))
    return f"-{shard[0]:0{width}}-of-{shard[1]:0{width}}"


def outputs_of(worker: Worker, prefix: str, shard: tuple[int, int] | None) -> list[Output]:
    tokenizer, suffix = worker.tokenizer, shard_suffix(shard)
    dtype = dtype_for(tokenizer.vocab_size)
    if samples := worker.samples:
        settings = {"format": samples.name, **msgspec.to_builtins(samples)}
        policy = Policy(prefix=[], suffix=[], append_eod=False, samples=settings)
        return [
            Output(f"{prefix}_{samples.name}_{content}{suffix}", content, kind, policy)
            for content, kind in (("ids", dtype), ("mask", MASK_DTYPE))
        ]
    level = "sentence" if worker.sentences else "document"
    return [
        Output(
            f"{prefix}_{key.replace(os.sep, '_')}_{level}{suffix}",
            "text",
            dtype,
            Policy(
                prefix=list(tokenizer.prefix),
                suffix=list(tokenizer.suffix),
                append_eod=worker.append_eod,
                key=key,
                sentences=msgspec.to_builtins(worker.sentences),
            ),
        )
        for key in worker.reading.json_keys
    ]


class OutputWriter:
    """Writes results into a workspace, and publishes them at the end."""

    def __init__(self, outputs: list[Output], tallies: list[Tally], workspace: Workspace) -> None:
        self._outputs, self._tallies, self._workspace = outputs, tallies, workspace
        self._writers = [workspace.writer(str(n), each.dtype) for n, each in enumerate(outputs)]
        self._skipped = workspace.spool("skipped.part")

    def add(self, result: Result, bad: list[BadRecord]) -> None:
        parts = zip(self._writers, self._tallies, result.outputs, result.notes, strict=True)
        for writer, tally, documents, notes in parts:
            writer.add(documents)
            tally.empty += int(np.count_nonzero(documents.sizes == 0))
            tally.notes = dict(notes + Counter(tally.notes))
        for record in bad:
            entry = {"file": record.file, record.unit: record.number, "cause": record.cause}
            self._skipped.append(json.dumps(entry).encode() + b"\n")

    def publish(
        self, worker: Worker, shares: Sequence[Share], place: Place, shard: Shard | None
    ) -> list[Manifest]:
        files: dict[Path, Spool | None] = {
            skipped_file(self._outputs[0].prefix): self._skipped if place.skipped else None
        }
        manifests = []
        for output, writer, tally in zip(self._outputs, self._writers, self._tallies, strict=True):
            writer.write_index()
            counts = Counts.of(
                writer, records=place.records, empty=tally.empty, skipped=place.skipped
            )
            if counts.records != counts.written + counts.empty + counts.skipped:
                raise AssertionError(f"Records have gone missing: {counts}")
            made = Manifest(
                content=output.content,
                dtype=output.dtype.name,
                counts=counts,
                notes=dict(sorted(tally.notes.items())),
                policy=output.policy,
                xxh3_128=manifest.checksums(writer),
                shard=shard,
                engine=worker.encoder.name,
                libraries=manifest.library_versions(),
                inputs=[
                    Input(replace_surrogates(without_secrets(source.location)), source.size)
                    for source, _ in shares
                ],
                tokenizer=TokenizerRecord.of(worker.tokenizer),
            )
            files |= dataset_files(output.prefix, writer, made, self._workspace)
            manifests.append(made)
        self._workspace.publish(files)
        return manifests


def dataset_files(
    prefix: str, writer: IndexedWriter, made: Manifest | None, workspace: Workspace
) -> dict[Path, Spool | None]:
    """What to publish for one dataset. Without a manifest, an older one must not stay."""
    spool = None
    if made:
        spool = workspace.spool(f"{writer.bin.path.name}.manifest")
        spool.append(made.encode())
    parts = {".bin": writer.bin, ".json": spool, ".idx": writer.idx}
    return {file_of(prefix, suffix): part for suffix, part in parts.items()}


def skipped_file(prefix: str) -> Path:
    return file_of(prefix, ".skipped")
