"""What a tokenizer is: the contract, and the classes that can be built directly."""

from typing import TYPE_CHECKING

from megatok.lazy import lazy_exports

if TYPE_CHECKING:
    from megatok.tokenizer.base import Tokenizer
    from megatok.tokenizer.character.tokenizer import CharacterTokenizer
    from megatok.tokenizer.chat import MultimodalTokenizer, SFTTokenizer
    from megatok.tokenizer.core.codec import Roles
    from megatok.tokenizer.core.decoding import Piece, Stream
    from megatok.tokenizer.core.layout import Layout
    from megatok.tokenizer.motion.tokenizer import MotionTokenizer
    from megatok.tokenizer.pruned.tokenizer import PrunedTokenizer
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
    **{
        "base": ["Tokenizer"],
        "character.tokenizer": ["CharacterTokenizer"],
        "chat": ["MultimodalTokenizer", "SFTTokenizer"],
        "core.codec": ["Roles"],
        "core.decoding": ["Piece", "Stream"],
        "core.layout": ["Layout"],
        "motion.tokenizer": ["MotionTokenizer"],
        "pruned.tokenizer": ["PrunedTokenizer"],
        "symbolic": ["SymbolicTokenizer"],
    },
)
