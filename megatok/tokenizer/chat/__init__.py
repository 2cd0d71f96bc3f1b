"""Conversations: one rendering, one encoding, and a loss mask from the spans of the two."""
