"""Turning a corpus into a dataset."""
