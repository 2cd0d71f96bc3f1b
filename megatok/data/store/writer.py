"""Writing a pair and the files beside it, from new documents or from finished pairs."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from megatok.data.store import indexed, sources
from megatok.data.store.indexed import Documents, Section
from megatok.data.store.manifest import Manifest, join_manifests
from megatok.data.store.names import SUFFIXES
from megatok.data.store.pairs import Pair
from megatok.data.store.sources import TABLE_ROW, LineCounter, SourceRun
from megatok.data.store.staging import Spool, Staging
from megatok.errors import FileError
from megatok.io import storage

CountLines = Callable[[str, int], int]
"""Reads a file to count its lines before a byte."""


class Progress(NamedTuple):
    done_bytes: int
    total_bytes: int | None
    """Of the files as they are stored. None if a pipe is among them."""
    records: int


class PairWriter:
    """Writes in constant memory. One that `resumes` can `keep` the pairs of an earlier run."""

    def __init__(
        self, staging: Staging, name: str, dtype: np.dtype[Any], *, resumes: bool = False
    ) -> None:
        self.dtype = dtype
        self._spool: Callable[[str], Spool] = lambda kind: staging.spool(f"{name}.{kind}")
        # The arrays of the .idx and the table of the .sources wait in spools until the end.
        self._lasting = [
            staging.spool(f"{name}.{kind}", resumes=resumes)
            for kind in ("bin", "sources", "table", "lengths", "boundaries")
        ]
        self.bin, self._sources, self._table, self._lengths, self._boundaries = self._lasting
        self._modes, self._skipped, self._manifests = map(
            self._spool, ("modes", "skipped", "manifests")
        )
        self._lines = LineCounter()

    @property
    def tokens(self) -> int:
        return self.bin.size // self.dtype.itemsize

    @property
    def sequences(self) -> int:
        return self._lengths.size // 4

    @property
    def documents(self) -> int:
        return self._boundaries.size // 8

    def add(self, documents: Documents, runs: Sequence[SourceRun] | None) -> None:
        """`runs` has the source of each document. A mask has none."""
        count = len(documents.sizes)
        if runs is not None and sum(len(run.numbers) for run in runs) != count:
            raise AssertionError(f"{count} documents came with another number of sources.")
        self._check_room(len(documents.lengths))
        self._boundaries.append(self.sequences + np.cumsum(documents.sizes, dtype=np.int64))
        self._lengths.append(documents.lengths)
        self.bin.append(documents.tokens)
        if count:
            block = sources.encode_block(runs) if runs else b""
            self._sources.append(block)
            self._table.append(TABLE_ROW.pack(count, len(block)))

    def add_skipped(
        self,
        file: str,
        unit: str,
        number: int,
        cause: str,
        start: int = 0,
        file_bytes: int | None = None,
    ) -> None:
        """`start` and `file_bytes` are as in a `SourceRun`."""
        entry = {"file": file, unit: number, "cause": cause}
        if start:
            entry |= {"after_byte": start, "file_bytes": file_bytes}
        self._skipped.append(json.dumps(entry).encode() + b"\n")

    def add_pair(self, pair: Pair, lines_before: CountLines | None = None) -> None:
        """Append a finished pair. If it turns out damaged, this writer is of no more use."""
        sections = pair.sections
        self._check_room(pair.sequences)
        sections.check()
        pair.check_checksum("idx")
        for number, boundaries in enumerate(sections.document_index.chunks()):
            ends = boundaries[1:] if number == 0 else boundaries
            self._boundaries.append(self.sequences + ends)
        for spool, section in ((self._lengths, sections.lengths), (self._modes, sections.modes)):
            for chunk in section.chunks() if section else ():
                spool.append(chunk)
        for block in pair.checked_blocks("bin"):
            self.bin.append(block)
        self._add_sources_of(pair)
        self._add_account(pair.prefix, pair.manifest, lines_before)

    def write_back(self) -> None:
        """Leave all that a later run needs to `keep` the pairs that were added."""
        for spool in self._lasting:
            spool.flush()
        self.bin.write_back()

    def holds_next(self, manifest: Manifest) -> bool:
        """Whether an earlier run added that pair next: its files can be put together again."""
        try:
            tokens, blocks, table, lengths, ends = self._next_sections(manifest)
            own_ends = (chunk - self.sequences for chunk in ends.chunks())
            files: dict[str, Iterable[Any]] = {
                "bin": tokens.chunks(),
                "idx": _index(self.dtype, lengths, ends.size, own_ends),
            }
            if blocks.size:
                rows = map(bytes, table.chunks())
                end = sources.encode_table(rows, table.size // TABLE_ROW.size)
                files["sources"] = chain(blocks.chunks(), end)
            return manifest.xxh3_128 == {kind: _checksum(file) for kind, file in files.items()}
        except FileError:  # a spool is cut short
            return False

    def keep(self, prefix: str, manifest: Manifest, lines_before: CountLines) -> None:
        """Take over a pair that it `holds_next`. Only its .json and .skipped need be left."""
        for spool, section in zip(self._lasting, self._next_sections(manifest), strict=True):
            spool.keep(section.end - section.start)
        self._add_account(prefix, manifest, lines_before)

    def drop_rest(self) -> None:
        """Of what an earlier run wrote."""
        for spool in self._lasting:
            spool.cut()

    def joined_manifest(self) -> Manifest | None:
        """Of all the pairs that were added."""
        return join_manifests(
            map(msgspec.json.Decoder(Manifest | None).decode, self._manifests.lines())
        )

    def finish(self, prefix: str, manifest: Manifest | None) -> dict[str, Spool | None]:
        """The files to publish. The manifest gets their checksums."""
        files = {"bin": self.bin, "idx": self._spool("idx")}
        lengths, ends = self._lengths.section(np.int32), self._boundaries.section(np.int64)
        for chunk in _index(self.dtype, lengths, ends.size, ends.chunks()):
            files["idx"].append(chunk)
        for block in self._modes.blocks():
            files["idx"].append(block)
        if self._sources.size:
            blocks = self._table.size // TABLE_ROW.size
            for content in sources.encode_table(self._table.blocks(), blocks):
                self._sources.append(content)
            files["sources"] = self._sources
        if manifest:
            manifest.xxh3_128 = {kind: spool.checksum() for kind, spool in files.items()}
            files["json"] = self._spool("json")
            files["json"].append(manifest.encode())
        if self._skipped.size:
            files["skipped"] = self._skipped
        return {prefix + suffix: files.get(suffix[1:]) for suffix in SUFFIXES}

    def _add_sources_of(self, pair: Pair) -> None:
        if found := pair.open_sources():
            pair.check_checksum("sources")
            for block in storage.blocks(found.file, 0, found.block_bytes):
                self._sources.append(block)
            self._table.append(found.table)
        elif pair.documents:
            self._table.append(TABLE_ROW.pack(pair.documents, 0))

    def _add_account(
        self, prefix: str, manifest: Manifest | None, lines_before: CountLines | None
    ) -> None:
        for line in skipped_lines(prefix, manifest, self._lines, lines_before):
            self._skipped.append(line)
        self._manifests.append(msgspec.json.encode(manifest) + b"\n")

    def _next_sections(self, manifest: Manifest) -> list[Section]:
        """Where such a pair would lie in each of the lasting spools, if it came next."""
        counts = manifest.counts
        table_bytes = documents = block_bytes = 0
        while documents < counts.documents:
            row = self._table.ahead(np.uint8, table_bytes + TABLE_ROW.size)
            in_block, size = TABLE_ROW.unpack(row.read(table_bytes, row.size).tobytes())
            if not in_block:
                raise FileError(f"{self._table.path} is damaged.")
            table_bytes, documents, block_bytes = row.size, documents + in_block, block_bytes + size
        return [
            self.bin.ahead(self.dtype, counts.tokens),
            self._sources.ahead(np.uint8, block_bytes),
            self._table.ahead(np.uint8, table_bytes),
            self._lengths.ahead(np.int32, counts.sequences),
            self._boundaries.ahead(np.int64, counts.documents),
        ]

    def _check_room(self, sequences: int) -> None:
        if self.sequences + sequences > indexed.MAX_SEQUENCES:
            raise FileError(
                f"Megatron cannot sample from over {indexed.MAX_SEQUENCES:,} sequences in one "
                "file. Use --output-dir: 'megatok launch' divides a folder that large."
            )


def _index(
    dtype: np.dtype[Any], lengths: Section, documents: int, ends: Iterable[NDArray[Any]]
) -> Iterator[bytes | NDArray[Any]]:
    """An .idx up to its modes. `ends` counts the sequences up to the end of each document."""
    yield indexed.header(dtype, lengths.size, documents)
    yield from lengths.chunks()
    yield from indexed.byte_offsets(lengths, dtype)
    yield np.zeros(1, np.int64)
    yield from ends


def _checksum(content: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in content:
        digest.update(chunk)
    return digest.hexdigest()


def skipped_lines(
    prefix: str, manifest: Manifest | None, counter: LineCounter, count: CountLines | None = None
) -> Iterator[bytes]:
    """The lines of a pair's .skipped, with records counted from the top of their file if possible.

    `counter` knows the pairs before this one, and learns of this one.
    """
    if manifest:
        counter.add(manifest.line_ranges)
    file = f"{prefix}.skipped"
    if not storage.exists(file):
        return
    for line in storage.lines(file):
        try:
            entry = json.loads(line)
            if "after_byte" in entry:
                start = (entry["file"], entry["file_bytes"], entry["after_byte"])
                if (before := counter.lines_before(*start, count)) is not None:
                    entry["line"] += before
                    del entry["after_byte"], entry["file_bytes"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FileError(f"{file} is damaged. Copy it again, or delete it.") from error
        yield json.dumps(entry).encode() + b"\n"
