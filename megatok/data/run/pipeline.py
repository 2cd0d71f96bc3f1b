"""`preprocess`: a corpus to .bin and .idx files, whole or not at all."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from megatok.data.reading.options import MAX_DOCUMENT_BYTES, Reading, check_choice
from megatok.data.reading.plan import Share, shares
from megatok.data.reading.sources import Inputs, Source, find_sources
from megatok.data.run.executors import Executor
from megatok.data.run.executors.local import available_cpus, local_executor
from megatok.data.run.executors.ray import ray_executor
from megatok.data.run.outputs import (
    Output,
    OutputWriter,
    Tally,
    outputs_of,
    shard_suffix,
    skipped_file,
)
from megatok.data.run.sentences import Sentences
from megatok.data.run.walk import Place, Progress, Walk
from megatok.data.run.worker import Worker
from megatok.data.run.workspace import Workspace, workspace_for
from megatok.data.samples.base import SampleFormat
from megatok.data.store import manifest
from megatok.data.store.indexed import Prefix
from megatok.data.store.manifest import Manifest, Shard
from megatok.errors import ConfigError, MismatchError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoder import EngineMismatchError

logger = logging.getLogger("megatok")

ENGINES = ("auto", "reference")
EXECUTORS = ("local", "ray")
DISTRUSTED = "the engine disagreed with it during the run"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a run wrote. `prefixes` and `manifests` have an entry for each dataset."""

    prefixes: list[str]
    manifests: list[Manifest]
    skipped_file: Path | None
    engine: str
    engine_reason: str
    resumed_records: int
    input_bytes: int
    """Read in this run, after decompression."""
    seconds: float


@dataclass
class _State:
    """What a checkpoint holds, beside the files."""

    tallies: list[Tally]
    engine: str
    distrusts_engine: bool = False
    place: Place = field(default_factory=Place)


