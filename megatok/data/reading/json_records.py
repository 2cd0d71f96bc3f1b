"""JSON Lines, and JSON that is one array or a run of pretty-printed objects."""

import codecs
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from typing import Any, BinaryIO, TypedDict, cast

import msgspec
import stringzilla

from megatok.checks import replace_surrogates
from megatok.data.reading import streams
from megatok.data.reading.batches import Batch, Record, Segment, not_utf8, too_long
from megatok.data.reading.json_values import split_values
from megatok.data.reading.options import Reading
from megatok.data.reading.streams import Chunks
from megatok.errors import RecordError
from megatok.tokenizer.engines.texts import Texts

SURROGATES_NOTE = "records with a lone surrogate, replaced by U+FFFD"
_NOTHING = b" \t\r\n\f\v\x1a"  # old Windows tools end a file with Ctrl-Z
_FEWEST_BYTES_FOR_ARROW = 1 << 15  # each call to its parser has a cost of its own
_MOST_BYTES_TO_JOIN = 1 << 18


@dataclass(kw_only=True)
class Lines(Segment):
    values: list[bytes]
    overlong: bool = False
    """Whether one more follows, which was too long to keep."""

    def __len__(self) -> int:
        return len(self.values) + 1 if self.overlong else len(self.values)

    @property
    def ends_overlong(self) -> bool:
        return self.overlong

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        decode = _decoder(reading.named_columns if reading.json_keys else ()).decode
        limit, positions = reading.max_document_bytes, range(first, first + len(self.values))
        if self.overlong:
            batch.bad[positions.stop] = too_long(reading)
        if self.size <= limit:
            try:
                records = list(map(decode, self.values))
            except (ValueError, RecursionError):
                pass
            else:
                batch.add_all(first, records)
                return
        for position, value in zip(positions, self.values, strict=True):
            if len(value.rstrip(b"\r\n")) > limit:
                batch.bad[position] = too_long(reading)
            elif value := value.removeprefix(codecs.BOM_UTF8).strip(_NOTHING):
                try:
                    batch.add(position, _parse_one(value, decode, batch))
                except RecordError as error:
                    batch.bad[position] = str(error)

    def fields_of(self, index: int) -> list[str] | None:
        text = self.values[index].decode("utf-8-sig", "replace").strip(_NOTHING.decode())
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):
            return None


class Values(Lines):
    """Elements of an array. Several may share a line, so they go by their number."""

    unit = "record"


@dataclass(kw_only=True)
class Block(Segment):
    """Whole lines that end in LF or CRLF. They are taken apart only if they must be."""

    content: bytes

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return int(stringzilla.count(self.content, b"\n")) + (not self.content.endswith(b"\n"))

    @cached_property
    def _lines(self) -> Lines:
        return Lines(values=io.BytesIO(self.content).readlines(), size=self.size)

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        if texts := self._texts(reading):
            with suppress(ValueError, RecursionError):
                batch.add_texts(first, texts, self._other_fields(reading))
                return
        self._lines.parse_into(batch, first, reading)

    def fields_of(self, index: int) -> list[str] | None:
        return self._lines.fields_of(index)

    def _texts(self, reading: Reading) -> dict[str, Texts] | None:
        fits = _FEWEST_BYTES_FOR_ARROW <= self.size <= reading.max_document_bytes
        if not (fits and reading.text_sources and self._has_objects_on_all_lines()):
            return None
        from megatok.data.reading.arrow.texts import texts_in_json  # pyarrow takes long to import

        texts = texts_in_json(self.content, reading)
        return texts if texts and all(len(each) == len(self) for each in texts.values()) else None

    def _has_objects_on_all_lines(self) -> bool:
        """If so, none spans two lines, and it is enough to count them to know that each has one."""
        ending = b"\r\n" if self.content.endswith(b"\r\n") else b"\n"
        is_enclosed = self.content.startswith(b"{") and self.content.endswith((b"}", b"}" + ending))
        return is_enclosed and stringzilla.count(self.content, b"}%s{" % ending) == len(self) - 1

    def _other_fields(self, reading: Reading) -> list[Record] | None:
        """A table would change them: it has one type for each column."""
        if not reading.other_columns:
            return None
        return _decoder(reading.other_columns).decode_lines(self.content)


def with_blocks_joined(segments: Iterable[Segment]) -> Iterator[Segment]:
    """The same lines in fewer blocks, so that many small files parse as fast as a large one."""
    for can_join, run in groupby(segments, _can_join):
        if can_join:
            content = b"".join([cast(Block, block).content for block in run])
            yield Block(content=content, size=len(content))
        else:
            yield from run


