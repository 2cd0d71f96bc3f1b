"""Datasets as they are stored: .bin and .idx, and what lies beside them."""
