"""How to read a corpus."""

import codecs
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatok.data.reading.conditions.condition import Condition
from megatok.data.reading.conditions.parsing import parse_conditions
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer

INPUT_FORMATS = ("auto", "jsonl", "parquet", "arrow", "csv", "tsv", "tsv-unquoted", "text")
BAD_RECORD_POLICIES = ("error", "skip")
BATCH_BYTES = 1 << 22
MAX_DOCUMENT_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    json_keys: tuple[str, ...] = ("text",)
    """None of them means whole records."""
    input_format: str = "auto"
    encoding: str | None = None
    separator: str | None = None
    """What stands between the documents of a text file."""
    on_bad_record: str = "error"
    max_document_bytes: int = MAX_DOCUMENT_BYTES
    rename: tuple[tuple[str, str], ...] = ()
    """Pairs of an old and a new name. All other options use the new names."""
    where: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    """Those in `where`, as `of` parses them: once, since they may name long lists."""
    keep_fields: tuple[str, ...] = ()
    input_tokenizer: Tokenizer | None = None
    """The one that made those inputs that are finished datasets, and so can decode them."""
    as_decoded: bool = False
    """Whether their decoded text will do even where it may not be the first one."""
    needs_texts: bool = True
    """False if their ids are copied, so that their texts are decoded only to be inspected."""
    batch_bytes: int = BATCH_BYTES

    @classmethod
    def of(
        cls,
        *,
        json_keys: str | Sequence[str] = ("text",),
        rename: Mapping[str, str] | None = None,
        where: str | Sequence[str] | None = None,
        keep_fields: str | Sequence[str] | None = None,
        **options: Any,
    ) -> "Reading":
        """From a caller's arguments, in which one string may stand for a list of it."""
        if not isinstance(rename, Mapping | None):
            raise ConfigError(f"rename is {rename!r}. Give a dict such as {{'content': 'text'}}.")
        where = _texts("where", where)
        return cls(
            json_keys=_texts("json_keys", json_keys),
            rename=tuple((rename or {}).items()),
            where=where,
            conditions=tuple(each for text in where for each in parse_conditions(text)),
            keep_fields=tuple(dict.fromkeys(_texts("keep_fields", keep_fields))),
            **options,
        )

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, INPUT_FORMATS)
        check_choice("on_bad_record", self.on_bad_record, BAD_RECORD_POLICIES)
        if not 0 < self.max_document_bytes < 2**31 - 1024:  # the index holds lengths as int32
            raise ConfigError(
                f"max_document_bytes is {self.max_document_bytes}. Give over 0 and under 2 GiB."
            )
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise ConfigError(f"separator is {self.separator!r}. Give the text between documents.")
        if len(set(self.json_keys)) < len(self.json_keys):
            raise ConfigError(f"json_keys names a key twice: {list(self.json_keys)}. Remove one.")
        for old, new in self.rename:
            if not (isinstance(old, str) and isinstance(new, str) and old and new):
                raise ConfigError(f"Cannot rename {old!r} to {new!r}. Give two names of fields.")
        try:
            codecs.lookup(self.encoding or "utf-8")
            "".encode(self.encoding or "utf-8")  # refuses codecs that are not for text
        except LookupError:
            raise ConfigError(
                f"{self.encoding!r} is not a text encoding. Give one such as cp1252 or utf-16-le."
            ) from None
        if not isinstance(self.input_tokenizer, Tokenizer | None):
            raise ConfigError("input_tokenizer is no tokenizer. Pass megatok.build_tokenizer(...).")

    @cached_property
    def needed_fields(self) -> list[str]:
        """Those without which no record of a table could be written."""
        tested = [condition.field for condition in self.conditions]
        return list(dict.fromkeys([*self.json_keys, *tested]))

    @cached_property
    def named_columns(self) -> tuple[str, ...]:
        """The top-level fields of a file that any option may refer to."""
        texts = (column for key in self.json_keys for column in _columns(key))
        return tuple(dict.fromkeys([*texts, *self.inspected_columns]))

    @cached_property
    def inspected_columns(self) -> tuple[str, ...]:
        """Those that are tested, kept or renamed."""
        tested = [condition.field for condition in self.conditions]
        names = [*tested, *self.keep_fields, *(old for old, _ in self.rename)]
        return tuple(column for name in names for column in _columns(name))

    @cached_property
    def text_sources(self) -> tuple[str, ...]:
        """The top-level fields that hold the texts as they are, and that nothing else looks at.

        Those texts need not be put into records. Empty if a key is not that simple.
        """
        sources = {name: key for key in self.json_keys for name in sorted(self.columns_for(key))}
        fields = [*(condition.field for condition in self.conditions), *self.keep_fields]
        is_looked_at = any(self.columns_for(field) & sources.keys() for field in fields)
        is_renamed_away = any(sources.get(old, new) != new for old, new in self.rename)
        is_nested = any("." in name for name in sources)
        return () if is_looked_at or is_renamed_away or is_nested else tuple(sources)

    @cached_property
    def other_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.named_columns if name not in self.text_sources)

    def columns_for(self, field: str) -> set[str]:
        """The top-level fields of a file of which any may hold `field`."""
        renamed = [old for old, new in self.rename if new in _columns(field)]
        return {column for name in (field, *renamed) for column in _columns(name)}

    @property
    def identity(self) -> dict[str, Any]:
        """The options that decide what a record becomes. The others only decide if a run stops."""
        names = ("json_keys", "input_format", "encoding", "rename", "where", "keep_fields")
        options = {name: getattr(self, name) for name in names}
        if self.separator:
            options["separator"] = self.separator
        if self.list_checksums:
            options["where_lists"] = self.list_checksums
        # Through JSON, so that it equals the copy that was stored in a file.
        return dict(json.loads(json.dumps(options)))

    @property
    def list_checksums(self) -> list[str]:
        return [each.list_checksum for each in self.conditions if each.list_checksum]


def _columns(field: str) -> tuple[str, str]:
    """A dotted name is a field as it is, or else a path into one."""
    return field, field.partition(".")[0]


def _texts(name: str, given: str | Sequence[str] | None) -> tuple[str, ...]:
    texts = (given,) if isinstance(given, str) else given or ()
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{name} is {given!r:.80}. Give a string or a list of strings.")
    return tuple(texts)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} is {value!r}. Give one of {', '.join(choices)}.")
