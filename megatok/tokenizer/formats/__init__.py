"""The files that hold vocabularies."""
