"""Taking texts out of Arrow's tables as they lie in memory, and Arrow's parser of JSON Lines.

Both give None unless every row is a good one. The caller then goes through the rows one by one,
so that only the careful readers say what is wrong.
"""

from functools import cache
from typing import Any

import numpy as np
import pyarrow
import pyarrow.json

from megatok.data.reading.options import Reading
from megatok.tokenizer.engines.texts import Texts

# Older releases have a parser that is slower than the careful one, and that lets bad UTF-8 pass.
_HAS_STRICT_PARSER = int(pyarrow.__version__.partition(".")[0]) >= 27
# It parses no line over 1 MB, and is slower on blocks that are.
_READ_OPTIONS = pyarrow.json.ReadOptions(use_threads=False, block_size=768 << 10)
_STRINGS = (pyarrow.string(), pyarrow.large_string())


def texts_in_table(table: Any, reading: Reading) -> dict[str, Texts] | None:
    """The text of every row, by the name of its column."""
    try:
        columns = _text_columns(table, reading)
        for column in columns.values():
            column.validate(full=True)  # Parquet's strings may be any bytes
    except pyarrow.ArrowInvalid:
        return None
    return {name: _as_texts(column) for name, column in columns.items()} or None


def texts_in_json(content: bytes, reading: Reading) -> dict[str, Texts] | None:
    """The same for JSON objects, however those are spread over lines."""
    if not _HAS_STRICT_PARSER:
        return None
    try:
        table = pyarrow.json.read_json(
            pyarrow.BufferReader(content), _READ_OPTIONS, _parse_options(reading.text_sources)
        )
    except pyarrow.ArrowInvalid:
        return None
    return {name: _as_texts(each) for name, each in _text_columns(table, reading).items()} or None


@cache
def _parse_options(names: tuple[str, ...]) -> Any:
    schema = pyarrow.schema([(name, pyarrow.large_string()) for name in names])
    return pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")


def _text_columns(table: Any, reading: Reading) -> dict[str, Any]:
    """Empty unless each key has one column with strings in all rows, and no other with any."""
    columns = {}
    for key in reading.json_keys:
        filled = [
            (name, column)
            for name, column in zip(table.column_names, table.columns, strict=True)
            if name in reading.columns_for(key) and column.null_count < len(column)
        ]
        if len(filled) != 1:
            return {}
        [(name, column)] = filled
        if column.null_count or column.type not in _STRINGS:
            return {}
        columns[name] = column
    return columns


def _as_texts(column: Any) -> Texts:
    array = pyarrow.concat_arrays(column.chunks)
    _, offsets, content = array.buffers()
    dtype = np.int32 if array.type == pyarrow.string() else np.int64
    bounds = np.frombuffer(offsets, dtype, len(array) + 1).astype(np.int64)
    return Texts(memoryview(content or b"").cast("B")[: bounds[-1]], bounds)
