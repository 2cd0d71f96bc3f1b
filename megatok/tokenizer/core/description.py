"""What a tokenizer tells the pipeline about itself, so that a faster engine can stand in."""

from collections.abc import Sequence
from dataclasses import dataclass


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
class Description:
    """For text that holds none of `markers`, the ids are `model`'s, mapped through `id_map`.

    That leaves out the ids that the tokenizer puts around every text.
    """

    model: TokenizersModel | RankTable | SentencePieceModel | RawBytes
    markers: frozenset[str] = frozenset()
    id_map: Sequence[int] | None = None
    """Indexed by the model's ids. A text that meets a negative entry is left to the tokenizer."""
