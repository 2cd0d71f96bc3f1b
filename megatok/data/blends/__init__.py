"""Datasets as a training job takes them: weighted, whole, and known by their checksums."""
