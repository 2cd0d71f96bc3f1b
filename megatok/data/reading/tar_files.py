"""The files in a tar archive, which is read once, from its start."""

import io
import logging
import tarfile
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from megatok.data.reading import streams
from megatok.data.reading.file_names import OneCorpus, is_accessory, is_marker, stem_and_format
from megatok.data.reading.input_files import InputFile
from megatok.data.reading.options import Reading
from megatok.errors import FileError

logger = logging.getLogger("megatok")

_PARTNERS: dict[str | None, str] = {"text": "jsonl", "jsonl": "text"}


class Member(NamedTuple):
    file: InputFile
    """Named as if the archive were a folder."""
    content: BinaryIO
    fields: bytes | None = None
    """For a text, the JSON file of the same name next to it, as in a sample of WebDataset."""


def members(archive: InputFile, chunks: streams.Chunks, reading: Reading) -> Iterator[Member]:
    """Those that a folder would give. Each must be read before the next is asked for."""
    name = str(archive)
    corpus = OneCorpus(name, reading.input_format, lambda glob: f"tar://{glob}::{name}")
    hashes = array("q")  # millions of names would take gigabytes
    for path, size, content, fields in _samples(_files(chunks, name), reading):
        corpus.add(path)
        yield Member(InputFile(f"{name}/{path}", size, has_ranges=False), content, fields)
        hashes.append(hash(path))
    if not hashes:
        raise FileError(f"{name} holds no file of text or records. Leave it out.")
    if repeats := len(hashes) - len(np.unique(hashes)):
        raise FileError(
            f"{name} holds {repeats:,} file(s) under the name of an earlier one, as 'tar -tf FILE "
            "| sort | uniq -d' shows. Unpack it to take the last of each. If it is several "
            "archives in one, give them one by one."
        )


class _File(NamedTuple):
    path: str
    size: int
    content: BinaryIO
    fields: bytes | None = None


def _samples(files: Iterator[_File], reading: Reading) -> Iterator[_File]:
    """A text and a JSON file that follow one another under one name become one."""
    held: _File | None = None
    for file in files:
        stem, named = stem_and_format(file.path)
        may_pair = named == "text" or file.path.lower().endswith(".json")
        may_pair &= file.size <= reading.max_document_bytes
        if held and may_pair and stem_and_format(held.path) == (stem, _PARTNERS[named]):
            text, fields = (file, held) if named == "text" else (held, file)
            yield text._replace(fields=fields.content.read())
            held = None
            continue
        if held:
            yield held
        held = file._replace(content=io.BytesIO(file.content.read())) if may_pair else None
        if not held:
            yield file
    if held:
        yield held


def _files(chunks: streams.Chunks, name: str) -> Iterator[_File]:
    # Zeros mark the end, and another archive may follow them, as after `cat`.
    options: dict[str, Any] = {"tarinfo": _StrictHeader, "ignore_zeros": True, "encoding": "utf-8"}
    with tarfile.open(mode="r|", fileobj=streams.as_file(chunks), **options) as archive:
        end, left_out = 0, []
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            end, path = archive.offset, entry.name.removeprefix("./").lstrip("/")
            if entry.isdir() or is_marker(path):
                continue
            if is_accessory(path):
                left_out += [path] if stem_and_format(path)[1] else []
            elif entry.isfile() and (content := archive.extractfile(entry)):
                yield _File(path, entry.size, cast(BinaryIO, content))
            else:
                raise FileError(
                    f"{path!r} in {name} is a link, or no file. Unpack the archive, or make it "
                    "with 'tar --dereference --hard-dereference'."
                )
        if archive.offset == end:
            raise EOFError("it lacks the zeros that end a tar archive")
    if left_out:
        logger.warning(
            "Leaving out %d file(s) in %s, such as %r.", len(left_out), name, left_out[0]
        )


class _StrictHeader(tarfile.TarInfo):
    """tarfile passes over a damaged header, or takes it for the end, and loses files either way."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise ValueError(f"the tar archive has a damaged header ({error})") from None
