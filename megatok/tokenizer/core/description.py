"""What a tokenizer tells an encoder about itself, so that a faster engine can run it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class TokenizersModel:
    """The content of a `tokenizer.json`."""

    definition: bytes


@dataclass(frozen=True)
class RankTable:
    """tiktoken's byte-pair ranks. Token `tokens[rank]` has the id `first_id + rank`."""

    tokens: Sequence[bytes]
    pattern: str
    first_id: int


@dataclass(frozen=True)
class SentencePieceModel:
    """The content of a SentencePiece `.model` file."""

    proto: bytes


@dataclass(frozen=True)
class RawBytes:
    """Each byte of the UTF-8 text is its own id."""


@dataclass(frozen=True, kw_only=True)
class MarkerRule:
    """How the reference finds a marker, and what that does to the text around it."""

    restarts_text: bool = False
    """The text after it is encoded as a text of its own, dummy prefix and all."""
    normalized: bool = False
    """It is looked for after the others, in the normalised text."""
    found_twice: bool = False
    """A wrapper looks for it before that too."""
    lstrip: bool = False
    rstrip: bool = False
    """It swallows the whitespace on that side."""
    needs_reference: bool = False
    """More happens at it than these fields can say."""

    @property
    def is_plain(self) -> bool:
        """Whether the characters around it never matter to it."""
        return not (self.lstrip or self.rstrip or self.needs_reference)


@dataclass(frozen=True, kw_only=True)
class Description:
    """For text that holds none of `markers`, the ids are `model`'s, mapped through `id_map`.

    That leaves out the ids that the tokenizer puts around every text.
    """

    model: TokenizersModel | RankTable | SentencePieceModel | RawBytes
    markers: frozenset[str] = frozenset()
    """The spellings that get their own id in a document."""
    rules: Mapping[str, MarkerRule] = field(default_factory=dict)
    """For those, and for the special markers that stay text there."""
    id_map: Sequence[int] | None = None
    """Indexed by the model's ids. A text that meets a negative entry is left to the tokenizer."""

    def all_rules(self) -> dict[str, MarkerRule]:
        """`rules`, where a marker without one is left to the reference."""
        unknown = dict.fromkeys(sorted(self.markers), MarkerRule(needs_reference=True))
        return {**unknown, **self.rules}

    def with_markers(
        self, spellings: Iterable[str], *, parsed: Collection[str], restart_text: bool
    ) -> "Description":
        """With markers that are found before all others. Those in `parsed` are, in documents."""
        rules = self.all_rules()
        for spelling in spellings:
            # Where it stays text here, it may still be found by the rule that it had.
            old = rules.get(spelling, MarkerRule())
            is_found_below = spelling in self.markers and spelling not in parsed
            if is_found_below and old.restarts_text != restart_text:
                old = replace(old, needs_reference=True)
            rules[spelling] = replace(old, restarts_text=restart_text, found_twice=old.normalized)
        return replace(self, markers=self.markers.union(parsed), rules=rules)

    def leaving_to_reference(self, spellings: Iterable[str]) -> "Description":
        """For a tokenizer that does more at these markers than to give their ids."""
        left = dict.fromkeys(spellings, MarkerRule(needs_reference=True))
        return replace(self, rules={**self.rules, **left})
