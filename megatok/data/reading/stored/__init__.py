"""A finished dataset as an input: its documents are the records."""
