"""A file as a stream of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import io
import lzma
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from isal import igzip

from megatok.errors import FileError

CHUNK_BYTES = 1 << 18
HEAD_BYTES = 1 << 16
LFS_POINTER = b"version https://git-lfs"
Chunks = Iterator[bytes]

_BOMS = {  # UTF-32's comes first, because it starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_IN_TEXT = bytes(code for code in range(32) if code not in b"\a\b\t\n\v\f\r\x1a\x1b")
_OTHER_CONTAINERS = {"zip": b"PK\x03\x04", "7z": b"7z\xbc\xaf", "lz4": b"\x04\x22\x4d\x18"}


def read_chunks(file: BinaryIO) -> Chunks:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """The start of a stream, and the whole stream again."""
    head = b""
    while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:HEAD_BYTES], chain([head], chunks)


def decompressor(head: bytes) -> Callable[[Chunks], Chunks] | None:
    """Told by content, since names lie and pipes have none."""
    if head.startswith(b"\x1f\x8b"):
        return _gunzip
    if head.startswith(b"\xfd7zXZ\0"):
        return partial(_members, lzma.LZMADecompressor)
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return partial(_members, bz2.BZ2Decompressor)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # a skippable frame
        return partial(_members, _zstd_decompressor)
    return None


def encoding_of(head: bytes, given: str | None, name: str) -> str:
    """A BOM outranks the encoding that the user gave for the files without one."""
    for kind, magic in _OTHER_CONTAINERS.items():
        if head.startswith(magic) and b"\0" in head:
            if name.lower().endswith((".xlsx", ".ods")):
                raise FileError(f"{name} is a workbook. Save its sheet as CSV, in UTF-8.")
            raise FileError(f"{name} is a {kind} file. Unpack it, and give the files in it.")
    if head.startswith(LFS_POINTER):
        raise FileError(f"{name} is a Git LFS pointer, not the file. Run 'git lfs pull' beside it.")
    marked = next((encoding for bom, encoding in _BOMS.items() if head.startswith(bom)), given)
    if marked is None and _is_binary(head):
        raise FileError(
            f"{name} starts with bytes that text does not hold, so it is damaged, binary, or "
            "UTF-16 without a BOM. For that, pass --encoding utf-16-le or utf-16-be."
        )
    return codecs.lookup(marked or "utf-8").name.removesuffix("-sig")


def _is_binary(head: bytes) -> bool:
    """Russian or Arabic in UTF-16 is valid UTF-8 too. JSON with a damaged line is no such case."""
    start = head[:4096]
    odd = len(start) - len(start.translate(None, _NOT_IN_TEXT))
    return b"\0" in head[:4] or (odd > 1 + len(start) // 32 and not head.startswith(b'{"'))


def as_utf8(chunks: Chunks, encoding: str, name: str) -> Chunks:
    """UTF-8 passes unchecked, so that a bad byte spoils only its own record."""
    if encoding == "utf-8":
        yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise FileError(
            f"{name} is cut short, or not in the encoding {encoding}: {error}. Check --encoding."
        ) from error


def _zstd_decompressor() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # Large dumps are often made with --long=31, which the default window refuses.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


def _members(new_decompressor: Callable[[], Any], chunks: Chunks) -> Chunks:
    """The standard library's files take a damaged later member for garbage, and stop quietly."""
    member = None
    for chunk in chunks:
        while chunk or (member and not member.needs_input):
            if member is None:
                if not (chunk := chunk.lstrip(b"\0")):  # padding
                    break
                member = new_decompressor()
            yield member.decompress(chunk, CHUNK_BYTES)
            chunk, member = (member.unused_data, None) if member.eof else (b"", member)
    if member:
        raise EOFError("the archive ends in the middle of its data")


def _gunzip(chunks: Chunks) -> Chunks:
    """isal inflates about twice as fast as zlib."""
    with igzip.IGzipFile(fileobj=as_file(chunks)) as file:  # type: ignore[no-untyped-call]
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def as_file(chunks: Iterable[bytes]) -> BinaryIO:
    return io.BufferedReader(ChunkFile(chunks))


class ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._current = iter(chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._current.readinto(buffer)):
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._current = io.BytesIO(chunk)
        return count
