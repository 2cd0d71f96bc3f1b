"""Reading a range of a pair as records, with the ids, masks and sources that they stand for."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.batches import Batch, Record, Segment, too_long
from megatok.data.reading.options import Reading
from megatok.data.reading.stored.decoding import bounds_of, decoder_for
from megatok.data.reading.stored.files import OWN_TOKENS, Form, StoredFile
from megatok.data.reading.stored.outlines import restored
from megatok.data.store.indexed import Documents, Sections
from megatok.data.store.pairs import Pair, check_mask, check_pair
from megatok.data.store.sources import OUTLINE_FIELD, LineCounter, SourceRun
from megatok.errors import ConfigError, RecordError

_DOCUMENTS_AT_ONCE = 1 << 15


@dataclass(kw_only=True)
class StoredDocuments(Segment):
    unit: ClassVar[str] = "record"
    form: Form
    halves: list[Documents]
    """The ids, and then their mask if they have one."""
    sources: list[SourceRun]

    def __len__(self) -> int:
        return len(self.halves[0].sizes)

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        ids = self.halves[0]
        kept = [each for run in self.sources for each in run.fields or repeat({}, len(run.numbers))]
        lengths = np.diff(_token_bounds(ids)).tolist()
        records = [{**fields, "tokens": count} for fields, count in zip(kept, lengths, strict=True)]
        self._tell_apart(records, kept, reading.inspected_columns)
        if reading.needs_texts or self.form.is_text_inspected(reading.inspected_columns):
            self._add_with_texts(batch, first, records, reading)
        else:
            batch.add_all(first, records)

    def chosen(self, is_kept: NDArray[np.bool_]) -> list[Documents]:
        """The `halves` of some of the documents."""
        # Neighbours are copied in one piece.
        edges = _token_bounds(self.halves[0])[np.diff(is_kept, prepend=False, append=False)]
        stretches = [slice(0), *map(slice, edges[::2].tolist(), edges[1::2].tolist())]
        return [
            Documents(
                np.concatenate([tokens[each] for each in stretches]),
                lengths[np.repeat(is_kept, sizes)],
                sizes[is_kept],
            )
            for tokens, lengths, sizes in self.halves
        ]

    def sources_of(
        self, indices: NDArray[np.int64], more_fields: list[Record] | None
    ) -> Iterator[SourceRun]:
        """Of some of the documents, each with its entry of `more_fields` added."""
        starts = bounds_of(np.array([len(run.numbers) for run in self.sources]))
        places = np.searchsorted(indices, starts).tolist()
        for run, start, (first, stop) in zip(self.sources, starts, pairwise(places), strict=False):
            own = indices[first:stop] - start
            fields = run.fields and [run.fields[each] for each in own.tolist()]
            if more_fields:
                pairs = zip(fields or repeat({}), more_fields[first:stop], strict=False)
                fields = [kept | more for kept, more in pairs]
            if first < stop:
                yield run._replace(numbers=np.asarray(run.numbers)[own], fields=fields)

    def _tell_apart(self, records: list[Record], kept: list[Record], named: Sequence[str]) -> None:
        """A kept field may have the name of a document's own. Each then needs a longer one."""
        for name, own in self.form.own_fields.items():
            if name in named and any(name in fields for fields in kept):
                raise ConfigError(
                    f"{name!r} may mean a document's own {name}, or the field of that name which "
                    f"{self.form.name} has kept. Write {own} or kept.{name}."
                )
            if f"kept.{name}" in named:
                for record, fields in zip(records, kept, strict=True):
                    record[f"kept.{name}"] = fields.get(name)
        if OWN_TOKENS in named:
            for record in records:
                record[OWN_TOKENS] = record["tokens"]

    def _add_with_texts(
        self, batch: Batch, first: int, records: list[Record], reading: Reading
    ) -> None:
        values = decoder_for(self.form, reading).values(self.halves[0], self.form)
        fields, limit = self.form.text_fields, reading.max_document_bytes
        for position, (record, value) in enumerate(zip(records, values, strict=True), start=first):
            if isinstance(value, RecordError):
                batch.bad[position] = str(value)
            elif len("".join(value) if isinstance(value, list) else value) > limit:
                batch.bad[position] = too_long(reading)
            else:
                outline = record.get(OUTLINE_FIELD)
                record |= dict.fromkeys(fields, restored(value, outline) if outline else value)
                batch.add(position, record)


