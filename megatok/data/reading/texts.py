"""Files that hold no records of their own: a text file, and the files of a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatok.data.reading.batches import Batch, Record, Segment, not_utf8, too_long
from megatok.data.reading.input_files import Bundle
from megatok.data.reading.options import Reading
from megatok.data.reading.streams import Chunks
from megatok.errors import RecordError


@dataclass(kw_only=True)
class Text(Segment):
    """A file that is one document."""

    content: bytes | None
    """None if it is too long."""

    def __len__(self) -> int:
        return 1

    @property
    def ends_overlong(self) -> bool:
        return self.content is None

    def parse_into(self, batch: Batch, first: int, reading: Reading) -> None:
        if self.content is None:
            batch.bad[first] = too_long(reading)
            return
        try:
            text = self.content.decode().replace("\r\n" if b"\n" in self.content else "\r", "\n")
        except UnicodeDecodeError as error:
            batch.bad[first] = not_utf8(error)
        else:
            batch.add(first, dict.fromkeys(reading.json_keys or ["text"], text))


def cut_text(chunks: Chunks, reading: Reading) -> Iterator[Text]:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size > reading.max_document_bytes:
            yield Text(content=None, size=0)
            return
    yield Text(content=b"".join(parts), size=size)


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
