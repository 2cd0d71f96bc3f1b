"""The X.json beside each X.bin and X.idx: what made the data, and what it holds."""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import zip_longest
from typing import Any, BinaryIO

import msgspec

from megatok.errors import FileError, MismatchError
from megatok.io import storage
from megatok.io.files import parse_json
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core import fingerprint
from megatok.tokenizer.core.cache import installed_version

FORMAT = 1
_LIBRARIES = (
    "megatok numpy pyarrow sentencepiece tiktoken tokenizers transformers gigatoken tokie nltk"
)
_START = re.compile(rb'\s*\{\s*"format"\s*:\s*\d+\s*,')
_START_BYTES, _USUAL_BYTES = 64, 1 << 20


class TokenizerRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Enough about a tokenizer to tell whether another one fits its data."""

    tokenizer_type: str | None
    megatron_compat: str | None
    fingerprint: str
    vocab_size: int
    bos: int | None
    eod: int | None
    vocabulary_digests: list[str]
    stop_ids: list[int] = []
    template_digests: list[str] = []
    """Several after a merge of datasets that differ in their chat template."""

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
            stop_ids=getattr(tokenizer, "stop_ids", []),
            template_digests=getattr(tokenizer, "template_digests", []),
        )


class Policy(msgspec.Struct, kw_only=True):
    """How records became sequences."""

    prefix: list[int]
    suffix: list[int]
    append_eod: bool
    prepend_bos: bool = False
    """Whether each document starts with a BOS that is not in `prefix`."""
    key: str | None = None
    sentences: dict[str, Any] | None = None
    samples: dict[str, Any] | None = None
    selection: dict[str, Any] | None = None


class Counts(msgspec.Struct, kw_only=True):
    """What became of the records. An empty one is a document without a sequence."""

    records: int
    written: int
    empty: int
    skipped: int
    filtered: int = 0
    held_out: int = 0
    documents: int
    sequences: int
    tokens: int

    def add_up(self) -> bool:
        left_out = self.skipped + self.filtered + self.held_out
        return self.written + self.empty == self.documents == self.records - left_out


class Input(msgspec.Struct, frozen=True):
    location: str
    bytes: int | None


class LineRange(msgspec.Struct):
    """Some bytes of a file, and the number of lines that start in them."""

    file: str
    file_bytes: int
    start: int
    stop: int
    lines: int


class Shard(msgspec.Struct):
    index: int
    count: int
    job: str
    """Equal among the shards of one job."""
    cut_files: dict[str, str] = {}
    """A checksum of each input, by its number, of which a neighbouring shard has read the rest."""
    distrusts_engine: bool = False
    """Whether it caught the engine giving wrong ids, which may be in other shards too."""


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    content: str
    """"text", or "ids" and "mask" for the two halves of a dataset with a loss mask."""
    dtype: str
    counts: Counts
    notes: dict[str, int]
    policy: Policy | None
    """None after a merge of datasets that differ in it."""
    xxh3_128: dict[str, str] = {}
    shard: Shard | None = None
    engine: str
    libraries: dict[str, str]
    inputs: list[Input]
    input_checksums: list[str] = []
    """In a part: of the bytes that it read from each of its inputs."""
    line_ranges: list[LineRange] = []
    tokenizer: TokenizerRecord

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_manifest(prefix: storage.PathOrUrl) -> Manifest | None:
    """None for a pair without one, as Megatron's own tools write."""
    file = f"{storage.as_location(prefix)}.json"
    content = storage.read_start(file, _USUAL_BYTES)
    if content is None:
        return None
    if len(content) == _USUAL_BYTES and _START.match(content):  # and not a corpus, of any size
        content = storage.read(file)
    return parse_json(content, Manifest, newest=FORMAT, source=file)


def is_manifest(file: BinaryIO) -> bool:
    return bool(_START.match(file.read(_START_BYTES)))


def check_replaceable(prefix: str) -> None:
    """Writing a pair replaces or removes PREFIX.json, which may well be somebody's corpus."""
    file = f"{prefix}.json"
    start = storage.read_start(file, _START_BYTES)
    if start is not None and not _START.match(start):
        raise FileError(
            f"{file} is not a manifest, and would be replaced by one. Move it, or choose "
            "another output prefix."
        )


def join_manifests(manifests: Iterable[Manifest | None]) -> Manifest | None:
    """The manifest of pairs laid end to end, without checksums.

    None unless all have a manifest and one tokenizer, for then none can vouch for the whole.
    """
    whole: Manifest | None = None
    sums, notes = Counter[str](), Counter[str]()
    engines: set[str] = set()
    templates: set[str] = set()
    inputs: dict[Input, None] = {}
    line_ranges: list[LineRange] = []
    for each in manifests:  # one at a time, as there may be a hundred thousand
        whole = whole or copy.copy(each)
        if not whole or not each or differences(whole.tokenizer, each.tokenizer):
            return None
        if each.policy != whole.policy:
            whole.policy = None
        sums.update(msgspec.structs.asdict(each.counts))
        notes.update(each.notes)
        engines.update(each.engine.split(", "))
        templates.update(each.tokenizer.template_digests)
        inputs |= dict.fromkeys(each.inputs)
        line_ranges += each.line_ranges
    return whole and msgspec.structs.replace(
        whole,
        counts=Counts(**sums),
        notes=dict(sorted(notes.items())),
        xxh3_128={},
        shard=None,
        engine=", ".join(sorted(engines)),
        inputs=list(inputs),
        input_checksums=[],
        line_ranges=line_ranges,
        tokenizer=msgspec.structs.replace(whole.tokenizer, template_digests=sorted(templates)),
    )


@cache
def library_versions() -> dict[str, str]:
    return {name: version for name in _LIBRARIES.split() if (version := installed_version(name))}


def check_fit(manifest: Manifest, tokenizer: Tokenizer, prefix: storage.PathOrUrl) -> None:
    """Raise unless every id in the data means the same to `tokenizer`, and so does eod."""
    made_by, ours = manifest.tokenizer, TokenizerRecord.of(tokenizer)
    if ours.vocab_size > made_by.vocab_size:  # ids that it appends do no harm
        shared = tokenizer.meanings()[: max(made_by.vocab_size, 0)]
        ours.vocab_size = len(shared)
        ours.vocabulary_digests = fingerprint.vocabulary_digests(shared)
    if found := differences(made_by, ours):
        raise MismatchError(
            f"{prefix} was made by another tokenizer ({made_by.tokenizer_type}, megatron_compat "
            f"{made_by.megatron_compat}): {found}. Use that tokenizer or preprocess again. "
            "In a command, --allow-tokenizer-mismatch overrides this check."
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
