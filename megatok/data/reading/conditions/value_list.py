"""The file that a condition names as `@FILE`, with one value a line."""

from pathlib import Path
from typing import NamedTuple

import xxhash

from megatok.errors import FileError
from megatok.io.files import read_text
from megatok.io.urls import is_remote

_CELL_SEPARATORS = {".csv": ',;\t"', ".tsv": "\t"}


class ValueList(NamedTuple):
    lines: list[str]
    """Without the blank ones."""
    checksum: str
    """Another list makes another job, whatever the file is called."""


def read_value_list(name: str) -> ValueList:
    if is_remote(name) or "\0" in name:
        raise FileError("The list of --where must be a local file. Copy it here, and name that.")
    try:
        text = read_text(Path(name).expanduser() if name.startswith("~/") else Path(name))
    except FileError as error:
        if not isinstance(error.__cause__, UnicodeError):
            raise
        raise FileError(f"The list {name} is not UTF-8 text. Write one value a line.") from error
    lines = list(filter(str.strip, text.replace("\r", "\n").split("\n")))
    if not lines or "\0" in text:
        raise FileError(f"The list {name} holds no lines of text. Write one value a line.")
    if all(line[0] == '"' == line[-1] for line in lines):
        raise FileError(
            f"Every line of the list {name} is in quotes, as {lines[0]:.60} is, and --where would "
            "look for the quotes too. Write the values without them, as 'jq -r' does."
        )
    if all(line[0] + line[-1] == "{}" and '":' in line for line in lines) or (
        lines[0].startswith(("[", "{")) and Path(name).suffix.lower() == ".json"
    ):
        raise FileError(
            f"The list {name} is JSON, as in {lines[0]:.60}, and --where would look for its lines "
            "as they stand. Write one value a line, as 'jq -r' does."
        )
    separators = _CELL_SEPARATORS.get(Path(name).suffix.lower(), "")
    if any(each in line for line in lines for each in separators):
        raise FileError(
            f"The list {name} is a table with several columns or quoted cells, and --where would "
            "look for whole rows. Write one value a line, in a .txt file."
        )
    return ValueList(lines, xxhash.xxh3_128_hexdigest("\n".join(lines).encode()))
