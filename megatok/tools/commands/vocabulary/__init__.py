"""The commands that make and compare vocabularies."""
