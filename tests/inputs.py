"""Reading input files with no tokenizer, as a worker does."""

import io

import pyarrow
import pyarrow.parquet

from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import divide, read_batches, shares_of
from megatok.data.reading.text_columns import texts_of


def batches(inputs, *, part_bytes=1 << 40, **options):
    """With the texts put into their records, which is where tests look for them."""
    reading = Reading.of(**options)
    keys = reading.json_keys
    shares = shares_of(find_inputs(inputs, input_format=reading.input_format))
    parts = [part for share in shares for part in divide(share, part_bytes, reading)]
    for batch in read_batches(parts, reading):
        for key, column in zip(keys, texts_of(batch, keys), strict=True):
            pairs = zip(batch.records, column.values(), strict=True)
            batch.records = [record | {key: value} for record, value in pairs]
        yield batch


def records(inputs, **options):
    """Of inputs that must hold no bad record."""
    read = list(batches(inputs, **options))
    assert [str(bad) for batch in read for bad in batch.bad_records()] == []
    return [record for batch in read for record in batch.records]


def texts(inputs, **options):
    return [record["text"] for record in records(inputs, **options)]


def good_texts(inputs, **options):
    """Of the records that are not bad."""
    read = batches(inputs, on_bad_record="skip", **options)
    return [record["text"] for batch in read for record in batch.records]


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def arrow(columns, new_writer=pyarrow.ipc.new_stream, rows=7):
    file, table = io.BytesIO(), pyarrow.table(columns)
    with new_writer(file, table.schema) as writer:
        writer.write_table(table, rows)
    return file.getvalue()
