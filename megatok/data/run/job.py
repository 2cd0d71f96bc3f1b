"""A job: how records become ids, and so everything but the inputs that decides the bytes."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import msgspec
import numpy as np

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading, check_choice
from megatok.data.reading.stored.outlines import hides_marks
from megatok.data.records.base import SampleFormat
from megatok.data.run.sentences import Sentences
from megatok.data.store import names
from megatok.data.store.indexed import MASK_DTYPE, dtype_for
from megatok.data.store.manifest import (
    Manifest,
    Policy,
    TokenizerRecord,
    differences,
    library_versions,
)
from megatok.errors import ConfigError, MismatchError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.engines.engine import EngineMismatchError

logger = logging.getLogger("megatok")

T = TypeVar("T")

ENGINES = ("auto", "reference")
_DISTRUSTED = "the engine disagreed with it during the run"
_LARGEST_REUSED_BYTES = 31 << 20


class Output(NamedTuple):
    """One of the datasets that a job writes: a key's text, or the ids or masks of samples."""

    name: str
    content: str
    dtype: np.dtype[Any]
    policy: Policy


@runtime_checkable
class _ChoosesInputs(Protocol):
    """A sample format for which an input may stand for other files, as a list of clips does."""

    def inputs(self, given: Inputs, reading: Reading) -> list[InputFile]: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    tokenizer: Tokenizer
    reading: Reading
    append_eod: bool = False
    prepend_bos: bool = False
    sentences: Sentences | None = None
    samples: SampleFormat | None = None
    holdout: float | None = None
    engine_refusal: str | None = None
    """Why no engine is to be used, if none is."""
    copied: Policy | None = None
    """If ids are copied from finished datasets, how those were made."""

    def check(self) -> None:
        """Raise ConfigError for whatever would fail on every record."""
        if len(set(self.output_names)) < len(self.outputs):
            keys = list(self.reading.json_keys)
            raise ConfigError(f"Two of the keys {keys} give one file name. Run them apart.")
        if self.samples:
            flags = {
                "--append-eod": self.append_eod,
                "--prepend-bos": self.prepend_bos,
                "--split-sentences": self.sentences,
            }
            if flag := next((flag for flag, is_set in flags.items() if is_set), None):
                raise ConfigError(
                    f"{flag} does not apply to {self.samples.name} records, which start and end as "
                    "their format says. Drop it."
                )
            self.samples.check(self.tokenizer)
        if self.append_eod and self.tokenizer.eod is None:
            raise ConfigError(
                "--append-eod is set, but this tokenizer has no eod token. Name one with "
                "--eod-token, or drop the flag."
            )
        if self.prepend_bos and self.tokenizer.bos is None:
            raise ConfigError(
                "--prepend-bos is set, but this tokenizer has no BOS token. Name one with "
                "--bos-token, or drop the flag."
            )
        if self.sentences:
            self.sentences.split("")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise ConfigError(f"--holdout is {self.holdout}. Give a fraction between 0 and 1.")
        if self.holdout and len(self.reading.json_keys) > 1:
            raise ConfigError(
                "With several --json-keys, --holdout could put one key's text on both sides. "
                "Run each key apart."
            )

    def distrusting_engine(self) -> "Job":
        return replace(self, engine_refusal=_DISTRUSTED)

    @property
    def distrusts_engine(self) -> bool:
        return self.engine_refusal == _DISTRUSTED

    def find_files(self, inputs: Inputs) -> list[InputFile]:
        if isinstance(self.samples, _ChoosesInputs):
            return self.samples.inputs(inputs, self.reading)
        return find_inputs(inputs, input_format=self.reading.input_format)

    @cached_property
    def encoder(self) -> Encoder:
        _reuse_large_blocks()
        encoder = Encoder(self.tokenizer.describe(), self.tokenizer, refusal=self.engine_refusal)
        encoder.load(spans=self.samples is not None)
        return encoder

    @property
    def engine(self) -> tuple[str, str]:
        """The name of what gives the ids, and why."""
        if self.copied:
            return "copy", "the inputs hold this tokenizer's ids"
        return self.encoder.name, self.encoder.reason

    @cached_property
    def sample_settings(self) -> dict[str, Any] | None:
        """What a manifest tells of the records' format, unless they are text."""
        if self.copied:
            return self.copied.samples
        return _settings_of(self.samples) if self.samples else None

    def __getstate__(self) -> dict[str, Any]:
        """An engine does not pickle. A fork inherits it, and any other process makes its own."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    @cached_property
    def tokenizer_record(self) -> TokenizerRecord:
        return TokenizerRecord.of(self.tokenizer)

    def prepare(self) -> None:
        """Work out before the workers are forked what each of them would otherwise repeat."""
        _ = self.engine, self.tokenizer_record, library_versions()

    @cached_property
    def outputs(self) -> list[Output]:
        dtype = dtype_for(self.tokenizer.vocab_size)
        selection = {
            "rename": dict(self.reading.rename),
            "where": list(self.reading.where),
            "where_lists": self.reading.list_checksums,
            "holdout": self.holdout,
        }
        chosen = {name: value for name, value in selection.items() if value} or None
        if settings := self.sample_settings:
            policy = Policy(
                prefix=[], suffix=[], append_eod=False, samples=settings, selection=chosen
            )
            if not settings.get("masked", True):
                policy.append_eod = settings["append_eod"]
                name = names.text_name(settings["format"], sentences=False)
                return [Output(name, "text", dtype, policy)]
            ids, mask = names.sample_names(settings["format"])
            return [Output(ids, "ids", dtype, policy), Output(mask, "mask", MASK_DTYPE, policy)]
        return [
            Output(
                names.text_name(key, sentences=self.sentences is not None),
                "text",
                dtype,
                Policy(
                    prefix=list(self.tokenizer.prefix),
                    suffix=list(self.tokenizer.suffix),
                    append_eod=self.append_eod,
                    prepend_bos=self.adds_bos,
                    key=key,
                    sentences=msgspec.to_builtins(self.sentences),
                    selection=chosen,
                ),
            )
            for key in self.reading.json_keys
        ]

    @cached_property
    def hides_marks(self) -> bool:
        return hides_marks(self.tokenizer)

    @property
    def adds_bos(self) -> bool:
        return self.prepend_bos and self.tokenizer.bos not in self.tokenizer.prefix

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    @cached_property
    def options(self) -> dict[str, Any]:
        """What decides the bytes, as JSON. What is unset has no entry."""
        options = {
            "tokenizer": self.tokenizer.fingerprint,
            "ids_around_each_text": [self.tokenizer.prefix, self.tokenizer.suffix],
            "append_eod": self.append_eod,
            "prepend_bos": self.prepend_bos or None,
            "sentences": self.sentences,
            "holdout": self.holdout,
            **self.reading.identity,
        }
        if self.sample_settings:  # not every tokenizer's fingerprint covers its templates
            templates = [self.tokenizer.chat_template, self.tokenizer.context.named_templates]
            options["chat_template"] = digest(templates)
            for name, value in self.sample_settings.items():
                options[f"samples.{name}"] = value
        holds_chats = options.get("samples.format") in (names.CONVERSATIONS, names.PREFERENCES)
        if holds_chats and not options.get("samples.append_eod"):
            options["eod_ends_samples"] = getattr(self.tokenizer, "needs_eod", False) or None
        given = {name: value for name, value in options.items() if value is not None}
        return dict(json.loads(json.dumps(msgspec.to_builtins(given))))

    def can_reuse(self, manifest: Manifest) -> bool:
        """Whether this run may take over a pair that an earlier run of the same job left."""
        if not manifest.counts.add_up() or differences(manifest.tokenizer, self.tokenizer_record):
            return False
        if manifest.engine not in ("reference", "copy") and self.engine_refusal:
            return False
        return self.reading.on_bad_record == "skip" or not manifest.counts.skipped


def _settings_of(samples: Any) -> dict[str, Any]:
    """A format's fields, less those that only say where inputs are and newer ones left unset."""
    settings = {"format": samples.name}
    for field in fields(samples):
        value = getattr(samples, field.name)
        is_unset = field.metadata.get("omit_default") and value == field.default
        if field.compare and not is_unset:
            settings[field.name] = msgspec.to_builtins(value)
    return dict(json.loads(json.dumps(settings)))


