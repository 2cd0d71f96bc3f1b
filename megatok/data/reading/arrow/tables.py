"""Parquet and Arrow files, read a few rows at a time."""

import io
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from megatok.data.reading import streams
from megatok.data.reading.arrow.rows import TableRows
from megatok.data.reading.arrow.types import without_views
from megatok.data.reading.input_files import InputFile, Share
from megatok.data.reading.options import Reading
from megatok.data.reading.streams import Chunks
from megatok.errors import FileError

# A file's sizes count a text once, however many rows repeat it. So rows are read in steps, whose
# size follows from what the step before turned out to hold.
_MAX_STEP_ROWS, _MAX_SEGMENT_ROWS = 1 << 8, 1 << 15
_ARROW_JOINT = b"ARROW1ARROW1\0\0"
_PARQUET_JOINT, _MAX_INDEX_BYTES = b"PAR1PAR1\x15", 16 << 20


class RowGroup(NamedTuple):
    number: int
    first_row: int
    rows: int
    bytes: range
    """Its part of the file, in proportion to its size before compression."""
    middle: int


@contextmanager
def seekable(file: BinaryIO, chunks: Chunks, *, as_it_is: bool) -> Iterator[BinaryIO]:
    """A table is read from its end, so one that can only be streamed is copied to disk first."""
    if as_it_is:
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(streams.as_file(chunks), copy)
        yield copy


