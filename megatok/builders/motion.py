"""The builder of MotionTokenizer."""

from collections.abc import Callable

from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.motion.tokenizer import MotionTokenizer


def build(config: TokenizerConfig, build_base: Callable[[], Tokenizer]) -> Tokenizer:
    codebook_size = config.required("motion_codebook_size")
    return MotionTokenizer(
        build_base(),
        codebook_size=codebook_size,
        levels=config.motion_levels,
        participants=config.motion_participants,
        spelling=config.motion_spelling,
    )
