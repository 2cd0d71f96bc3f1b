"""Splitting a corpus into words, and counting them."""
