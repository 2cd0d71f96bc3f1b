"""The one way to add tokens: a wrapper that appends ids to any base and moves none."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from megatok.errors import ConfigError, ExportError, TokenizationError
from megatok.tokenizer.base import Tokenizer, Wrapper
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.layout import Layout, as_ranges
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.stock_files import KEPT_AS_TEXT
from megatok.tokenizer.formats.tokenizer_json import ROLES, Definition


class ExtendedTokenizer(Wrapper):
    """`base` with more tokens, which are found in text before the base sees it.

    Args:
        tokens: They get the next ids in order. One that the base holds keeps its id.
        ordinary: Those of `tokens` that are not special: always parsed, and never skipped.
        roles: Role names, as in `Roles`, to spellings. They replace the base's.
        additional: The spellings of the additional special tokens, if not the base's.
        parse_special: Whether a document that spells one of the special `tokens` gets its id.
        reopen: Encode the text between `tokens` as whole texts, as Megatron's SentencePiece does.
    """

    backend = "extended"

    def __init__(
        self,
        base: Tokenizer,
        *,
        tokens: Iterable[str],
        ordinary: Iterable[str] = (),
        roles: Mapping[str, str] | None = None,
        additional: Sequence[str] | None = None,
        parse_special: bool = True,
        reopen: bool = False,
    ) -> None:
        self.markers_restart_text = reopen
        self.new_tokens: list[str] = []
        markers = {}
        for token in dict.fromkeys(tokens):
            if not isinstance(token, str) or not token:
                raise ConfigError(f"Cannot add the token {token!r}. Give a non-empty string.")
            token_id = base.token_id(token)
            if token_id is None:
                token_id = base.vocab_size + len(self.new_tokens)
                self.new_tokens.append(token)
            markers[token] = token_id

        def id_of(spelling: str) -> int:
            found = markers.get(spelling)
            if found is None and (found := base.token_id(spelling)) is None:
                raise ConfigError(f"{spelling!r} is no token of this vocabulary. Add it first.")
            return found

        self._role_names, self._additional = dict(roles or {}), additional
        changes: dict[str, Any] = {role: id_of(name) for role, name in self._role_names.items()}
        if additional is not None:
            changes["additional"] = [id_of(name) for name in additional]
        self._ordinary = frozenset(ordinary)
        special = (each for name, each in markers.items() if name not in self._ordinary)
        super().__init__(
            base,
            vocab_size=base.vocab_size + len(self.new_tokens),
            roles=replace(base.roles, **changes),
            markers=markers,
            special_ids=[*base.special_ids, *special],
            parse_special=parse_special,
            prefix=base.prefix,
            suffix=base.suffix,
        )
        self._held = {each: name for name, each in markers.items() if each < base.vocab_size}

    def rebuilt_over(self, base: Tokenizer, *, pad_token: str | None = None) -> Self:
        """A wrapper like this one, over another base. Some choose a `pad_token` of their own."""
        arguments = self._arguments()
        name = next(name for name, value in arguments.items() if value is self.base)
        if pad_token and "pad_token" in arguments:
            arguments["pad_token"] = pad_token
        return self._restore(arguments | {name: base}, trust_remote_code=False)

    def _encode_plain(self, text: str) -> list[int]:
        return self.base.encode_text(text)

    def _encode_run(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        return self.base.encode_spans(text, literal=literal, place=place)

    def _piece(self, token_id: int) -> Piece | None:
        if token_id >= self.base.vocab_size:
            return self.marker_piece(self.new_tokens[token_id - self.base.vocab_size])
        piece = self.base.piece(token_id)
        if token_id in self._held and (self.parse_special or token_id not in self.special_ids):
            written = self.marker_piece(self._held[token_id])
            # What we parse must be written out, and what follows it was encoded by our rule.
            if piece is None or piece.reopens != written.reopens:
                return written
        return piece

    def marker_piece(self, spelling: str) -> Piece:
        piece = super().marker_piece(spelling)
        return piece._replace(reopens=piece.reopens or self._base_prefixes_every_run)

    @cached_property
    def _base_prefixes_every_run(self) -> bool:
        """Whether the base puts one more space before all text, as Llama 2's tokenizer.json does.

        Decoding must then drop that space after each of our tokens.
        """
        try:
            bare, spaced = (self.base.encode_spans(run, place=Place.LATER) for run in ("a", " a"))
        except TokenizationError:
            return False
        decode = self.base.detokenize
        return decode(bare.ids * 2) == "a a" and decode(spaced.ids) == " a"

    def _vocabulary(self) -> dict[Any, int]:
        new_ids = range(self.base.vocab_size, self.vocab_size)
        return {**self.base.vocab, **dict(zip(self.new_tokens, new_ids, strict=True))}

    def token_id(self, spelling: str) -> int | None:
        found = self.markers.get(spelling)
        return self.base.token_id(spelling) if found is None else found

    @property
    def special_tokens_in_text(self) -> str:
        own = super().special_tokens_in_text
        return own if own == self.base.special_tokens_in_text else "auto"

    def all_markers(self) -> dict[str, int]:
        return {**self.base.all_markers(), **self.markers}

    def meanings(self) -> list[bytes]:
        return self.base.meanings() + [token.encode() for token in self.new_tokens]

    @cached_property
    def unpadded_layout(self) -> Layout:
        inner, size = self.base.unpadded_layout, self.vocab_size
        special = as_ranges(self.special_ids.difference(*inner.motion))
        return replace(inner, vocab_size=size, padded_size=size, special=special)

    def _arguments(self) -> dict[str, Any]:
        return {
            "base": self.base,
            "tokens": list(self.markers),
            "ordinary": sorted(self._ordinary),
            "roles": self._role_names,
            "additional": None if self._additional is None else list(self._additional),
            "parse_special": self.parse_special,
            "reopen": self.markers_restart_text,
        }

    def describe(self) -> Description | None:
        inner = self.base.describe()
        return inner and inner.with_markers(
            self.markers, parsed=self.parsed_markers(), restart_text=self.markers_restart_text
        )

    def huggingface_files(self) -> dict[str, bytes]:
        definition, config = tokenizer_json.standard_form(self.base.huggingface_files())
        added = {token["id"]: token for token in definition["added_tokens"]}
        literal = self._literal_ids(added, base_splits=config["split_special_tokens"])
        for name, each in self.markers.items():
            added[each] = tokenizer_json.added_token(name, each, special=False)

        # Hugging Face has one switch for all special tokens. To have it keep some as text, the
        # others are written as ordinary tokens. A token with a role cannot be: it is special.
        with_role = added.keys() & {getattr(self.roles, role) for role in ROLES}
        splits = config["split_special_tokens"] = bool(literal) and with_role <= literal
        if self.markers_restart_text and not splits:
            # Megatron's SentencePiece parses only its own. The others, such as <unk>, stay pieces
            # of the model that no text gives.
            added = {each: token for each, token in added.items() if each not in literal}
            config["unk_token"] = None
        elif literal and not splits:
            config[KEPT_AS_TEXT] = [added[each]["content"] for each in sorted(literal)]
        for each, token in added.items():
            token["special"] = each in (literal if splits else self.special_ids)

        if self.innermost.markers_restart_text and not self.markers_restart_text:
            parsed = [each for each in self.markers.values() if not (splits and each in literal)]
            _omit_dummy_prefix_after([added[each] for each in parsed], definition)
        definition["added_tokens"] = [added[each] for each in sorted(added)]
        _pin_added_ids(definition)
        self._edit_definition(definition)
        return tokenizer_json.folder_files(self, definition, config)

    def _edit_definition(self, definition: Definition) -> None:
        """For a subclass that changes more than the tokens."""

    def _literal_ids(self, base_tokens: Mapping[int, Definition], *, base_splits: bool) -> set[int]:
        """The special tokens that stay text in a document, be they the base's or ours."""
        of_base = {each for each, token in base_tokens.items() if token["special"] and base_splits}
        parsed = {self.markers[name] for name in self.parsed_markers()}
        return (of_base | (set(self.markers.values()) - base_tokens.keys())) - parsed


