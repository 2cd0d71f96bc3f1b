"""How to read a corpus."""

import codecs
from dataclasses import dataclass

from megatok.errors import ConfigError

INPUT_FORMATS = ("auto", "jsonl", "parquet", "text")
BAD_RECORD_POLICIES = ("error", "skip")
PIECE_BYTES = 1 << 21
MAX_DOCUMENT_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    json_keys: tuple[str, ...] = ("text",)
    """None of them means whole records."""
    input_format: str = "auto"
    encoding: str | None = None
    on_bad_record: str = "error"
    max_document_bytes: int = MAX_DOCUMENT_BYTES
    piece_bytes: int = PIECE_BYTES

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, INPUT_FORMATS)
        check_choice("on_bad_record", self.on_bad_record, BAD_RECORD_POLICIES)
        if not 0 < self.max_document_bytes < 2**31 - 1024:  # the index holds lengths as int32
            raise ConfigError(
                f"max_document_bytes is {self.max_document_bytes}. Give over 0 and under 2 GiB."
            )
        if len(set(self.json_keys)) < len(self.json_keys):
            raise ConfigError(f"json_keys names a key twice: {list(self.json_keys)}. Remove one.")
        try:
            codecs.lookup(self.encoding or "utf-8")
            "".encode(self.encoding or "utf-8")  # refuses codecs that are not for text
        except LookupError:
            raise ConfigError(
                f"{self.encoding!r} is not a text encoding. Give one such as cp1252 or utf-16-le."
            ) from None

    @property
    def columns(self) -> list[str]:
        """The top-level fields that can hold the keys, a dotted key as it is or as a path."""
        names = (name for key in self.json_keys for name in (key, key.partition(".")[0]))
        return list(dict.fromkeys(names))


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} is {value!r}. Give one of {', '.join(choices)}.")
