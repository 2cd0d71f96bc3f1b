"""The builder of MotionTokenizer."""

from megatok.builders.build import build_base
from megatok.builders.config import TokenizerConfig
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.motion.tokenizer import MotionTokenizer


def build(config: TokenizerConfig) -> Tokenizer:
    codebook_size = config.required("motion_codebook_size")
    return MotionTokenizer(
        build_base(config),
        codebook_size=codebook_size,
        levels=config.motion_levels,
        participants=config.motion_participants,
        spelling=config.motion_spelling,
    )