def _omit_dummy_prefix_after(tokens: Sequence[Definition], definition: Definition) -> None:
    """tokenizers cuts a text at added tokens, and would put a dummy prefix before every part.

    Tokens marked `normalized` are found only afterwards. Their spellings are normalized too, and
    so the prefix is taken off again wherever one of them follows it.
    """
    steps = definition["normalizer"]["normalizers"]
    if not tokens or steps[0]["type"] != "Prepend":
        return
    for token in tokens:
        if token["content"].startswith((" ", steps[0]["prepend"])):
            raise ExportError(
                f"The added token {token['content']!r:.60} starts with a space, which a "
                "tokenizer.json cannot tell from the one that SentencePiece puts before a text. "
                "Add it without."
            )
        token["normalized"] = True
    spellings = _any_of(sorted(token["content"] for token in tokens))
    steps.insert(1, tokenizer_json.replacing(rf"\A{steps[0]['prepend']}(?={spellings})", ""))


def _any_of(spellings: list[str]) -> str:
    """A regex for text that starts with one of the sorted `spellings`.

    It is nested like a trie: loading runs it on each token, and codebooks have many thousands.
    """
    shared = os.path.commonprefix(spellings)  # noqa: RUF071 - they are no paths
    if shared == spellings[0]:
        return re.escape(shared)
    rests = (spelling.removeprefix(shared) for spelling in spellings)
    branches = (_any_of(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"


def _pin_added_ids(definition: Definition) -> None:
    """tokenizers ignores the ids of added tokens, and counts on from the model's number of tokens.

    That is wrong if the model's ids have gaps. A token that the model lists keeps its id.
    """
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, dict) and max(vocab.values(), default=-1) + 1 != len(vocab):
        vocab |= {token["content"]: token["id"] for token in definition["added_tokens"]}


def sentinels(count: int) -> list[str]:
    """T5's markers for masked spans, as Megatron appends them."""
    return [f"<extra_id_{number}>" for number in range(count)]
