"""The conditions of `--where`. They are parsed, never run as code."""
