"""The errors that megatok raises. Each message says what was found and what to do."""

import importlib
from types import ModuleType


class MegatokError(Exception):
    """Base of every error that bad input, options or files can cause."""


class ConfigError(MegatokError, ValueError):
    """An option or argument is missing, invalid, or at odds with another."""


class FileError(MegatokError):
    """A file cannot be fetched, read or written, or does not hold what it should."""


class TokenizationError(MegatokError, ValueError):
    """A text or conversation cannot be encoded, or ids cannot be decoded."""


class RecordError(MegatokError, ValueError):
    """One record of a corpus is unusable."""


class MismatchError(MegatokError):
    """Two things that must agree do not: ranks, data and tokenizer, engine and reference."""


class RunError(MegatokError):
    """A job could not finish, for a reason outside its input."""


class MissingDependencyError(MegatokError, ImportError):
    """An optional library is not installed."""


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"This needs {module}, but {error.name} is not installed. Install megatok with its "
            f"'{extra}' extra: pip install '.[{extra}]' in a clone."
        ) from error