def copied_halves(batch: Batch, dtypes: Sequence[np.dtype[Any]]) -> list[Documents]:
    """The ids, and the mask if there is one, of the records that a batch still has."""
    is_kept = np.zeros(batch.starts[-1], bool)
    is_kept[batch.positions] = True
    pieces = [
        [
            Documents(np.empty(0, each), np.empty(0, np.int32), np.empty(0, np.int64))
            for each in dtypes
        ]
    ]
    for segment, (start, stop) in zip(batch.segments, pairwise(batch.starts), strict=True):
        if isinstance(segment, StoredDocuments):
            pieces.append(segment.chosen(is_kept[start:stop]))
    return [
        Documents(*map(np.concatenate, zip(*half, strict=True)))
        for half in zip(*pieces, strict=True)
    ]


def cut_documents(
    file: StoredFile, held: range, reading: Reading
) -> Iterator[tuple[StoredDocuments, int]]:
    """The documents that start in those bytes. Each segment comes with the byte that it reaches."""
    pairs = [Pair(prefix) for prefix in (file.prefix, file.mask_prefix) if prefix]
    if not held.start:  # or damage would get a new checksum, and pass as sound
        for pair in pairs:
            check_pair(pair)
        for mask in pairs[1:]:
            check_mask(pairs[0], mask)
    sections, sources = pairs[0].sections, _Sources(file, pairs[0])
    documents = range(*(_first_from(sections, byte) for byte in (held.start, held.stop)))
    if not file.size:
        documents = range(pairs[0].documents)
    for first, start, lengths, sizes in _stretches(sections, documents, reading.batch_bytes):
        stop = start + int(lengths.sum(dtype=np.int64))
        halves = [
            Documents(pair.sections.tokens.read(start, stop), lengths, sizes) for pair in pairs
        ]
        runs = list(sources.of(first, first + len(sizes)))
        size = halves[0].tokens.nbytes
        segment = StoredDocuments(
            size=size, before=first, form=file.form, halves=halves, sources=runs
        )
        yield segment, sections.tokens.byte_of(stop)


def _first_from(sections: Sections, byte: int) -> int:
    """The first document that starts at this byte or later. Empty ones at the end start before."""

    def start_of(document: int) -> int:
        return sections.tokens.byte_of(_first_token(sections, document))

    documents = range(sections.document_index.size - 1)
    if byte >= sections.tokens.end:
        return len(documents)
    return bisect_left(documents, byte, key=start_of) if byte else 0


def _first_token(sections: Sections, document: int) -> int:
    sequence = int(sections.document_index.read(document, document + 1)[0])
    if sequence == sections.lengths.size:
        return sections.tokens.size
    return int(sections.offsets.read(sequence, sequence + 1)[0]) // sections.tokens.dtype.itemsize


def _stretches(
    sections: Sections, documents: range, most_bytes: int
) -> Iterator[tuple[int, int, NDArray[Any], NDArray[Any]]]:
    """Each one's first document and first token, and its `lengths` and `sizes`."""
    most_tokens = max(most_bytes // sections.tokens.dtype.itemsize, 1)
    for first in documents[::_DOCUMENTS_AT_ONCE]:
        boundaries = sections.document_index.read(
            first, min(first + _DOCUMENTS_AT_ONCE, documents.stop) + 1
        )
        lengths = sections.lengths.read(int(boundaries[0]), int(boundaries[-1]))
        boundaries = boundaries - boundaries[0]
        starts, origin = bounds_of(lengths)[boundaries], _first_token(sections, first)
        cuts = np.flatnonzero(np.diff(starts[:-1] // most_tokens)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(starts) - 1]):
            own = boundaries[start : stop + 1]
            yield (
                first + start,
                origin + int(starts[start]),
                lengths[own[0] : own[-1]],
                np.diff(own),
            )


class _Sources:
    """A pair's first sources. Where those are unknown, the pair itself is the source."""

    def __init__(self, file: StoredFile, pair: Pair) -> None:
        self._name, self._file, self._counter = str(file), pair.open_sources(), LineCounter()
        self._counter.add(
            [*file.earlier_lines, *(pair.manifest.line_ranges if pair.manifest else ())]
        )

    def of(self, first: int, stop: int) -> Iterator[SourceRun]:
        found = (
            self._file.runs(first, stop, self._counter.lines_before)
            if self._file
            else [stop - first]
        )
        for run in found:
            if isinstance(run, int):
                run = SourceRun(self._name, StoredDocuments.unit, np.arange(run) + first + 1)
            first += len(run.numbers)
            yield run


def _token_bounds(documents: Documents) -> NDArray[np.int64]:
    return bounds_of(documents.lengths)[bounds_of(documents.sizes)]
