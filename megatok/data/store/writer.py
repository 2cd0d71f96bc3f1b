"""Writing a pair and the files beside it, from new documents or from finished pairs."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from megatok.data.store import indexed, sources
from megatok.data.store.indexed import Documents, Sections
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


@dataclass(frozen=True, kw_only=True)
class _JoinedPair(Pair):
    """A pair whose tokens lie in a joined file. Its own .bin may be gone."""

    joined_file: str
    start: int

    @cached_property
    def sections(self) -> Sections:
        own = Sections.in_index(self.prefix)
        return own._replace(tokens=own.tokens._replace(file=self.joined_file, start=self.start))

    def _blocks(self, kind: str) -> Iterator[bytes]:
        if kind != "bin":
            return super()._blocks(kind)
        return storage.blocks(self.joined_file, self.start, self.sections.tokens.end)


class PairWriter:
    """Writes in constant memory. Only the `bin` of one that `resumes` is an earlier run's."""

    def __init__(
        self, staging: Staging, name: str, dtype: np.dtype[Any], *, resumes: bool = False
    ) -> None:
        self.dtype = dtype
        self._spool: Callable[[str], Spool] = lambda kind: staging.spool(f"{name}.{kind}")
        self.bin = staging.spool(f"{name}.bin", resumes=resumes)
        self._sources, self._skipped = map(self._spool, ("sources", "skipped"))
        # The arrays of the .idx and the table of the .sources wait here until the end.
        self._lengths, self._boundaries, self._modes, self._table = map(
            self._spool, ("lengths", "boundaries", "modes", "table")
        )
        self._manifests = self._spool("manifests")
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
        if isinstance(pair, _JoinedPair):
            self.bin.keep(pair.tokens * self.dtype.itemsize)
        else:
            for block in pair.checked_blocks("bin"):
                self.bin.append(block)
        self._add_sources_of(pair)
        for line in skipped_lines(pair, self._lines, lines_before):
            self._skipped.append(line)
        self._manifests.append(msgspec.json.encode(pair.manifest) + b"\n")

    def as_joined(self, prefix: str) -> Pair:
        """That pair, on the guess that an earlier run put its tokens next in `bin`."""
        return _JoinedPair(prefix, joined_file=str(self.bin.path), start=self.bin.size)

    def joined_manifest(self) -> Manifest | None:
        """Of all the pairs that were added."""
        return join_manifests(
            map(msgspec.json.Decoder(Manifest | None).decode, self._manifests.lines())
        )

    def finish(self, prefix: str, manifest: Manifest | None) -> dict[str, Spool | None]:
        """The files to publish. The manifest gets their checksums."""
        files = {"bin": self.bin, "idx": self._write_index()}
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

    def _write_index(self) -> Spool:
        idx = self._spool("idx")
        idx.append(indexed.header(self.dtype, self.sequences, self.documents))
        for block in self._lengths.blocks():
            idx.append(block)
        for chunk in indexed.byte_offsets(self._lengths.section(np.int32), self.dtype):
            idx.append(chunk)
        idx.append(np.zeros(1, np.int64))
        for block in chain(self._boundaries.blocks(), self._modes.blocks()):
            idx.append(block)
        return idx

    def _check_room(self, sequences: int) -> None:
        if self.sequences + sequences > indexed.MAX_SEQUENCES:
            raise FileError(
                f"Megatron cannot sample from over {indexed.MAX_SEQUENCES:,} sequences in one "
                "file. Use --output-dir, whose parts Megatron blends."
            )


def skipped_lines(
    pair: Pair, counter: LineCounter, count: CountLines | None = None
) -> Iterator[bytes]:
    """The lines of a pair's .skipped, with records counted from the top of their file if possible.

    `counter` knows the pairs before this one, and learns of this one.
    """
    if pair.manifest:
        counter.add(pair.manifest.line_ranges)
    file = f"{pair.prefix}.skipped"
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
