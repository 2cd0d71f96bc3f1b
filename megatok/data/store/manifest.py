"""The X.json beside each X.bin and X.idx: what made the data, and what it holds."""

import importlib.metadata
import re
from contextlib import suppress
from itertools import zip_longest
from typing import Any, BinaryIO

import msgspec

from megatok.data.store.indexed import IndexedWriter, Prefix, as_prefix, file_of
from megatok.errors import FileError, MismatchError
from megatok.files import parse_json, read_bytes
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core import fingerprint

FORMAT = 1
_LIBRARIES = (
    "megatok numpy pyarrow sentencepiece tiktoken tokenizers transformers gigatoken tokie nltk"
)
_START = re.compile(rb'\s*\{\s*"format"\s*:\s*\d+\s*,')


class TokenizerRecord(msgspec.Struct, kw_only=True):
    """Enough about a tokenizer to tell whether another one fits its data."""

    tokenizer_type: str | None
    megatron_compat: str | None
    fingerprint: str
    vocab_size: int
    bos: int | None
    eod: int | None
    vocabulary_digests: list[str]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenizerRecord":
        return cls(
            tokenizer_type=tokenizer.context.tokenizer_type,
            megatron_compat=tokenizer.context.megatron_compat,
            fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            bos=tokenizer.bos,
            eod=tokenizer.eod,
            vocabulary_digests=tokenizer.vocabulary_digests,
        )


class Policy(msgspec.Struct, kw_only=True):
    """How records became sequences."""

    prefix: list[int]
    suffix: list[int]
    append_eod: bool
    key: str | None = None
    sentences: dict[str, Any] | None = None
    samples: dict[str, Any] | None = None


class Counts(msgspec.Struct, kw_only=True):
    """records = written + empty + skipped. An empty record is a document without a sequence."""

    records: int
    written: int
    empty: int
    skipped: int
    documents: int
    sequences: int
    tokens: int

    @classmethod
    def of(cls, writer: IndexedWriter, *, records: int, empty: int, skipped: int) -> "Counts":
        return cls(
            records=records,
            written=writer.documents - empty,
            empty=empty,
            skipped=skipped,
            documents=writer.documents,
            sequences=writer.sequences,
            tokens=writer.tokens,
        )


class Input(msgspec.Struct):
    location: str
    bytes: int | None


class Shard(msgspec.Struct):
    index: int
    count: int
    job: str
    """Equal among the parts of one job."""


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    content: str
    """"text", or "ids" and "mask" for the two halves of a dataset with a loss mask."""
    dtype: str
    counts: Counts
    notes: dict[str, int]
    policy: Policy | None
    """None after a merge of parts that differ in it."""
    xxh3_128: dict[str, str]
    shard: Shard | None = None
    engine: str
    libraries: dict[str, str]
    inputs: list[Input]
    tokenizer: TokenizerRecord

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_manifest(prefix: Prefix) -> Manifest | None:
    """None for a dataset without one, as Megatron's own tools write."""
    path = file_of(as_prefix(prefix), ".json")
    if not path.exists():
        return None
    return parse_json(read_bytes(path), Manifest, newest=FORMAT, source=str(path))


def is_manifest(file: BinaryIO) -> bool:
    return bool(_START.match(file.read(64)))


def check_replaceable(prefix: Prefix) -> None:
    """Writing a dataset replaces or removes PREFIX.json, which may well be somebody's corpus."""
    path = file_of(prefix, ".json")
    if path.exists():
        with path.open("rb") as file:
            if not is_manifest(file):
                raise FileError(
                    f"{path} is not a manifest, and would be replaced by one. Move it, or choose "
                    "another output prefix."
                )


def checksums(writer: IndexedWriter) -> dict[str, str]:
    return {"bin": writer.bin.mark()[1], "idx": writer.idx.mark()[1]}


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def check_fit(manifest: Manifest, tokenizer: Tokenizer, prefix: Prefix) -> None:
    """Raise unless every id in the data means the same to `tokenizer`, and so does eod."""
    made_by, ours = manifest.tokenizer, TokenizerRecord.of(tokenizer)
    if ours.vocab_size > made_by.vocab_size:  # ids that it appends do no harm
        shared = tokenizer.meanings()[: max(made_by.vocab_size, 0)]
        ours.vocab_size = len(shared)
        ours.vocabulary_digests = fingerprint.vocabulary_digests(shared)
    if found := differences(made_by, ours):
        raise MismatchError(
            f"{prefix} was made by another tokenizer ({made_by.tokenizer_type}, megatron_compat "
            f"{made_by.megatron_compat}): {found}. Use that tokenizer or preprocess again; "
            "--allow-tokenizer-mismatch overrides this check."
        )


def differences(first: TokenizerRecord, second: TokenizerRecord) -> str | None:
    """What keeps the data of two tokenizers apart, if anything does."""
    found = []
    if first.vocab_size != second.vocab_size:
        found.append(f"{first.vocab_size:,} ids against {second.vocab_size:,}")
    else:
        pairs = zip_longest(first.vocabulary_digests, second.vocabulary_digests)
        step = fingerprint.IDS_PER_DIGEST
        starts = [number * step for number, (one, other) in enumerate(pairs) if one != other]
        runs = [f"{start} to {min(start + step, first.vocab_size) - 1}" for start in starts[:3]]
        if runs:
            more = " and beyond" if len(starts) > len(runs) else ""
            found.append(f"tokens differ among the ids {', '.join(runs)}{more}")
    if first.eod != second.eod:
        found.append(f"eod is {first.eod} against {second.eod}")
    return "; ".join(found) or None
