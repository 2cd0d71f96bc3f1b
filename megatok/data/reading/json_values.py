"""Cutting a JSON array, or a run of pretty-printed objects, into its records as it streams by."""

import re
from collections.abc import Iterator

from megatok.data.reading.streams import Chunks
from megatok.errors import FileError

_STRUCTURE = re.compile(rb'["\[\]{},]')
_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)


def split_values(
    chunks: Chunks, *, in_array: bool, max_bytes: int, name: str
) -> Iterator[bytes | None]:
    """Each record's JSON, or None as soon as that proves to be over `max_bytes`."""
    size, parts = 0, list[bytes]()
    for part, ends_value in _cut(chunks, in_array, name):
        content = part if size else part.lstrip()
        if size + len(content) <= max_bytes:
            parts.append(content)
        elif size <= max_bytes:
            yield None
        size += len(content)
        if ends_value:
            if 0 < size <= max_bytes:
                yield b"".join(parts)
            size, parts = 0, []
    if 0 < size <= max_bytes:  # what follows the last value is a record too, if hardly a good one
        yield b"".join(parts)


def _cut(chunks: Chunks, in_array: bool, name: str) -> Iterator[tuple[bytes, bool]]:
    """The stream less the arrays' own brackets and commas, in parts that say if a value ends."""
    depth, in_string, escape = 0, False, b""
    for chunk in chunks:
        chunk, escape = escape + chunk, b""
        start = position = 0
        while True:
            if in_string:
                body = _STRING_BODY.match(chunk, position)
                assert body
                if chunk[body.end() : body.end() + 1] != b'"':
                    chunk, escape = chunk[: body.end()], chunk[body.end() :]
                    break
                in_string, position = False, body.end() + 1
            if not (found := _STRUCTURE.search(chunk, position)):
                break
            position, sign = found.end(), found[0]
            in_string = sign == b'"'
            closes = sign in b"]}"
            outer = depth - 1 if closes else depth
            depth = outer + 1 if sign in b"[{" else outer
            if depth < 0 or (in_array and outer == 0 and sign not in b"[]"):
                raise FileError(
                    f"{name} starts as one JSON value over several lines, but has a stray "
                    f"{sign.decode()!r}. If it is JSON Lines, mend its first line."
                )
            if in_array and (outer == 0 or (outer == 1 and sign == b",")):
                yield chunk[start : position - 1], True
                start = position
            elif not in_array and closes and depth == 0:
                yield chunk[start:position], True
                start = position
        yield chunk[start:], False
    if depth or in_string:
        raise FileError(f"{name} ends in the middle of its JSON. It is cut short: copy it again.")