def preprocess(
    inputs: Inputs,
    output_prefix: Prefix,
    tokenizer: Tokenizer,
    *,
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    split_sentences: bool = False,
    keep_newlines: bool = False,
    lang: str = "english",
    samples: SampleFormat | None = None,
    input_format: str = "auto",
    encoding: str | None = None,
    on_bad_record: str = "error",
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    engine: str = "auto",
    workers: int | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    shard: tuple[int, int] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Tokenize a corpus into Megatron's files, or go on with a run that was interrupted.

    The options are those of `megatok preprocess`. `shard` is (I, N), and `samples` a format such
    as `ConversationSamples`, whose records are written as ids and a loss mask.
    """
    started = time.monotonic()
    check_choice("engine", engine, ENGINES)
    reading = Reading(
        json_keys=() if samples else as_keys(json_keys),
        input_format=input_format,
        encoding=encoding,
        on_bad_record=on_bad_record,
        max_document_bytes=max_document_bytes,
    )
    refusal = "it was asked for" if engine == "reference" else None
    worker = Worker(
        tokenizer=tokenizer,
        reading=reading,
        append_eod=append_eod,
        sentences=Sentences(lang, keep_newlines) if split_sentences else None,
        samples=samples,
        engine_refusal="masks need its character spans" if samples else refusal,
    )
    prefix = os.fspath(output_prefix)
    _check(worker, prefix)
    sources = find_sources(inputs)
    run = _Run(
        worker=worker,
        sources=sources,
        shares=shares(sources, shard),
        outputs=outputs_of(worker, prefix, shard),
        shard=shard,
        start_executor=executor_factory(executor, workers, ray_address),
        progress=progress,
    )
    with workspace_for(prefix + shard_suffix(shard)) as workspace:
        for output in run.outputs:
            manifest.check_replaceable(output.prefix)
        try:
            summary = run.finish(workspace, run.resume_or_start(workspace))
        except EngineMismatchError as error:
            announce_redo(error, sources)
            summary = run.finish(workspace, run.start_on_reference(workspace))
    return replace(summary, seconds=time.monotonic() - started)


@dataclass(kw_only=True)
class _Run:
    worker: Worker
    sources: list[Source]
    shares: list[Share]
    outputs: list[Output]
    shard: tuple[int, int] | None
    start_executor: Callable[[Worker], AbstractContextManager[Executor]]
    progress: Callable[[Progress], None] | None

    def resume_or_start(self, workspace: Workspace) -> _State:
        left = workspace.peek(self._job()) if self._can_resume() else None
        if left is not None:
            state = msgspec.convert(left, _State)
            if state.distrusts_engine:
                self.worker = replace(self.worker, engine_refusal=DISTRUSTED)
            # Whoever asks for the reference must not be given what an engine left.
            if state.engine in ("reference", self.worker.encoder.name) and workspace.resume():
                logger.info("Resuming after %s records.", f"{state.place.records:,}")
                return replace(state, engine=self.worker.encoder.name)
        if workspace.holds_work():
            logger.info("Starting afresh: the unfinished work here is another job's, or damaged.")
        return self._start(workspace)

    def start_on_reference(self, workspace: Workspace) -> _State:
        self.worker = replace(self.worker, engine_refusal=DISTRUSTED)
        state = self._start(workspace)
        workspace.checkpoint(state, now=True)
        return state

    def finish(self, workspace: Workspace, state: _State) -> Summary:
        resumed = replace(state.place)
        writer = OutputWriter(self.outputs, state.tallies, workspace)
        walk = Walk(self.shares, self.worker.reading, state.place, self.progress)
        can_resume = self._can_resume()
        with self.start_executor(self.worker) as executor:
            for result, bad in walk.results(executor):
                writer.add(result, bad)
                if can_resume:
                    workspace.checkpoint(state)
        shard = self.shard and Shard(*self.shard, job=self._job(among_shards=True))
        prefixes = [output.prefix for output in self.outputs]
        return Summary(
            prefixes=prefixes,
            manifests=writer.publish(self.worker, self.shares, state.place, shard),
            skipped_file=skipped_file(prefixes[0]) if state.place.skipped else None,
            engine=self.worker.encoder.name,
            engine_reason=self.worker.encoder.reason,
            resumed_records=resumed.records,
            input_bytes=state.place.input_bytes - resumed.input_bytes,
            seconds=0,
        )

    def _start(self, workspace: Workspace) -> _State:
        workspace.start(self._job())
        distrusts = self.worker.engine_refusal == DISTRUSTED
        return _State([Tally() for _ in self.outputs], self.worker.encoder.name, distrusts)

    def _can_resume(self) -> bool:
        """Not from a pipe, nor from a file system that cannot tell whether a file has changed."""
        return all(source.size is not None and source.stamp for source in self.sources)

    def _job(self, *, among_shards: bool = False) -> str:
        """A hash of all that decides the bytes."""
        policies = [output.policy for output in self.outputs]
        facts: list[Any] = [
            self.worker.tokenizer.fingerprint,
            policies,
            self.worker.reading.encoding,
        ]
        if among_shards:  # each node may have its own copy of the files
            facts += [(Path(source.location).name, source.size) for source in self.sources]
        else:
            facts += [self.sources, self.worker.reading, self.shard, manifest.library_versions()]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _check(worker: Worker, prefix: str) -> None:
    if not prefix or prefix.endswith(os.sep):
        raise ConfigError(f"The output prefix {prefix!r} lacks a name. Give one, as in out/web.")
    keys = worker.reading.json_keys
    if len({output.prefix for output in outputs_of(worker, prefix, None)}) < len(keys):
        raise ConfigError(f"Two of the keys {list(keys)} give one file name. Run them apart.")
    if worker.samples:
        if worker.append_eod or worker.sentences:
            raise ConfigError(
                f"--append-eod and --split-sentences do not apply to {worker.samples.name} "
                "records, which end as their format says. Drop them."
            )
        worker.samples.check(worker.tokenizer)
    if worker.append_eod and worker.tokenizer.eod is None:
        raise ConfigError(
            "--append-eod is set, but this tokenizer has no eod token. Drop the flag, or use a "
            "tokenizer with an EOS token; --megatron-compat core lets the separator stand in."
        )
    if worker.sentences:
        worker.sentences.split("")


def as_keys(json_keys: Sequence[str]) -> tuple[str, ...]:
    if not json_keys:
        raise ConfigError("json_keys is empty. Name the field that holds the text.")
    return (json_keys,) if isinstance(json_keys, str) else tuple(json_keys)


def executor_factory(
    executor: str, workers: int | None, ray_address: str | None
) -> Callable[[Worker], AbstractContextManager[Executor]]:
    check_choice("executor", executor, EXECUTORS)
    if executor == "ray":
        return lambda worker: ray_executor(worker, ray_address)
    if ray_address:
        raise ConfigError("--ray-address is set, but the executor is local. Add --executor ray.")
    if workers is not None and workers < 1:
        raise ConfigError(f"workers is {workers}. Give at least 1.")
    return lambda worker: local_executor(worker, workers or available_cpus())


def announce_redo(error: EngineMismatchError, sources: Sequence[Source]) -> None:
    """Tell the user that the work starts over on the reference, or fail if it cannot."""
    if any(source.size is None for source in sources):
        raise MismatchError(
            f"{error} A pipe cannot be read again, so nothing was written. "
            "Run again with --engine reference."
        ) from error
    logger.warning(
        "%s Its work is dropped and redone with the reference. Use --engine reference for any "
        "other shards too, and please report this.",
        error,
    )
