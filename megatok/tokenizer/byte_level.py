"""UTF-8 bytes as ids. It needs no files, and can encode any text."""

from typing import Any

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description, RawBytes
from megatok.tokenizer.formats import tokenizer_json

_SPECIALS = {"<eod>": 256, "<bos>": 257, "<pad>": 258}


class ByteLevelTokenizer(Tokenizer):
    backend = "bytes"

    def __init__(self, *, parse_special: bool = False) -> None:
        eod, bos, pad = _SPECIALS.values()
        super().__init__(
            vocab_size=256 + len(_SPECIALS),
            roles=Roles(eod=eod, eos=eod, bos=bos, pad=pad),
            markers=_SPECIALS,
            parse_special=parse_special,
        )

    def _encode_plain(self, text: str) -> list[int]:
        return list(text.encode())

    def _piece(self, token_id: int) -> Piece:
        is_byte = token_id < 256
        return Piece.plain(bytes([token_id]) if is_byte else self.inv_vocab[token_id].encode())

    def _vocabulary(self) -> dict[str, int]:
        return {f"<0x{byte:02X}>": byte for byte in range(256)} | _SPECIALS

    def _arguments(self) -> dict[str, Any]:
        return {"parse_special": self.parse_special}

    def describe(self) -> Description:
        return Description(model=RawBytes(), markers=self.parsed_markers())

    def huggingface_files(self) -> dict[str, bytes]:
        ids = {bytes([byte]): byte for byte in range(256)}
        definition = tokenizer_json.from_ranks(ids, pattern=None, specials=_SPECIALS)
        return tokenizer_json.folder_files(self, definition)
