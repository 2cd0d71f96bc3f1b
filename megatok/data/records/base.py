"""Records that become ids with a loss mask, such as conversations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Record
from megatok.errors import MegatokError, TokenizationError
from megatok.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder
    from megatok.tokenizer.templates.masks import Rendered, Tokens


class Sample(NamedTuple):
    """Ids, and for each whether it is trained. The mask is not shifted."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]


class RecordSamples(NamedTuple):
    """What one record gives: a document with a sequence for each sample."""

    samples: list[Sample]
    notes: Counter[str]
    fields: dict[str, Any]
    """What to keep in the document's source, such as the paths of its images."""


class SampleFormat(Protocol):
    """A kind of record. It is a frozen dataclass of JSON values, which the manifest stores."""

    @property
    def name(self) -> str:
        """The files are `PREFIX_{name}_ids` and `PREFIX_{name}_mask`."""

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise ConfigError if this tokenizer cannot serve. Called before any record is read."""

    def samples(
        self, tokenizer: Tokenizer, record: Record, notes: Counter[str]
    ) -> Iterable[Sample]:
        """The samples of one record, which depend on nothing but the arguments.

        Each is one sequence of the record's document, and a record without any counts as empty.
        A MegatokError makes it a bad record. `notes` are counted into the summary and the
        manifest, under short phrases such as "cut to max_length".
        """


@runtime_checkable
class BatchFormat(Protocol):
    """What our own formats add to `SampleFormat`. A user's format need not have it."""

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]: ...

    def content(self, record: Record) -> Any: ...


def encode_records(
    kind: SampleFormat,
    tokenizer: Tokenizer,
    encoder: "Encoder",
    records: Sequence[Record],
    usage: Counter[str] | None = None,
) -> list[RecordSamples | MegatokError]:
    """For each record its samples, or the error that makes it a bad record.

    `usage` counts the bytes that the engine and the reference encode.
    """
    if isinstance(kind, BatchFormat) and not _overrides_samples(kind):
        return kind.encode_records(tokenizer, encoder, records, usage)
    results: list[RecordSamples | MegatokError] = []
    for record in records:
        notes = Counter[str]()
        try:
            results.append(RecordSamples(list(kind.samples(tokenizer, record, notes)), notes, {}))
        except MegatokError as error:
            results.append(error)
    return results


def _overrides_samples(kind: SampleFormat) -> bool:
    """Whether a user's subclass has its own `samples`, which batches would pass by."""
    for each in type(kind).__mro__:
        if "encode_records" in vars(each):
            return False
        if "samples" in vars(each):
            return True
    return False


def content_of(kind: SampleFormat, record: Record) -> Any:
    """A JSON value that is equal for records that say the same, whatever their ids or URLs."""
    return kind.content(record) if isinstance(kind, BatchFormat) else record


class MaskMaker(Protocol):
    """What rendered a text, and so knows how to make a sample of its ids."""

    def tokens(
        self, rendered: "Rendered", ids: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any]
    ) -> "Tokens": ...


def encode_rendered(
    encoder: "Encoder",
    renderings: Sequence[tuple[MaskMaker, "Rendered"]],
    usage: Counter[str] | None = None,
) -> list["Tokens | TokenizationError"]:
    """The ids and mask of each rendered conversation, or why it has none, in one engine call."""
    texts = [rendered.text for _, rendered in renderings]
    literals = [rendered.literal for _, rendered in renderings]
    try:
        encoded = encoder.encode_spans(texts, literals, usage=usage).split()
    except TokenizationError as error:
        if len(renderings) == 1:
            return [error]
        return [encode_rendered(encoder, [each], usage)[0] for each in renderings]
    results: list[Tokens | TokenizationError] = []
    for (maker, rendered), (ids, starts, ends) in zip(renderings, encoded, strict=True):
        try:
            results.append(maker.tokens(rendered, ids, starts, ends))
        except TokenizationError as error:
            results.append(error)
    return results
