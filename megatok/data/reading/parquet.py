"""Parquet files as pieces."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow.parquet

from megatok.data.reading.options import Reading
from megatok.data.reading.pieces import Piece
from megatok.data.reading.records import Block, Record, not_utf8, too_long
from megatok.data.reading.sources import Source
from megatok.errors import FileError, RecordError, first_line

# A larger row group is streamed by the driver, to bound memory. Rows count as well as bytes,
# because a file's sizes count a text once, however many rows repeat it.
_WHOLE_GROUP_PIECES, _WHOLE_GROUP_ROWS = 16, 1 << 13
_STEP_ROWS, _MAX_BATCH_ROWS = 1 << 8, 1 << 15
# Bytes that are not UTF-8, a date beyond Python's years, a field that occurs twice.
_CONVERSION_ERRORS = (ValueError, OverflowError, KeyError, pyarrow.ArrowException)


@dataclass(frozen=True)
class _Rows(Piece):
    first_row: int
    names: list[str]
    unit = "row"

    def units_before(self) -> int:
        return self.first_row


@dataclass(frozen=True)
class RowGroup(_Rows):
    number: int
    rows: int

    def read(self, reading: Reading) -> Block:
        with self.source.open(read_ahead=reading.piece_bytes) as file:
            columns = _columns(self.names, reading)
            table = _open(file).read_row_group(self.number, columns, use_threads=False)
            _check_rows(table.num_rows, self.rows)
        return _block(table, self.names, reading)


@dataclass(frozen=True)
class RowBatch(_Rows):
    batch: Any

    def read(self, reading: Reading) -> Block:
        return _block(self.batch, self.names, reading)


def plan_parquet(source: Source, file: BinaryIO, share: range, reading: Reading) -> Iterator[Piece]:
    """The row groups whose middle lies in `share`, a range of the file's bytes."""
    if source.size is None:
        raise FileError(f"{source} is Parquet, which cannot be read from a pipe. Name the file.")
    parquet = _open(file)
    names = parquet.schema_arrow.names
    groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    total = sum(group.total_byte_size for group in groups) or 1
    # A worker parses the footer anew for each row group, which is worth it only for a large one.
    least, most = parquet.metadata.serialized_size, _WHOLE_GROUP_PIECES * reading.piece_bytes
    done = row = 0
    for number, group in enumerate(groups):
        size, rows = group.total_byte_size, group.num_rows
        start, end = (source.size * at // total for at in (done, done + size))
        if rows and min((start + end) // 2, source.size - 1) in share:
            if least <= size <= most and rows <= _WHOLE_GROUP_ROWS:
                yield RowGroup(source, end, row, names, number, rows)
            else:
                step = min(max(rows * reading.piece_bytes // max(size, 1), 1), _STEP_ROWS)
                columns, taken = _columns(names, reading), 0
                steps = parquet.iter_batches(step, [number], columns, use_threads=False)
                for batch in _joined(steps, reading.piece_bytes):
                    reached = start + (end - start) * (taken + batch.num_rows) // rows
                    yield RowBatch(source, reached, row + taken, names, batch)
                    taken += batch.num_rows
                _check_rows(taken, rows)
        done, row = done + size, row + rows


def _joined(steps: Iterator[Any], piece_bytes: int) -> Iterator[Any]:
    """Tables of about a piece each, by the size that the rows really have."""
    held, size = [], 0
    for step in steps:
        held.append(step)
        size += step.nbytes
        if size >= piece_bytes or len(held) * _STEP_ROWS >= _MAX_BATCH_ROWS:
            yield pyarrow.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pyarrow.Table.from_batches(held)


def _check_rows(found: int, promised: int) -> None:
    if found != promised:
        raise ValueError(f"a row group gives {found:,} of its {promised:,} rows")


def _open(file: BinaryIO) -> Any:
    return pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def _columns(names: list[str], reading: Reading) -> list[str]:
    """Where no key is a column, any column serves to report each row as lacking it."""
    return [name for name in names if name in reading.columns or not reading.columns] or names[:1]


def _block(table: Any, names: list[str], reading: Reading) -> Block:
    block = Block(table.num_rows, table.nbytes, all_keys=lambda position: names)
    try:
        block.records, block.positions = table.to_pylist(), range(table.num_rows)
    except _CONVERSION_ERRORS:
        rows = {}
        for row in range(table.num_rows):
            try:
                rows[row] = table.slice(row, 1).to_pylist()[0]
            except UnicodeDecodeError as error:
                block.bad[row] = not_utf8(error)
            except _CONVERSION_ERRORS as error:
                block.bad[row] = f"a value in it cannot be read: {first_line(error)}"
        block.records, block.positions = list(rows.values()), list(rows)

    def check_size(record: Record, position: int) -> None:
        if _size(record) > reading.max_document_bytes:
            raise RecordError(too_long(reading))

    if table.nbytes > reading.max_document_bytes:
        block.keep(check_size)
    return block


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return len(value.encode())
    return len(value) if isinstance(value, bytes) else 0
