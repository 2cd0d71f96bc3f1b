"""Files that hold no records of their own: text files, and the files of a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from megatok.data.reading import streams
from megatok.data.reading.batches import Batch, Record, Segment, not_utf8, too_long
from megatok.data.reading.input_files import Bundle
from megatok.data.reading.json_records import parse_object
from megatok.data.reading.options import Reading
from megatok.data.reading.streams import Chunks
from megatok.errors import RecordError

SEPARATED_NOTE = "documents between separators"


@dataclass(kw_only=True)
class Text(Segment):
    """A file that is one document."""

    contents: list[bytes | None]
    """None for one that is too long."""
    fields: bytes | None = None
    """A JSON object that describes it."""

    def __len__(self) -> int:
        return len(self.contents)

    @property
    def ends_overlong(self) -> bool:
        return self.contents[-1:] == [None]

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        keys = reading.json_keys or ["text"]
        for position, content in enumerate(self.contents, first):
            try:
                if content is None:
                    raise RecordError(too_long(reading))
                text = content.decode()
                if self.fields is None:
                    batch.add(position, dict.fromkeys(keys, text))
                else:
                    batch.add(position, parse_object(self.fields, batch) | {"text": text})
            except UnicodeDecodeError as error:
                batch.bad[position] = not_utf8(error)
            except RecordError as error:
                batch.bad[position] = str(error)


class SeparatedTexts(Text):
    """Some of the documents between a file's separators."""

    unit = "record"

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        super().parse_into(batch, first, reading)
        batch.notes[SEPARATED_NOTE] += len(self)


def cut_text(chunks: Chunks, reading: Reading) -> Iterator[Text]:
    if reading.separator:
        return _cut_separated(chunks, reading, reading.separator.encode(errors="surrogateescape"))
    return iter([_whole(chunks, reading.max_document_bytes)])


def _whole(chunks: Chunks, limit: int) -> Text:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size > limit:
            return Text(contents=[None], size=0)
    content = b"".join(parts)
    return Text(contents=[content.replace(_line_end_in(content), b"\n")], size=size)


def _line_end_in(content: bytes) -> bytes:
    return b"\r\n" if b"\n" in content else b"\r"


def _cut_separated(chunks: Chunks, reading: Reading, separator: bytes) -> Iterator[Text]:
    """The blank lines round a separator belong to it, and white space alone is no document."""
    pieces = _split(_with_lf(chunks), separator.replace(b"\r\n", b"\n"), reading.max_document_bytes)
    start = [next(pieces)]
    if start != [None]:  # which must be refused without reading to its end
        start += islice(pieces, 1)
    kind = Text if len(start) == 1 and start != [None] else SeparatedTexts
    contents, size = list[bytes | None](), 0
    for piece in chain(start, pieces):
        if piece is None:
            contents.append(None)
        elif piece and not piece.isspace():
            contents.append(_without_blank_ends(piece))
            size += len(piece)
        if piece is None or size >= reading.batch_bytes:
            yield kind(contents=contents, size=size)
            contents, size = [], 0
    yield kind(contents=contents, size=size)


def _without_blank_ends(piece: bytes) -> bytes:
    """Its first and last lines of text keep their own spaces."""
    start = piece.rfind(b"\n", 0, len(piece) - len(piece.lstrip())) + 1
    stop = piece.find(b"\n", len(piece.rstrip()))
    return piece[start:stop] if stop >= 0 else piece[start:]


def _split(chunks: Chunks, separator: bytes, limit: int) -> Iterator[bytes | None]:
    """As `bytes.split`. A piece that is over the limit is None, and is never held whole."""
    begun: list[bytes] | None = []  # None once it is too long
    begun_bytes, tail = 0, b""
    for chunk in chunks:
        *ended, rest = (tail + chunk).split(separator)
        for piece in ended:
            if begun is not None:
                yield b"".join([*begun, piece]) if begun_bytes + len(piece) <= limit else None
            begun, begun_bytes = [], 0
        settled = max(len(rest) - len(separator) + 1, 0)  # a separator may start in the tail
        tail, begun_bytes = rest[settled:], begun_bytes + settled
        if begun is not None and begun_bytes > limit:
            yield None
            begun = None
        if begun is not None:
            begun.append(rest[:settled])
    if begun is not None:
        yield b"".join([*begun, tail]) if begun_bytes + len(tail) <= limit else None


def _with_lf(chunks: Chunks) -> Chunks:
    head, chunks = streams.peek(chunks)
    line_end, held = _line_end_in(head), b""
    for chunk in chunks:
        chunk, held = held + chunk, b""
        if chunk.endswith(b"\r"):  # its LF may start the next chunk
            chunk, held = chunk[:-1], b"\r"
        yield chunk.replace(line_end, b"\n") if b"\r" in chunk else chunk
    yield held.replace(line_end, b"\n")


@dataclass(kw_only=True)
class Parsed(Segment):
    """For each line, its record, what makes it a bad one, or None if it is blank."""

    entries: list[Record | RecordError | None]

    def __len__(self) -> int:
        return len(self.entries)

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        for position, entry in enumerate(self.entries, first):
            if isinstance(entry, RecordError):
                batch.bad[position] = str(entry)
            elif entry is not None:
                batch.add(position, entry)


def read_bundle(bundle: Bundle, reading: Reading) -> Parsed:
    contents = [file.read(reading.max_document_bytes) for file in bundle.files]
    return Parsed(entries=list(bundle.parse(*contents)), size=sum(map(len, contents)))