def _can_join(segment: Segment) -> bool:
    is_small = segment.size < _MOST_BYTES_TO_JOIN
    return isinstance(segment, Block) and is_small and segment.content.endswith(b"\n")


def line_range(file: BinaryIO, part: range) -> Chunks:
    """The lines that start in those bytes of a file."""
    position, has_begun = max(part.start - 1, 0), part.start == 0
    file.seek(position)
    for chunk in streams.read_chunks(file):
        start = 0
        if not has_begun:
            start = chunk.find(b"\n") + 1 or len(chunk)
            has_begun = chunk[start - 1] == ord("\n")
            if position + start >= part.stop:
                return
        if (end := chunk.find(b"\n", max(part.stop - 1 - position, start))) >= 0:
            yield chunk[start : end + 1]
            return
        yield chunk[start:]
        position += len(chunk)
    if position < part.stop:
        raise EOFError("it has shrunk during the run")


def cut_lines(chunks: Chunks, reading: Reading) -> Iterator[Segment]:
    ended: list[bytes | memoryview] = []  # the parts of whole lines, until they fill a batch
    begun: list[bytes] = []  # those of a line whose end is yet to come
    ended_bytes, begun_bytes, skipping = 0, 0, False
    for chunk in chunks:
        if skipping:
            _, newline, chunk = chunk.partition(b"\n")
            skipping = not newline
        if end := chunk.rfind(b"\n") + 1:
            ended += [*begun, memoryview(chunk)[:end]]
            ended_bytes += begun_bytes + end
            begun, begun_bytes = [], 0
        begun.append(chunk[end:])
        begun_bytes += len(chunk) - end
        is_overlong = begun_bytes > reading.max_document_bytes + len(b"\r")
        if is_overlong or ended_bytes >= reading.batch_bytes:
            content, ended, ended_bytes = b"".join(ended), [], 0
            yield from _lines_in(content, reading)
        if is_overlong:
            yield Lines(values=[], size=0, overlong=True)
            begun, begun_bytes, skipping = [], 0, True
    yield from _lines_in(b"".join([*ended, *begun]), reading)


def _lines_in(content: bytes, reading: Reading) -> Iterator[Segment]:
    if b"\r" in content and stringzilla.count(content, b"\r") > stringzilla.count(content, b"\r\n"):
        # Like Megatron, take a lone CR for a line's end.
        yield Lines(values=content.splitlines(keepends=True), size=len(content))
        return
    start = 0
    while start < len(content):
        # To cut is to copy, so what is too little for a batch of its own stays with the last.
        end = content.find(b"\n", start + reading.batch_bytes - 1, -reading.batch_bytes) + 1
        block = content[start : end or len(content)]
        yield Block(content=block, size=len(block))
        start += len(block)


def cut_values(chunks: Chunks, reading: Reading, name: str) -> Iterator[Values]:
    head, chunks = streams.peek(chunks)
    in_array, limit = head.lstrip().startswith(b"["), reading.max_document_bytes
    values, size = [], 0
    for value in split_values(chunks, in_array=in_array, max_bytes=limit, name=name):
        if value is not None:
            values.append(value)
            size += len(value)
        if value is None or size >= reading.batch_bytes:
            yield Values(values=values, size=size, overlong=value is None)
            values, size = [], 0
    yield Values(values=values, size=size)


@cache
def _decoder(columns: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """Skips the other fields without building them."""
    wanted = TypedDict("wanted", dict.fromkeys(columns, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(wanted if columns else dict)


def parse_object(content: bytes, batch: Batch) -> Record:
    return _parse_one(content.removeprefix(codecs.BOM_UTF8), _decoder(()).decode, batch)


def _parse_one(value: bytes, decode: Callable[[bytes], Record], batch: Batch) -> Record:
    try:
        return decode(value)
    except (ValueError, RecursionError):
        pass
    # Megatron reads with the standard library, which also takes NaN and lone surrogates.
    try:
        record = json.loads(value.decode())
        spelled = json.dumps(record, ensure_ascii=False)
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None
    except json.JSONDecodeError as error:
        raise RecordError(
            f"not valid JSON ({error.msg}: column {error.colno}); it starts "
            f"{error.doc[:30]!r}. Write one object a line, or name the format with --input-format"
        ) from None
    except (ValueError, RecursionError):
        raise RecordError("the JSON is nested too deeply, or holds a huge number") from None
    if not isinstance(record, dict):
        raise RecordError(f'expected an object such as {{"text": "..."}}, not {spelled[:30]!r}')
    mended = replace_surrogates(spelled)
    if mended == spelled:
        return record
    batch.notes[SURROGATES_NOTE] += 1
    return dict(json.loads(mended))
