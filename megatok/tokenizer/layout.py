"""Stored pickles name `Padding` in this module."""

from megatok.tokenizer.core.layout import Padding as Padding
