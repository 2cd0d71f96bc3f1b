"""Records that become ids with a loss mask, such as conversations."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from megatok.data.reading.batches import Record
from megatok.errors import MegatokError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.templates.sample import Sample

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder
    from megatok.tokenizer.templates.masks import Transcript


class RecordSamples(NamedTuple):
    """What one record gives: a document with a sequence for each sample."""

    samples: list[Sample]
    notes: Counter[str]
    """For the summary and the manifest: counts under short phrases."""
    fields: dict[str, Any]
    """What to keep in the document's source, such as the paths of its images."""


class SampleFormat(Protocol):
    """A kind of record. It is a frozen dataclass of JSON values, which the manifest stores."""

    @property
    def name(self) -> str:
        """The files are `PREFIX_{name}_ids` and `PREFIX_{name}_mask`."""

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise ConfigError if this tokenizer cannot serve. Called before any record is read."""

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]:
        """For each record its samples, which depend on it alone, or why it is a bad record.

        `usage` counts the bytes that the engine and the reference encode.
        """

    def content(self, record: Record) -> Any:
        """A JSON value that is equal for records that say the same, whatever their ids or URLs."""


class MaskMaker(Protocol):
    """What rendered a text, and so knows how to make a sample of its ids."""

    def sample(
        self, transcript: "Transcript", ids: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any]
    ) -> Sample: ...


def encode_transcripts(
    encoder: "Encoder",
    transcripts: Sequence[tuple[MaskMaker, "Transcript"]],
    usage: Counter[str] | None = None,
) -> list[Sample | TokenizationError]:
    """The ids and mask of each transcript, or why it has none, in one engine call."""
    texts = [transcript.text for _, transcript in transcripts]
    literals = [transcript.literal for _, transcript in transcripts]
    try:
        encoded = encoder.encode_spans(texts, literals, usage=usage).split()
    except TokenizationError as error:
        if len(transcripts) == 1:
            return [error]
        return [encode_transcripts(encoder, [each], usage)[0] for each in transcripts]
    results: list[Sample | TokenizationError] = []
    for (maker, transcript), (ids, starts, ends) in zip(transcripts, encoded, strict=True):
        try:
            results.append(maker.sample(transcript, ids, starts, ends))
        except TokenizationError as error:
            results.append(error)
    return results
