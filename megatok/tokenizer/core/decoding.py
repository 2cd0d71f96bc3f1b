"""Ids to text, one id at a time. `piece_table` does the same for long rows."""

import codecs
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, SupportsIndex

from megatok.errors import TokenizationError

Ids = Iterable[SupportsIndex]
_REALIGN_CHARACTERS = 16


class Piece(NamedTuple):
    """What one id adds to decoded text."""

    inside: bytes
    opening: bytes
    """The same at the start of a text, where a word's leading space may be left out."""
    reopens: bool = False
    """Whether the text after it was encoded as a text of its own."""

    @classmethod
    def plain(cls, content: bytes) -> "Piece":
        return cls(content, content)


class Stream:
    """Decodes ids as they are generated. The pieces join to what `detokenize` gives."""

    def __init__(self, piece_of: Callable[[int], Piece | None]) -> None:
        self._piece_of = piece_of
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True

    def step(self, token_id: SupportsIndex) -> str:
        """The text that this id completes; never half a character."""
        return self._utf8.decode(self._bytes(as_id(token_id)))

    def flush(self) -> str:
        """What is held back: U+FFFD if the ids stopped inside a character."""
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token_id: int) -> bytes:
        piece = self._piece_of(token_id)
        if piece is None:
            return b""
        content = piece.opening if self._at_start else piece.inside
        self._at_start = piece.reopens
        return content

    def whole(self, ids: Sequence[int]) -> str:
        """The text of all `ids` at once."""
        return self._utf8.decode(b"".join(map(self._bytes, ids)), final=True)

    def align(self, ids: Sequence[int], text: str, optional: frozenset[int]) -> list[int]:
        """Where each id starts in `text`, which is their decoding give or take `optional` ids."""
        starts, position = [], 0
        for token_id in ids:
            content = self._bytes(token_id)
            if content and not 0x80 <= content[0] < 0xC0:  # a broken character ends before it
                position = _locate(self.flush(), text, position)[1]
            decoded = self._utf8.decode(content)
            if token_id in optional and not text.startswith((decoded, decoded.strip()), position):
                decoded = ""
            start, position = _locate(decoded, text, position)
            starts.append(start)
        return starts


def _locate(decoded: str, text: str, position: int) -> tuple[int, int]:
    if text.startswith(decoded, position):
        return position, position + len(decoded)
    # Whoever decoded the text may have changed spaces or case. Look a little way ahead.
    word = decoded.strip().lower()
    ahead = text[position : position + len(word) + _REALIGN_CHARACTERS].lower().find(word)
    if ahead < 0:
        return position, position
    return min(position + ahead, len(text)), min(position + ahead + len(word), len(text))


def as_id(token_id: SupportsIndex) -> int:
    try:
        return operator.index(token_id)
    except TypeError:
        raise TokenizationError(
            f"Expected an integer id, but found {token_id!r:.60}. Give one flat row of integers."
        ) from None


def as_id_list(ids: Ids) -> list[int]:
    """A list, array or tensor as a list of Python ints."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(values, Iterable):
        raise TokenizationError(f"Expected a row of ids, but found {ids!r:.60}. Put it in a list.")
    return [each if type(each) is int else as_id(each) for each in values]
