"""Pieces of input: small enough to hold, and readable by any worker on any machine.

A piece of a plain or Parquet file names a range, which the worker reads. What must be read from
its start, such as an archive, is read by the driver, and its pieces carry their content.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from megatok.data.reading.options import Reading
from megatok.data.reading.records import Block, not_utf8, parse_json, too_long
from megatok.data.reading.sources import Source
from megatok.data.reading.streams import HEAD_BYTES
from megatok.errors import FileError


@dataclass(frozen=True)
class Piece(ABC):
    source: Source
    reached: int
    """How far into the file, in its own bytes, the work is once this piece is done."""

    unit: ClassVar[str] = "line"

    @abstractmethod
    def read(self, reading: Reading) -> Block: ...

    def units_before(self) -> int:
        """The lines or rows that a shard passes over, if this is its first piece of the file."""
        return 0


def split_lines(content: bytes) -> list[bytes]:
    """With their line ends, since the fastest way to split keeps them."""
    if b"\r" in content:  # like Megatron, take a lone CR for a line's end
        return content.splitlines(keepends=True)
    return io.BytesIO(content).readlines()


def _parse_lines(lines: Sequence[bytes | None], reading: Reading) -> Block:
    return parse_json(lines, reading, positions=range(len(lines)), extent=len(lines))


@dataclass(frozen=True)
class LineRange(Piece):
    """The lines that start in the bytes from `start` up to `reached`."""

    start: int

    def read(self, reading: Reading) -> Block:
        # Left to itself, s3fs would fetch 50 MiB for every piece.
        with self.source.open(read_ahead=self.reached - self.start + HEAD_BYTES) as file:
            if not self._seek_first_line(file):
                return Block(0, 0)
            wanted = self.reached - file.tell()
            content = file.read(wanted)
            if len(content) < wanted:
                raise FileError(f"{self.source} has shrunk during the run. Start the run again.")
            lines: list[bytes | None] = [*split_lines(content)]
            if not content.endswith(b"\n"):
                last = _finish_line(
                    file, lines.pop() or b"", reading.max_document_bytes + len(b"\r")
                )
                lines += [None] if last is None else split_lines(last)
        return _parse_lines(lines, reading)

    def _seek_first_line(self, file: BinaryIO) -> bool:
        position = self.start
        if position:
            file.seek(position - 1)
            while chunk := file.read(min(HEAD_BYTES, self.reached - position)):
                if (newline := chunk.find(b"\n")) >= 0:
                    position += newline
                    break
                position += len(chunk)
            else:
                return False
        file.seek(position)
        return True

    def units_before(self) -> int:
        if not self.start:
            return 0
        with self.source.open() as file:
            sizes = (
                min(HEAD_BYTES, self.start - 1 - at) for at in range(0, self.start, HEAD_BYTES)
            )
            return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def _finish_line(file: BinaryIO, begun: bytes, max_bytes: int) -> bytes | None:
    """The line that starts with `begun`, or None as soon as it proves too long."""
    parts, size = [begun], len(begun)
    while size <= max_bytes:
        part, newline, _ = file.read(HEAD_BYTES).partition(b"\n")
        parts += (part, newline)
        size += len(part)
        if newline or not part:
            return b"".join(parts)
    return None


@dataclass(frozen=True)
class Lines(Piece):
    content: bytes
    overlong: bool = False
    """Whether one more line follows, which was too long to keep."""

    def read(self, reading: Reading) -> Block:
        return _parse_lines([*split_lines(self.content), *[None] * self.overlong], reading)


@dataclass(frozen=True)
class Values(Piece):
    """Elements of a JSON array. Several may share a line, so they go by their number."""

    values: list[bytes | None]
    unit = "record"

    def read(self, reading: Reading) -> Block:
        count = len(self.values)
        return parse_json(self.values, reading, positions=range(count), extent=count)


@dataclass(frozen=True)
class Text(Piece):
    """A file that is one document; None if it is too long."""

    content: bytes | None

    def read(self, reading: Reading) -> Block:
        if self.content is None:
            return Block(1, 0, bad={0: too_long(reading)})
        try:
            text = self.content.decode().replace("\r\n" if b"\n" in self.content else "\r", "\n")
        except UnicodeDecodeError as error:
            return Block(1, len(self.content), bad={0: not_utf8(error)})
        return Block(
            1, len(self.content), [dict.fromkeys(reading.json_keys or ["text"], text)], [0]
        )
