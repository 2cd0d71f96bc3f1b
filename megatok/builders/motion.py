"""The builder of MotionTokenizer."""

from collections.abc import Callable

from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.motion.tokenizer import MotionTokenizer


def build(config: TokenizerConfig, build_base: Callable[[], Tokenizer]) -> Tokenizer:
    if not config.motion_level_sizes:
        config.required("motion_codebook_size")
    return MotionTokenizer(
        build_base(),
        codebook_size=config.motion_codebook_size,
        levels=config.motion_levels,
        level_sizes=config.motion_level_sizes or None,
        participants=config.motion_participants,
        spelling=config.motion_spelling,
        markers=config.motion_markers,
    )
