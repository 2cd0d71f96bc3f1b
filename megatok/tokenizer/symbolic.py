"""The made-up words and numbers of the synthetic tasks, written with spaces between."""

from typing import Any

from megatok.checks import MAX_VOCAB_SIZE, whole_number
from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.spans import Encoding, Place, word_spans
from megatok.tokenizer.formats import tokenizer_json

BOS, EOS, NULL = "<bos>", "<eos>", "<null>"
MAX_SYMBOLS = MAX_VOCAB_SIZE - 3


class SymbolicTokenizer(Tokenizer):
    """The ids are the words `V0`, `V1`, ..., then the numbers, `<bos>`, `<eos>` and `<null>`.

    Args:
        num_vocab: How many words there are.
        num_numbers: How many numbers there are, spelled as in `#5`.
        first_number: The value of the smallest.
    """

    backend = "symbolic"

    def __init__(self, *, num_vocab: int = 26, num_numbers: int = 5, first_number: int = 0) -> None:
        self.num_vocab = whole_number("num_vocab", num_vocab, least=1)
        self.num_numbers = whole_number("num_numbers", num_numbers)
        self.first_number = whole_number("first_number", first_number, most=MAX_SYMBOLS)
        self.num_symbols = bos = self.num_vocab + self.num_numbers
        if self.num_symbols > MAX_SYMBOLS:
            raise ConfigError(
                f"num_vocab and num_numbers come to {self.num_symbols:,}. "
                f"Give at most {MAX_SYMBOLS:,} together."
            )
        super().__init__(
            vocab_size=bos + 3,
            roles=Roles(bos=bos, eos=bos + 1, eod=bos + 1, pad=bos + 2),
            markers={BOS: bos, EOS: bos + 1, NULL: bos + 2},
            parse_special=True,
        )

    def _encode_plain(self, text: str) -> list[int]:
        try:
            return list(map(self.vocab.__getitem__, str.split(text)))
        except KeyError as error:
            raise TokenizationError(
                f"{error.args[0]!r:.60} is not a symbol. Write {self._symbols_in_words()}, "
                "with spaces between them."
            ) from None

    def _symbols_in_words(self) -> str:
        last = self.first_number + self.num_numbers - 1
        numbers = f"#{self.first_number} to #{last}, " if self.num_numbers else ""
        return f"V0 to V{self.num_vocab - 1}, {numbers}{BOS}, {EOS} or {NULL}"

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        return Encoding(self._encode_plain(text), word_spans(text))

    def _piece(self, token_id: int) -> Piece:
        token = self.inv_vocab[token_id].encode()
        return Piece(b" " + token, token)

    def _vocabulary(self) -> dict[str, int]:
        words = (f"V{place}" for place in range(self.num_vocab))
        numbers = (f"#{self.first_number + place}" for place in range(self.num_numbers))
        return {token: each for each, token in enumerate((*words, *numbers, *self.markers))}

    def _arguments(self) -> dict[str, Any]:
        return {
            "num_vocab": self.num_vocab,
            "num_numbers": self.num_numbers,
            "first_number": self.first_number,
        }

    def huggingface_files(self) -> dict[str, bytes]:
        # The library insists on naming an unknown token. It has no id, so a stranger is an error.
        model = {"type": "WordLevel", "vocab": self.vocab, "unk_token": "<unk>"}
        definition = tokenizer_json.define(
            model, specials=self.markers, pre_tokenizer={"type": "WhitespaceSplit"}
        )
        return tokenizer_json.folder_files(self, definition)

    def __len__(self) -> int:
        return self.vocab_size
