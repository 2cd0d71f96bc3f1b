"""Maintainers' scripts. Run each from the repository root, as `python -m scripts.NAME`."""