def _reuse_large_blocks() -> None:
    """glibc maps a batch's arrays anew each time, until it has seen a larger block freed."""
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)


def text_keys(json_keys: Sequence[str], samples: SampleFormat | None) -> tuple[str, ...]:
    """The fields that hold text. A sample format reads whole records, and has none."""
    keys = (json_keys,) if isinstance(json_keys, str) else tuple(json_keys)
    if samples is None and not keys:
        raise ConfigError("json_keys is empty. Name the field that holds the text.")
    if samples and keys not in ((), ("text",)):
        raise ConfigError(
            f"--json-keys is not used for {samples.name} records, whose fields have fixed names. "
            "Drop it. To read a field under another name, use --rename."
        )
    return () if samples else keys


def refusal_for(engine: str) -> str | None:
    """A job's `engine_refusal`, given a caller's `engine` option."""
    check_choice("engine", engine, ENGINES)
    return "it was asked for" if engine == "reference" else None


def redone_if_caught(attempt: Callable[[Job], T], job: Job, files: Sequence[InputFile]) -> T:
    """What `attempt` gives. If that catches the engine out, it starts over on the reference."""
    try:
        return attempt(job)
    except EngineMismatchError as error:
        if any(file.size is None for file in files):
            raise MismatchError(
                f"{error} A pipe cannot be read again, so nothing was written. "
                "Run again with --engine reference."
            ) from error
        logger.warning(
            "%s Its work is dropped and redone with the reference. Please report this.",
            error,
        )
    return attempt(job.distrusting_engine())


def digest(facts: object) -> str:
    """A name for some JSON values that is the same on every machine."""
    spelled = json.dumps(msgspec.to_builtins(facts), sort_keys=True)
    return hashlib.sha256(spelled.encode()).hexdigest()[:32]