def open_parquet(file: BinaryIO) -> Any:
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def row_groups(parquet: Any, share: Share) -> list[RowGroup]:
    """Those whose middle lies in the share."""
    groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    total, file_bytes = sum(group.total_byte_size for group in groups) or 1, share.file.size or 1
    found, done, row = [], 0, 0
    for number, group in enumerate(groups):
        start, end = (file_bytes * at // total for at in (done, done + group.total_byte_size))
        middle = max(min((start + end) // 2, file_bytes - 1), 0)
        if group.num_rows and middle in share.bytes:
            found.append(RowGroup(number, row, group.num_rows, range(start, end), middle))
        done, row = done + group.total_byte_size, row + group.num_rows
    return found


def cut_parquet(file: BinaryIO, share: Share, reading: Reading) -> Iterator[tuple[TableRows, int]]:
    """Segments, each with the byte of the file that the work has then reached."""
    parquet = open_parquet(file)
    _check_single(file, parquet.metadata, share.file)
    groups = row_groups(parquet, share)
    names = parquet.schema_arrow.names
    columns = _columns(names, reading, share.file) if groups else []
    for group in groups:
        taken = 0
        for segment in _segments(_parquet_steps(parquet, group, columns, reading), names, reading):
            segment.before, taken = group.first_row + taken, taken + len(segment)
            yield segment, group.bytes.start + len(group.bytes) * taken // group.rows
        if taken != group.rows:
            raise ValueError(f"a row group gives {taken:,} of its {group.rows:,} rows")


def _parquet_steps(
    parquet: Any, group: RowGroup, columns: list[str], reading: Reading
) -> Iterator[Any]:
    schema = parquet.schema_arrow
    # Each step would copy a dictionary column's whole dictionary, so such a column is read once.
    coded = [name for name in columns if pyarrow.types.is_dictionary(schema.field(name).type)]
    plain = [name for name in columns if name not in coded]
    if coded:
        codes = parquet.read_row_group(group.number, coded, use_threads=False)
        if not plain:
            yield from _table_steps(codes, reading)
            return
    done = 0
    for step in parquet.iter_batches(1, [group.number], plain, use_threads=False):
        table = without_views(pyarrow.Table.from_batches([step]))
        for name in coded:
            table = table.append_column(name, _decoded(codes[name].slice(done, len(step))))
        done += len(step)
        parquet.reader.set_batch_size(_next_step(table, reading))
        yield table


def _check_single(file: BinaryIO, metadata: Any, name: InputFile) -> None:
    """Of files joined with `cat`, the last one's footer would be used to read the first one.

    That leaves as many bytes unaccounted for as precede the last file, plus those of its indexes.
    """
    data_end = len(b"PAR1")
    if metadata.num_row_groups:
        last = metadata.row_group(metadata.num_row_groups - 1)
        for column in map(last.column, range(last.num_columns)):
            start = column.dictionary_page_offset or column.data_page_offset
            data_end = max(data_end, start + column.total_compressed_size)
    unaccounted = file.seek(-8, 2) - metadata.serialized_size - data_end
    if unaccounted > 0:
        start = file.seek(max(unaccounted - _MAX_INDEX_BYTES, 0))
        if _PARQUET_JOINT in file.read(unaccounted - start + len(_PARQUET_JOINT)):
            raise _joined(name, "Parquet")


def cut_arrow_file(file: BinaryIO, name: InputFile, reading: Reading) -> Iterator[TableRows]:
    table = pyarrow.ipc.open_file(file)
    batches = map(table.get_batch, range(table.num_record_batches))
    yield from _arrow_segments(batches, table.schema.names, name, reading)
    # Of files joined with `cat`, the last one's footer has just been used to read the first one.
    if not table.num_record_batches:
        file.seek(0)
    tail = b""
    for chunk in streams.read_chunks(file):
        if _ARROW_JOINT in (tail := tail[-len(_ARROW_JOINT) :] + chunk):
            raise _joined(name, "Arrow")


def _joined(name: InputFile, kind: str) -> FileError:
    return FileError(
        f"{name} is several {kind} files joined end to end, which the format does not allow. "
        "Give the files themselves."
    )


def cut_arrow_streams(chunks: Chunks, name: InputFile, reading: Reading) -> Iterator[TableRows]:
    """The form that `datasets` saves. Several may follow one another."""
    file = _StreamFile(chunks)
    while True:
        stream = pyarrow.ipc.open_stream(file)
        yield from _arrow_segments(stream, stream.schema.names, name, reading)
        if file.has_run_out:  # pyarrow takes that for the end, though a stream marks its own
            raise EOFError("it lacks the mark that ends an Arrow stream")
        if file.is_exhausted():
            return


class _StreamFile:
    """Gives what there is, without first making room for all that a damaged header asks for."""

    closed = False

    def __init__(self, chunks: Chunks) -> None:
        self._file = io.BufferedReader(streams.ChunkFile(chunks))
        self.has_run_out = False

    def is_exhausted(self) -> bool:
        return not self._file.peek(1)

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and (part := self._file.read(min(size, streams.CHUNK_BYTES))):
            parts.append(part)
            size -= len(part)
        self.has_run_out = size > 0
        return b"".join(parts)


def _arrow_segments(
    batches: Iterable[Any], names: list[str], name: InputFile, reading: Reading
) -> Iterator[TableRows]:
    def steps() -> Iterator[Any]:
        for batch in filter(len, batches):
            table = pyarrow.Table.from_batches([batch]).select(_columns(names, reading, name))
            table.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones
            yield from _table_steps(without_views(table), reading)

    return _segments(steps(), names, reading)


def _table_steps(table: Any, reading: Reading) -> Iterator[Any]:
    """Copies, since a slice would take the whole table along to a worker."""
    done, rows = 0, 1
    while done < len(table):
        part = table.slice(done, rows)
        step = pyarrow.table(list(map(_decoded, part.columns)), names=part.column_names)
        done, rows = done + len(step), _next_step(step, reading)
        yield step


def _decoded(column: Any) -> Any:
    if pyarrow.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    return pyarrow.concat_arrays(column.chunks)


def _next_step(step: Any, reading: Reading) -> int:
    fitting = len(step) * reading.batch_bytes // max(step.nbytes, 1)
    return int(max(min(fitting, 4 * len(step), _MAX_STEP_ROWS), 1))


def _segments(steps: Iterable[Any], names: list[str], reading: Reading) -> Iterator[TableRows]:
    held, size, rows = [], 0, 0
    for step in steps:
        held.append(step)
        size, rows = size + step.nbytes, rows + len(step)
        if size >= reading.batch_bytes or rows >= _MAX_SEGMENT_ROWS:
            yield TableRows(table=pyarrow.concat_tables(held), names=names, size=size)
            held, size, rows = [], 0, 0
    if held:
        yield TableRows(table=pyarrow.concat_tables(held), names=names, size=size)


def _columns(names: list[str], reading: Reading, file: InputFile) -> list[str]:
    for field in reading.needed_fields:
        if reading.columns_for(field).isdisjoint(names):
            flag = "--json-keys" if field in reading.json_keys else "--where"
            remedy = f"Check {flag}, or add --rename."
            if f"/{field}=" in f"/{file}":
                remedy = f"A partition's value is only in its path: give the folders {field}=VALUE."
            raise FileError(
                f"{file} has no column {field!r}; its columns are {names[:20]}. {remedy}"
            )
    read = [name for name in names if name in reading.named_columns or not reading.json_keys]
    for name, count in Counter(read).most_common(1):
        if count > 1:
            raise FileError(f"{file} has {count} columns named {name!r}. Write it again with one.")
    return read
