"""Records that hold ids already, as Hugging Face's trainers take them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Record
from megatok.data.records.base import RecordSamples
from megatok.errors import ConfigError, MegatokError, RecordError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.templates.sample import Sample

if TYPE_CHECKING:
    from megatok.tokenizer.engines.encoder import Encoder

_MASKS = ("loss_mask", "mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True, kw_only=True)
class PretokenizedSamples:
    """Each record's `input_ids` are one sequence. Padding, by `attention_mask`, is dropped.

    Args:
        masked: Also write a loss mask, from unshifted `labels`, `loss_mask` or the like.
        append_eod: End the ids with an eod, unless they do. It is trained if the last id is.
        prepend_bos: Start the ids with a BOS, unless they do. It is not trained.
    """

    masked: bool = False
    append_eod: bool = False
    prepend_bos: bool = False

    @property
    def name(self) -> str:
        return "tokens" if self.masked else "input_ids"

    def check(self, tokenizer: Tokenizer) -> None:
        for role, is_wanted in (("eod", self.append_eod), ("bos", self.prepend_bos)):
            if is_wanted and getattr(tokenizer, role) is None:
                raise ConfigError(
                    f"This tokenizer has no {role} to add. Name one with --{role}-token."
                )

    def encode_records(
        self,
        tokenizer: Tokenizer,
        encoder: "Encoder",
        records: Sequence[Record],
        usage: Counter[str] | None = None,
    ) -> list[RecordSamples | MegatokError]:
        results: list[RecordSamples | MegatokError] = []
        for record in records:
            try:
                sample = self._sample(tokenizer, record)
                results.append(RecordSamples([sample] if len(sample.ids) else [], Counter(), {}))
            except RecordError as error:
                results.append(error)
        return results

    def content(self, record: Record) -> Any:
        return _read(record)[0].tolist()

    def _sample(self, tokenizer: Tokenizer, record: Record) -> Sample:
        ids, mask = _read(record)
        if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
            raise RecordError(
                f"the id {outside[0]} is not in the vocabulary of {tokenizer.vocab_size:,}. "
                "Give the tokenizer that made these ids, and let no model sample its padding rows"
            )
        if self.masked and mask is None:
            raise RecordError("it has neither 'labels' nor a 'loss_mask'. Add one, or --rename it")
        mask = np.ones(len(ids), bool) if mask is None else mask
        if not self.masked and not mask[1:].all():  # no trainer predicts the first id
            raise RecordError("some of its ids are not to be trained. Use --pretokenized masked")
        eod = tokenizer.eod if self.append_eod else None
        bos = tokenizer.bos if self.prepend_bos else None
        if eod is not None and len(ids) and ids[-1] != eod:
            ids, mask = np.append(ids, eod), np.append(mask, mask[-1])
        if bos is not None and len(ids) and ids[0] != bos:
            ids, mask = np.append(bos, ids), np.append(False, mask)
        return Sample(ids, mask)


def _read(record: Record) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
    """The ids without padding, and which of them are trained if the record says."""
    ids = _integers(record, "input_ids")
    if ids is None:
        raise RecordError(
            f"there is no key 'input_ids'; the keys there are {list(record)[:20]}. Add --rename"
        )
    masks = [each for name in _MASKS if (each := _flags(record, name, len(ids))) is not None]
    if (labels := _integers(record, "labels", len(ids))) is not None:
        masks.append(labels != IGNORE_INDEX)
    is_real = _flags(record, "attention_mask", len(ids))
    if is_real is None:
        is_real = np.ones(len(ids), bool)
    if labels is not None and np.any(is_real & masks[-1] & (labels != ids)):
        raise RecordError("its 'labels' are neither its ids nor -100. Give them unshifted")
    positions = _integers(record, "position_ids", len(ids))
    lengths = _integers(record, "seq_lengths")
    restarts = positions is not None and np.any(np.diff(positions[is_real]) != 1)
    if restarts or (lengths is not None and len(lengths) > 1):
        raise RecordError("it is several samples packed into one row. Give them unpacked")
    return ids[is_real], np.all(masks, axis=0)[is_real] if masks else None


def _flags(record: Record, field: str, length: int) -> NDArray[np.bool_] | None:
    values = _array(record, field, list[bool | float], np.float64, length)
    if values is not None and np.any((values != 0) & (values != 1)):
        raise RecordError(f"{field!r} holds other values than 0 and 1")
    return None if values is None else values == 1


def _integers(record: Record, field: str, length: int | None = None) -> NDArray[np.int64] | None:
    return _array(record, field, list[int], np.int64, length)


def _array(
    record: Record, field: str, shape: Any, dtype: type[np.generic], length: int | None
) -> NDArray[Any] | None:
    value = record.get(field)
    if value is None:
        return None
    try:
        read = msgspec.json.decode if isinstance(value, str) else msgspec.convert  # as in a CSV
        values = np.array(read(value, type=shape, strict=False), dtype)
    except (ValueError, OverflowError) as error:
        raise RecordError(f"{field!r} holds {value!r:.40}, not a list of whole numbers") from error
    if length not in (None, len(values)):
        raise RecordError(f"{field!r} has {len(values):,} values for {length:,} ids")
    return values
