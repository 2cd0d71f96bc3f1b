"""What a tokenizer is: the contract, and the classes that can be built directly."""

from typing import TYPE_CHECKING

from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.tokenizer.base import Roles, Tokenizer
    from megatok.tokenizer.character import CharacterTokenizer
    from megatok.tokenizer.chat import MultimodalTokenizer, SFTTokenizer
    from megatok.tokenizer.decoding import Piece, Stream
    from megatok.tokenizer.layout import Layout
    from megatok.tokenizer.motion import MotionTokenizer
    from megatok.tokenizer.pruned import PrunedTokenizer
    from megatok.tokenizer.symbolic import SymbolicTokenizer

__all__ = [
    "CharacterTokenizer",
    "Layout",
    "MotionTokenizer",
    "MultimodalTokenizer",
    "Piece",
    "PrunedTokenizer",
    "Roles",
    "SFTTokenizer",
    "Stream",
    "SymbolicTokenizer",
    "Tokenizer",
]

__getattr__ = lazy_exports(
    __name__,
    base=["Roles", "Tokenizer"],
    character=["CharacterTokenizer"],
    chat=["MultimodalTokenizer", "SFTTokenizer"],
    decoding=["Piece", "Stream"],
    layout=["Layout"],
    motion=["MotionTokenizer"],
    pruned=["PrunedTokenizer"],
    symbolic=["SymbolicTokenizer"],
)
