"""Byte-pair ranks and a split pattern, encoded by tiktoken."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from megatok.errors import ConfigError, ExportError, TokenizationError, first_line
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description, MarkerRule, RankTable
from megatok.tokenizer.engines.families import PATTERNS, portable_form
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.rank_files import read_rank_lines, write_rank_lines

if TYPE_CHECKING:
    import tiktoken

_ROLE_SPELLINGS = {
    "bos": ("<s>", "<|begin_of_text|>"),
    "eos": ("</s>", "<|end_of_text|>", "<|endoftext|>"),
    **{role: (f"<{role}>",) for role in ("unk", "mask", "pad", "cls", "sep")},
}
# Every named pattern ends a word between a letter and these symbols.
_OF_TWO_WORDS = re.compile(r"[!-~]*[A-Za-z][>\]|][!-~]*")


class TikTokenizer(Tokenizer):
    """Special tokens come before the ranks in Megatron's and Mistral's files, else after them."""

    backend = "tiktoken"
    _file_names: ClassVar[Mapping[str, str]] = {"tokens": "ranks.tiktoken"}

    def __init__(
        self,
        *,
        tokens: Sequence[bytes],
        pattern: str,
        specials: Sequence[str],
        specials_first: bool,
        parse_special: bool,
    ) -> None:
        self._table = RankTable(tokens, pattern, len(specials) if specials_first else 0)
        self._specials_first = specials_first
        first_special = 0 if specials_first else len(tokens)
        markers = {name: first_special + place for place, name in enumerate(specials)}
        named: dict[str, Any] = {
            role: next((markers[name] for name in names if name in markers), None)
            for role, names in _ROLE_SPELLINGS.items()
        }
        super().__init__(
            vocab_size=len(tokens) + len(specials),
            roles=Roles(eod=named["eos"], **named),
            markers=markers,
            special_ids=markers.values(),
            parse_special=parse_special,
        )
        self._may_skip_text = pattern not in PATTERNS.values()
        if self._may_skip_text:
            self._check_pattern()

    def _check_pattern(self) -> None:
        try:
            self.tokenize("A word,  12 3\n\t猫")
        except TokenizationError as error:  # also where the pattern matches an empty text
            raise ConfigError(
                f"tiktoken_pattern {self._table.pattern!r} is none of {', '.join(PATTERNS)}, nor a "
                f"regex that cuts all of a text into words: {first_line(error.__cause__ or error)}"
            ) from error

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        table = self._table
        return dict(zip(table.tokens, range(table.first_id, self.vocab_size), strict=False))

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        return tiktoken.Encoding(
            "megatok", pat_str=self._table.pattern, mergeable_ranks=self._ids, special_tokens={}
        )

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._encoding.encode_ordinary(text)
        # tiktoken drops whatever the pattern does not match, and says nothing.
        if self._may_skip_text and self._encoding.decode_bytes(ids) != text.encode():
            raise TokenizationError(
                f"The split pattern skips part of the text that starts {text[:30]!r}. "
                "Give a tiktoken_pattern that matches every character."
            )
        return ids

    def _piece(self, token_id: int) -> Piece:
        return Piece.plain(self._meanings[token_id])

    def _vocabulary(self) -> dict[Any, int]:
        return {**self.markers, **self._ids}

    @cached_property
    def _meanings(self) -> list[bytes]:
        specials, tokens = [name.encode() for name in self.markers], list(self._table.tokens)
        return specials + tokens if self._specials_first else tokens + specials

    def meanings(self) -> list[bytes]:
        return list(self._meanings)

    def token_id(self, spelling: str) -> int | None:
        return self.markers.get(spelling, self._ids.get(spelling.encode()))

    def _rules(self) -> dict[str, Any]:
        return {
            "pattern": self._table.pattern,
            "specials": list(self.markers),
            "specials_first": self._specials_first,
            "parse_special": self.parse_special,
        }

    def _arguments(self) -> dict[str, Any]:
        return {"tokens": write_rank_lines(self._table.tokens), **self._rules()}

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        arguments = dict(arguments)
        return cls(tokens=read_rank_lines(arguments.pop("tokens"), "ranks.tiktoken"), **arguments)

    def describe(self) -> Description:
        rules = dict.fromkeys(self.markers, MarkerRule())
        return Description(model=self._table, markers=self.parsed_markers(), rules=rules)

    def huggingface_files(self) -> dict[str, bytes]:
        pattern = portable_form(self._table.pattern)
        if pattern is None:
            raise ExportError(
                "The tokenizers library would read this split pattern otherwise than tiktoken "
                "does. Write it without {m,n}+, ^, $ and the flags m and s."
            )
        for name in self.markers:
            token = tokenizer_json.unspell_bytes(name)
            is_twin = token in self._ids and tokenizer_json.spell_bytes(token) == name
            if is_twin and (self._may_skip_text or not _OF_TWO_WORDS.fullmatch(name)):
                raise ExportError(
                    f"The special token {name!r:.60} is spelled like id {self._ids[token]}, which "
                    "a text can give, and a tokenizer.json cannot hold both. Give it another name "
                    "in --tiktoken-special-tokens."
                )
        definition = tokenizer_json.from_ranks(self._ids, pattern=pattern, specials=self.markers)
        return tokenizer_json.folder_files(self, definition)
