"""Tokenizer objects that give no offsets: transformers' slow ones, and any other that decodes."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from megatok.errors import ConfigError, ExportError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece, as_id_list
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.formats.tokenizer_json import unspell_bytes
from megatok.tokenizer.formats.transformers_folder import load_transformers
from megatok.tokenizer.huggingface import BYTE_TOKEN

PROBES = ("", "Hello, world!", "  It's 1234.50\n\n\tfor x_y", "Съешь 東京 café 🦊")
_MAX_IDS_PER_CHARACTER_RUN = 64


class ForeignTokenizer(Tokenizer):
    """Calls `wrapped` for every id. No engine can run it, and offsets come from decoding."""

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

    def rendering_method(self, template: str | None) -> Callable[..., str] | None:
        return _rendering_method(self.wrapped, template)

    def _call(self, text: str, *, parse_special: bool) -> list[int]:
        text.encode()  # fails on surrogates and other types, as the libraries do
        options = {"add_special_tokens": False, "verbose": False}
        if parse_special == self.wrapped.split_special_tokens:  # not all code takes this option
            options["split_special_tokens"] = not parse_special
        return list(self.wrapped(text, **options).input_ids)

    def _encode(self, text: str) -> list[int]:
        return self._call(text, parse_special=self.parse_special)

    def _encode_plain(self, text: str) -> list[int]:
        return self._call(text, parse_special=not self.marker_search.occur_in(text))

    def _encode_spans(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        if literal:
            return super()._encode_spans(text, literal, place)
        # In one call, since its markers may swallow the spaces around them.
        ids = self._call(text, parse_special=self.parse_special or literal is not None)
        return self._with_spans(ids, text)

    def _piece(self, token_id: int) -> Piece:
        token = self.wrapped.convert_ids_to_tokens(token_id)
        join = self.wrapped.convert_tokens_to_string
        if isinstance(token, bytes):
            return Piece.plain(token)
        if token in self.markers:
            return self.marker_piece(token)
        opening: str = join([token])
        if opening == "" or "\ufffd" in opening:  # part of a character, in one of three spellings
            if byte := BYTE_TOKEN.fullmatch(token):
                return Piece.plain(bytes.fromhex(byte[1]))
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
        # Code cannot be hashed in a way that outlives its versions, so its results are hashed.
        return {**self._settings, "probes": [self._encode(text) for text in PROBES]}

    def huggingface_files(self) -> dict[str, bytes]:
        drops_edges = not self._settings["add_special_tokens"] and self.wrapped("").input_ids
        if drops_edges or self.parse_special == self.wrapped.split_special_tokens:
            raise ExportError(
                f"The files of a {type(self.wrapped).__name__} cannot hold the options "
                "special_tokens_in_text and tokenizer_hf_no_include_special_tokens."
            )
        return self._files()

    def _files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.wrapped.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def _arguments(self) -> dict[str, Any]:
        files = msgspec.msgpack.encode(self._files())
        return {"files": files, "use_fast": self.wrapped.is_fast, **self._settings}

    def _renamed_arguments(self, names: Mapping[str, str]) -> dict[str, Any]:
        raise ConfigError(
            f"Cannot rename the tokens of a {type(self.wrapped).__name__}, which runs as Python "
            "code. Use --add-special-tokens."
        )

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        settings = dict(arguments)
        files = msgspec.msgpack.decode(settings.pop("files"), type=dict[str, bytes])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, Path(name).name).write_bytes(content)
            wrapped = load_transformers(
                folder,
                use_fast=settings.pop("use_fast"),
                trust_remote_code=trust_remote_code,
            )
        return cls(wrapped, **settings)


def _rendering_method(wrapped: Any, template: str | None) -> Callable[..., str] | None:
    """Its `apply_chat_template`, if that is code of its own and `template` is no other's."""
    method = getattr(wrapped, "apply_chat_template", None)
    if method is None or getattr(method, "__module__", "").startswith("transformers."):
        return None
    own = getattr(wrapped, "chat_template", None)
    if template is not None and template not in (own.values() if isinstance(own, dict) else [own]):
        return None

    def render(messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        result = method(messages, tokenize=False, **options)
        text: str = result if isinstance(result, str) else wrapped.decode(as_id_list(result))
        return text

    return render


def _edges(wrapped: Any) -> tuple[list[int], list[int]]:
    bare, whole = wrapped("a", add_special_tokens=False).input_ids, wrapped("a").input_ids
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    raise ConfigError(
        f"{type(wrapped).__name__} changes a text's own ids when it adds special tokens "
        f"({bare} becomes {whole}). Pass --tokenizer-hf-no-include-special-tokens."
    )


class OpaqueTokenizer(Tokenizer):
    """An object that shows only `encode`, `decode` and its length. Decoding tells the rest."""

    backend = "opaque"

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        size = len(wrapped)
        names = ("bos", "eos", "unk", "pad")
        given = {name: getattr(wrapped, f"{name}_token_id", None) for name in names}
        roles: dict[str, Any] = {name: each for name, each in given.items() if each in range(size)}
        around, whole = as_id_list(wrapped.encode("")), as_id_list(wrapped.encode("a"))
        before = len([*takewhile(lambda ids: ids[0] == ids[1], zip(around, whole, strict=False))])
        super().__init__(
            vocab_size=size,
            roles=Roles(eod=roles.get("eos"), **roles),
            markers={wrapped.decode([each]): each for each in roles.values()},
            prefix=around[:before],
            suffix=around[before:],
        )
        self.markers.pop("", None)  # a control token may decode to nothing
        template = getattr(wrapped, "chat_template", None)
        self.note(chat_template=template if isinstance(template, str) else None)

    def rendering_method(self, template: str | None) -> Callable[..., str] | None:
        return _rendering_method(self.wrapped, template)

    def _call(self, text: str) -> list[int]:
        text.encode()  # fails on surrogates and other types, as the libraries do
        ids = as_id_list(self.wrapped.encode(text))
        return ids[len(self.prefix) : len(ids) - len(self.suffix)]

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._call(text)
        for token_id in ids:
            if not 0 <= token_id < self.vocab_size or (
                token_id in self.special_ids and token_id != self.unk
            ):
                raise TokenizationError(
                    f"{type(self.wrapped).__name__} gives the id {token_id} for the text that "
                    f"starts {text[:30]!r}, which is not one of its {self.vocab_size} ids for "
                    "text. Leave the text out, or use a tokenizer that megatok knows."
                )
        return ids

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        """Each shortest run of ids that decodes to the next characters shares their span."""
        ids = self._encode_plain(text)
        spans: list[Span] = []
        context, position = 0, 0  # the run before is decoded too, for the space between the two
        for stop in range(1, len(ids) + 1):
            known = self.wrapped.decode(ids[context : len(spans)])
            decoded = self.wrapped.decode(ids[context:stop])[len(known) :]
            if decoded and text.startswith(decoded, position):
                context = len(spans)
                spans += [(position, position + len(decoded))] * (stop - context)
                position += len(decoded)
            elif stop - len(spans) > _MAX_IDS_PER_CHARACTER_RUN:
                break
        if len(spans) < len(ids) or position < len(text):
            raise TokenizationError(
                f"{type(self.wrapped).__name__} gives no offsets, and its ids do not decode to the "
                f"text at {text[position : position + 30]!r}. Use a tokenizer that megatok knows."
            )
        return Encoding(ids, spans)

    def _piece(self, token_id: int) -> Piece:
        opening: str = self.wrapped.decode([token_id])
        if "\ufffd" in opening:
            raise TokenizationError(
                f"The id {token_id} is part of a character, and {type(self.wrapped).__name__} "
                "does not show its bytes. Decode with that object."
            )
        anchor = self._call("a")
        inside = self.wrapped.decode([*anchor, token_id])[len(self.wrapped.decode(anchor)) :]
        return Piece(inside.encode(), opening.encode())

    def _vocabulary(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        for token_id in range(self.vocab_size):
            token = self.wrapped.decode([token_id])
            ids[token if token and token not in ids else f"<id {token_id}>"] = token_id
        return ids

    def _rules(self) -> dict[str, Any]:
        return {"probes": [self._call(text) for text in PROBES]}

    def _arguments(self) -> dict[str, Any]:
        raise ConfigError(
            f"A {type(self.wrapped).__name__} has no files, so it cannot be saved or sent to "
            "other ranks. Build the tokenizer from one that megatok knows."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.wrapped,), {"context": self.context}
