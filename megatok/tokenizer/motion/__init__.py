"""Codebooks as tokens of a language model."""

from megatok.lazy import lazy_exports

# Released pickles name the class in this module.
__getattr__ = lazy_exports(__name__, tokenizer=["MotionTokenizer"])
