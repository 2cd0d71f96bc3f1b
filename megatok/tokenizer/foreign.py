"""A tokenizer object whose rules live in Python code, such as transformers' slow tokenizers."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from megatok.errors import ConfigError
from megatok.tokenizer.base import Roles, Tokenizer
from megatok.tokenizer.decoding import Piece
from megatok.tokenizer.from_transformers import PROBES, load_transformers
from megatok.tokenizer.tokenizer_json import unspell_bytes


class ForeignTokenizer(Tokenizer):
    """Calls `wrapped` for every id. No engine can stand in, and offsets come from decoding."""

    backend = "foreign"
    _file_names: ClassVar[Mapping[str, str]] = {"files": "files.msgpack"}

    def __init__(
        self,
        wrapped: Any,
        *,
        roles: Mapping[str, Any],
        parse_special: bool = True,
        add_special_tokens: bool = True,
    ) -> None:
        self.wrapped = wrapped
        self._settings = {
            "roles": dict(roles),
            "parse_special": parse_special,
            "add_special_tokens": add_special_tokens,
        }
        self._ids: dict[str, int] = wrapped.get_vocab()
        prefix, suffix = _edges(wrapped) if add_special_tokens else ([], [])
        super().__init__(
            vocab_size=max(len(wrapped), max(self._ids.values()) + 1),
            roles=Roles(**roles),
            markers={token: self._ids[token] for token in wrapped.all_special_tokens},
            special_ids=wrapped.all_special_ids,
            parse_special=parse_special,
            prefix=prefix,
            suffix=suffix,
        )

    def _call(self, text: str, *, parse_special: bool) -> list[int]:
        text.encode()  # fails on surrogates and other types, as the libraries do
        literal = {} if parse_special else {"split_special_tokens": True}
        return list(
            self.wrapped(text, add_special_tokens=False, verbose=False, **literal).input_ids
        )

    def _encode(self, text: str) -> list[int]:
        return self._call(text, parse_special=self.parse_special)

    def _encode_plain(self, text: str) -> list[int]:
        return self._call(text, parse_special=not self._all_markers.occur_in(text))

    def _piece(self, token_id: int) -> Piece:
        token = self.wrapped.convert_ids_to_tokens(token_id)
        join = self.wrapped.convert_tokens_to_string
        if isinstance(token, bytes):
            return Piece.plain(token)
        if token in self.markers:
            return self.marker_piece(token)
        opening: str = join([token])
        if opening == "" or "\ufffd" in opening:  # part of a character, in one of three spellings
            if len(token) == 6 and token.startswith("<0x"):
                return Piece.plain(bytes.fromhex(token[3:5]))
            if len(token) == 1 and 0x80 <= ord(token) <= 0xFF:
                return Piece.plain(token.encode("latin-1"))
            if opening and "\ufffd" not in token:
                return Piece.plain(unspell_bytes(token))
        inside: str = join([*self._anchor, token])[len(join(self._anchor)) :]
        return Piece(inside.encode(), opening.encode())

    @cached_property
    def _anchor(self) -> list[str]:
        return list(self.wrapped.tokenize("a"))

    def _vocabulary(self) -> dict[str, int]:
        return self._ids

    def _rules(self) -> dict[str, Any]:
        # Code cannot be hashed in a way that outlives its versions, so its results stand in.
        return {**self._settings, "probes": [self._encode(text) for text in PROBES]}

    def huggingface_files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.wrapped.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def _arguments(self) -> dict[str, Any]:
        files = msgspec.msgpack.encode(self.huggingface_files())
        return {"files": files, "use_fast": self.wrapped.is_fast, **self._settings}

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        settings = dict(arguments)
        files = msgspec.msgpack.decode(settings.pop("files"), type=dict[str, bytes])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, Path(name).name).write_bytes(content)
            wrapped = load_transformers(
                folder, use_fast=settings.pop("use_fast"), trust_remote_code=trust_remote_code
            )
        return cls(wrapped, **settings)


def _edges(wrapped: Any) -> tuple[list[int], list[int]]:
    bare, whole = wrapped("a", add_special_tokens=False).input_ids, wrapped("a").input_ids
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    raise ConfigError(
        f"{type(wrapped).__name__} changes a text's own ids when it adds special tokens "
        f"({bare} becomes {whole}). Pass --tokenizer-hf-no-include-special-tokens."
    )
