"""What a worker does with a piece: read it, encode it, and lay it out as documents."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.options import Reading
from megatok.data.reading.pieces import Piece
from megatok.data.reading.records import SURROGATES_NOTE, Block, Record, texts_of
from megatok.data.run.sentences import Sentences
from megatok.data.samples.base import Sample, SampleFormat
from megatok.data.store.indexed import Documents, dtype_for
from megatok.errors import MegatokError, RecordError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.encoder import ReferenceEncoder, choose_encoder
from megatok.tokenizer.engines.route import Encoded

MASK_DTYPE = np.dtype(np.uint8)


@dataclass
class Result:
    """What became of a piece. `outputs` and `notes` have an entry for each dataset."""

    extent: int
    size: int
    records: int
    bad: dict[int, str]
    outputs: list[Documents]
    notes: list[Counter[str]]

    @classmethod
    def of(cls, block: Block, outputs: list[Documents], notes: list[Counter[str]]) -> "Result":
        records = len(block.records) + len(block.bad)
        return cls(block.extent, block.size, records, block.bad, outputs, notes)


@dataclass(frozen=True, kw_only=True)
class Worker:
    tokenizer: Tokenizer
    reading: Reading
    append_eod: bool = False
    sentences: Sentences | None = None
    samples: SampleFormat | None = None
    engine_refusal: str | None = None
    """Why no engine is to be used, if none is."""

    @cached_property
    def encoder(self) -> ReferenceEncoder:
        return choose_encoder(self.tokenizer, refusal=self.engine_refusal)

    def __getstate__(self) -> dict[str, Any]:
        """An engine does not pickle. A fork inherits it, and any other process makes its own."""
        return {name: value for name, value in vars(self).items() if name != "encoder"}

    def __call__(self, piece: Piece) -> Result:
        block = piece.read(self.reading)
        outputs, notes = self._from_samples(block) if self.samples else self._from_texts(block)
        for each in notes:
            each[SURROGATES_NOTE] += block.mended
        return Result.of(block, outputs, notes)

    def _from_texts(self, block: Block) -> tuple[list[Documents], list[Counter[str]]]:
        keys = self.reading.json_keys

        def encode_all() -> tuple[list[Documents], list[Counter[str]]]:
            notes = [Counter[str]() for _ in keys]
            return list(map(self._documents, texts_of(block, keys), notes)), notes

        def check(record: Record, position: int) -> None:
            try:
                for key in keys:
                    self._documents([record[key]], Counter())
            except TokenizationError as error:
                raise RecordError(str(error)) from error

        try:
            return encode_all()
        except TokenizationError:
            block.keep(check)
            return encode_all()

    def _documents(self, values: list[Any], notes: Counter[str]) -> Documents:
        if self.sentences:
            values = list(map(self.sentences.split, values))
        if list in set(map(type, values)):
            groups = [value if isinstance(value, list) else [value] for value in values]
            texts, sizes = list(chain.from_iterable(groups)), np.array(list(map(len, groups)))
        else:
            texts, sizes = values, np.ones(len(values), np.int64)
        eod = self.tokenizer.eod if self.append_eod else None
        return lay_out(self.encoder.encode(texts, notes), sizes, self.tokenizer, eod)

    def _from_samples(self, block: Block) -> tuple[list[Documents], list[Counter[str]]]:
        notes = Counter[str]()
        made: list[list[Sample]] = []

        def make(record: Record, position: int) -> None:
            assert self.samples
            noted = Counter[str]()
            try:
                made.append(list(self.samples.samples(self.tokenizer, record, noted)))
            except MegatokError as error:
                raise RecordError(str(error)) from error
            notes.update(noted)

        block.keep(make)
        samples = list(chain.from_iterable(made))
        lengths = np.array([len(sample.ids) for sample in samples], np.int32)
        sizes = np.array(list(map(len, made)), np.int64)
        ids = np.concatenate([np.empty(0, np.int64), *(sample.ids for sample in samples)])
        mask = np.concatenate([np.empty(0, bool), *(sample.mask for sample in samples)])
        if len(ids) != len(mask) or np.any((ids < 0) | (ids >= self.tokenizer.vocab_size)):
            raise TokenizationError(
                f"{type(self.samples).__name__} gave ids outside the vocabulary, or masks of "
                "another length than its ids."
            )
        columns = (ids.astype(dtype_for(self.tokenizer.vocab_size)), mask.astype(MASK_DTYPE))
        return [Documents(column, lengths, sizes) for column in columns], [notes, notes.copy()]


def lay_out(
    encoded: Encoded, sizes: NDArray[np.int64], tokenizer: Tokenizer, eod: int | None
) -> Documents:
    """Megatron's rules: a text without ids is no sequence, and eod joins a document's last one.

    `sizes` counts the texts of each document.
    """
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    bare = encoded.lengths + len(prefix) + len(suffix)
    kept = np.concatenate([[0], np.cumsum(bare > 0)])
    boundaries = kept[np.concatenate([[0], np.cumsum(sizes)])]
    sizes, bare = np.diff(boundaries), bare[bare > 0]
    last = boundaries[1:][sizes > 0] - 1

    lengths = bare.astype(np.int32)
    lengths[last] += eod is not None
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    inserted = [(starts + place, token) for place, token in enumerate(prefix)]
    inserted += [(starts + bare + place, token) for place, token in enumerate(suffix, -len(suffix))]
    if eod is not None:
        inserted.append((starts[last] + bare[last], eod))

    ids, dtype = encoded.ids, dtype_for(tokenizer.vocab_size)
    ids = ids.view(dtype) if ids.itemsize == dtype.itemsize else ids.astype(dtype)
    if not inserted:
        return Documents(ids, lengths, sizes)
    tokens = np.empty(lengths.sum(), ids.dtype)
    from_text = np.ones(len(tokens), bool)
    for places, token in inserted:
        tokens[places], from_text[places] = token, False
    tokens[from_text] = ids
    return Documents(tokens, lengths, sizes)
