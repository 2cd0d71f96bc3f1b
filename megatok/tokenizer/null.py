"""Text that already is ids, written in decimal with spaces between."""

from typing import Any

from megatok.checks import MAX_VOCAB_SIZE, whole_number
from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.spans import Encoding, Place, word_spans

IMAGE_TOKEN = "<image>"
IMAGE_ID = -200  # Megatron's LLaVA model swaps this id for image embeddings


class NullTokenizer(Tokenizer):
    backend = "null"

    def __init__(self, *, vocab_size: int, eod: int, pad: int | None = None) -> None:
        whole_number("vocab_size", vocab_size, least=1, most=MAX_VOCAB_SIZE)
        for name, token_id in (("eod", eod), ("pad", pad)):
            if token_id is not None and not 0 <= token_id < vocab_size:
                raise ConfigError(
                    f"The {name} id {token_id} lies outside the vocabulary. "
                    f"Give 0 to {vocab_size - 1}, or raise vocab_size."
                )
        super().__init__(vocab_size=vocab_size, roles=Roles(eod=eod, eos=eod, pad=pad))

    def _encode_plain(self, text: str) -> list[int]:
        try:
            ids = list(map(int, str.split(text)))
        except ValueError as error:
            raise TokenizationError(
                f"A Null tokenizer reads only integers with spaces between them: {error}."
            ) from None
        if ids and (min(ids) < 0 or max(ids) >= self.vocab_size):
            raise TokenizationError(
                f"The id {min(ids) if min(ids) < 0 else max(ids)} lies outside the vocabulary of "
                f"{self.vocab_size} ids. Check the text, or raise vocab_size."
            )
        return ids

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        return Encoding(self._encode_plain(text), word_spans(text))

    def _piece(self, token_id: int) -> Piece:
        return Piece(b" %d" % token_id, b"%d" % token_id)

    def _vocabulary(self) -> dict[str, int]:
        return {str(token_id): token_id for token_id in range(self.vocab_size)}

    def meanings(self) -> list[bytes]:
        return [b"%d" % token_id for token_id in range(self.vocab_size)]

    def _arguments(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size, "eod": self.eod, "pad": self.roles.pad}


class NullMultimodalTokenizer(NullTokenizer):
    backend = "null-multimodal"

    def convert_tokens_to_ids(self, tokens: str) -> int | list[int]:
        """As in Megatron: a bare id for one token, and a list for several."""
        ids = [
            IMAGE_ID if word == IMAGE_TOKEN else self._encode_plain(word)[0]
            for word in tokens.split()
        ]
        return ids[0] if len(ids) == 1 else ids
