"""`preprocess`: a corpus to .bin and .idx files, whole or not at all."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.listing import Inputs
from megatok.data.reading.options import MAX_DOCUMENT_BYTES, Reading
from megatok.data.reading.stored.files import StoredFile
from megatok.data.records.base import SampleFormat
from megatok.data.run.copying import fitted_to_inputs
from megatok.data.run.file_output import write_files
from megatok.data.run.folders.output import write_folder
from megatok.data.run.job import Job, refusal_for, text_keys
from megatok.data.run.request import Request
from megatok.data.run.schedule import choose_executor
from megatok.data.run.sentences import Sentences
from megatok.data.run.summary import Summary
from megatok.data.store.names import PARTS_FOLDER, check_output_prefix, prefix_of, without_shard
from megatok.data.store.writer import Progress
from megatok.errors import ConfigError
from megatok.io.storage import PathOrUrl, as_location, identity
from megatok.tokenizer.base import Tokenizer


def preprocess(
    inputs: Inputs,
    output_prefix: PathOrUrl | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    output_dir: PathOrUrl | None = None,
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    prepend_bos: bool = False,
    split_sentences: bool = False,
    keep_newlines: bool = False,
    lang: str = "english",
    samples: SampleFormat | None = None,
    input_format: str = "auto",
    encoding: str | None = None,
    separator: str | None = None,
    input_tokenizer: Tokenizer | None = None,
    as_decoded: bool = False,
    rename: Mapping[str, str] | None = None,
    where: Sequence[str] = (),
    keep_fields: Sequence[str] = (),
    holdout: float | None = None,
    holdout_output: PathOrUrl | None = None,
    on_bad_record: str = "error",
    max_bad_fraction: float | None = None,
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    part_bytes: int | None = None,
    follow_changes: bool = False,
    append: bool = False,
    engine: str = "auto",
    workers: int | None = None,
    executor: str = "local",
    ray_address: str | None = None,
    shard: tuple[int, int] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Tokenize a corpus into Megatron's files, or go on with a run that was interrupted.

    Give `output_prefix` for one file, or `output_dir` for a dataset folder that can grow. The
    options are those of `megatok preprocess`. `shard` is (I, N), and `samples` a format such as
    `ConversationSamples`, whose records are written as ids and a loss mask.
    """
    started = time.monotonic()
    if tokenizer is None:
        raise ConfigError("No tokenizer is given. Pass tokenizer=megatok.build_tokenizer(...).")
    if (follow_changes or append) and output_dir is None:
        flag = "--append" if append else "--follow-changes"
        raise ConfigError(f"{flag} is for --output-dir. One file is always made anew.")
    if follow_changes and append:
        raise ConfigError("--append keeps what --follow-changes would drop. Give only one.")
    if append_eod and samples and hasattr(samples, "append_eod"):
        # The format appends it, since it decides whether that token is trained.
        samples, append_eod = replace(samples, append_eod=True), False  # type: ignore[type-var]
    if prepend_bos and samples and hasattr(samples, "prepend_bos"):
        samples, prepend_bos = replace(samples, prepend_bos=True), False  # type: ignore[type-var]
    job = Job(
        tokenizer=tokenizer,
        reading=Reading.of(
            json_keys=text_keys(json_keys, samples),
            input_format=input_format,
            encoding=encoding,
            separator=separator,
            input_tokenizer=input_tokenizer,
            as_decoded=as_decoded,
            rename=rename,
            where=where,
            keep_fields=keep_fields,
            on_bad_record=on_bad_record,
            max_document_bytes=max_document_bytes,
        ),
        append_eod=append_eod,
        prepend_bos=prepend_bos,
        sentences=Sentences(lang, keep_newlines) if split_sentences else None,
        samples=samples,
        holdout=holdout,
        engine_refusal=refusal_for(engine),
    )
    job.check()
    request = Request(
        job=job,
        locations=_locations(output_prefix, output_dir, holdout_output),
        shard=shard,
        part_bytes=part_bytes,
        follow_changes=follow_changes,
        append=append,
        max_bad_fraction=max_bad_fraction,
        start_executor=choose_executor(executor, workers, ray_address),
        progress=progress,
    )
    write = write_files if output_dir is None else write_folder
    files = job.find_files(inputs)
    request.check_part_bytes(files)
    request = replace(request, job=fitted_to_inputs(job, files))
    _check_not_among_inputs(request, files)
    summary = write(request, files)
    return replace(summary, seconds=time.monotonic() - started)


def _check_not_among_inputs(request: Request, files: Sequence[InputFile]) -> None:
    outputs = [identity(location).rstrip("/") for location in request.locations]
    for file in files:
        if isinstance(file, StoredFile):
            prefix = without_shard(identity(file.location).removesuffix(".bin"))
            for output in outputs:
                replaced = [prefix_of(output, name) for name in request.job.output_names]
                if prefix in replaced or prefix.startswith(f"{output}/{PARTS_FOLDER}/"):
                    raise ConfigError(
                        f"{file.form.name} is both an input and an output. Write elsewhere."
                    )


def _locations(
    prefix: PathOrUrl | None, folder: PathOrUrl | None, holdout: PathOrUrl | None
) -> list[str]:
    if (prefix is None) == (folder is None):
        raise ConfigError(
            "Give either --output-dir, for a dataset folder, or --output-prefix, for one file."
        )
    locations = [as_location(each) for each in (prefix, folder, holdout) if each is not None]
    if "" in locations:
        raise ConfigError("The output's name is empty. Give one, as in out/web.")
    if folder is None:
        for location in locations:
            check_output_prefix(location)
    if len({identity(location).rstrip("/") for location in locations}) < len(locations):
        raise ConfigError("--holdout-output is the output itself. Give it another name.")
    return locations
