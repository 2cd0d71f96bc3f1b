"""Conversations: one rendering, one encoding, and a loss mask from the spans of the two."""

from megatok.tokenizer.chat.tokenizers import MultimodalTokenizer, SFTTokenizer

__all__ = ["MultimodalTokenizer", "SFTTokenizer"]
