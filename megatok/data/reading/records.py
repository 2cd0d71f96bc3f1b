"""Blocks of records, and parsing JSON into them."""

import codecs
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypedDict

import msgspec

from megatok.checks import replace_surrogates
from megatok.data.reading.options import Reading
from megatok.errors import RecordError

Record = dict[str, Any]
SURROGATES_NOTE = "records with a lone surrogate, replaced by U+FFFD"
_NOTHING = b" \t\r\n\f\v\x1a"  # old Windows tools end a file with Ctrl-Z


@dataclass
class Block:
    """Records, each with its position: a line or row, counted from 0 within the block."""

    extent: int
    """The number of lines or rows that it covers."""
    size: int
    records: list[Record] = field(default_factory=list)
    positions: Sequence[int] = ()
    bad: dict[int, str] = field(default_factory=dict)
    """Why the record at a position was left out."""
    mended: int = 0
    all_keys: Callable[[int], list[str]] = lambda position: []
    """A record's keys, with those that were not read."""

    def keep(self, check: Callable[[Record, int], object]) -> None:
        """Move the records for which `check` raises RecordError over to `bad`."""
        kept = {}
        for position, record in zip(self.positions, self.records, strict=True):
            try:
                check(record, position)
                kept[position] = record
            except RecordError as error:
                self.bad[position] = str(error)
        self.positions, self.records = list(kept), list(kept.values())


def too_long(reading: Reading) -> str:
    return (
        f"the record is over {reading.max_document_bytes:,} bytes. "
        "Split it, or raise --max-document-bytes"
    )


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"the byte 0x{error.object[error.start]:02X} is not UTF-8. "
        "If the file is in another encoding, name it, as in --encoding cp1252"
    )


def parse_json(
    values: Sequence[bytes | None], reading: Reading, *, positions: Sequence[int], extent: int
) -> Block:
    """`values` are lines or array elements. None stands for one that was too long to read."""
    sizes = [len(value) for value in values if value is not None]
    block = Block(extent, sum(sizes))
    block.all_keys = lambda position: _keys(values[positions.index(position)] or b"")
    decode: Callable[[Any], Record] = _decoder(tuple(reading.columns)).decode
    if len(sizes) == len(values) and max(sizes, default=0) <= reading.max_document_bytes:
        try:
            block.records, block.positions = list(map(decode, values)), positions
        except (ValueError, RecursionError):
            pass
        else:
            return block
    kept = {}
    for position, value in zip(positions, values, strict=True):
        if value is None or len(value.rstrip(b"\r\n")) > reading.max_document_bytes:
            block.bad[position] = too_long(reading)
        elif value := value.removeprefix(codecs.BOM_UTF8).strip(_NOTHING):
            try:
                kept[position] = _parse_one(value, decode, block)
            except RecordError as error:
                block.bad[position] = str(error)
    block.positions, block.records = list(kept), list(kept.values())
    return block


@cache
def _decoder(columns: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """Skips the other fields without building them."""
    wanted = TypedDict("wanted", dict.fromkeys(columns, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(wanted if columns else dict)


def _parse_one(value: bytes, decode: Callable[[bytes], Record], block: Block) -> Record:
    try:
        return decode(value)
    except (ValueError, RecursionError):
        pass
    # Megatron reads with the standard library, which also takes NaN and lone surrogates.
    try:
        record = json.loads(value.decode())
        spelled = json.dumps(record, ensure_ascii=False)
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None
    except json.JSONDecodeError as error:
        raise RecordError(
            f"not valid JSON ({error.msg}: column {error.colno}); it starts "
            f"{error.doc[:30]!r}. Write one object a line, or pass --input-format text"
        ) from None
    except (ValueError, RecursionError):
        raise RecordError("the JSON is nested too deeply, or holds a huge number") from None
    if not isinstance(record, dict):
        raise RecordError(f'expected an object such as {{"text": "..."}}, not {spelled[:30]!r}')
    mended = replace_surrogates(spelled)
    block.mended += mended != spelled
    return record if mended == spelled else dict(json.loads(mended))


def _keys(value: bytes) -> list[str]:
    try:
        return list(json.loads(value.decode("utf-8-sig", "replace").strip(_NOTHING.decode())))
    except (ValueError, RecursionError):
        return []


def texts_of(block: Block, keys: Sequence[str]) -> list[list[Any]]:
    """For each key, every record's text or list of texts. A record that lacks one is dropped."""
    columns = [[record.get(key) for record in block.records] for key in keys]
    if all(set(map(type, column)) <= {str} for column in columns):
        return columns

    def resolve(record: Record, position: int) -> None:
        record.update({key: _text_at(record, key, block, position) for key in keys})

    block.keep(resolve)
    return [[record[key] for record in block.records] for key in keys]


def _text_at(record: Record, key: str, block: Block, position: int) -> str | list[str]:
    value: Any = record
    for step in [key] if key in record else key.split("."):
        if not isinstance(value, dict) or step not in value:
            inner = list(value) if isinstance(value, dict) else []
            there = block.all_keys(position) if value is record else inner
            raise RecordError(
                f"there is no key {key!r}; the keys there are {there[:20]}. Check --json-keys"
            )
        value = value[step]
    try:
        return [_text(each, key) for each in value] if type(value) is list else _text(value, key)
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None


def _text(value: Any, key: str) -> str:
    if isinstance(value, str | bytes):  # Parquet has binary columns
        return value if isinstance(value, str) else value.decode()
    found = "null" if value is None else f"{value!r:.30}"
    raise RecordError(f"{key!r} holds {found}, not text or a list of texts")
