"""The errors that megatok raises. Each message says what was found and what to do."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from megatok.secrecy import hide_secrets


class MegatokError(Exception):
    """Base of every error that bad input, options or files can cause."""

    def __init__(self, message: object = "") -> None:
        super().__init__(hide_secrets(str(message)))


class ConfigError(MegatokError, ValueError):
    """An option or argument is missing, invalid, or at odds with another."""


class FileError(MegatokError):
    """A file cannot be fetched, read or written, or does not hold what it should."""


class TokenizationError(MegatokError, ValueError):
    """A text or conversation cannot be encoded, or ids cannot be decoded."""


class RecordError(MegatokError, ValueError):
    """One record of a corpus is unusable."""


class ExportError(MegatokError):
    """Hugging Face's libraries cannot give a tokenizer's ids."""


class MismatchError(MegatokError):
    """Two things that must agree do not: ranks, data and tokenizer, engine and reference."""


class RunError(MegatokError):
    """A job could not finish, for a reason outside its input."""


class MissingDependencyError(MegatokError, ImportError):
    """An optional library is not installed."""


@contextmanager
def library_failure(kind: type[MegatokError], problem: str, remedy: str = "") -> Iterator[None]:
    """Turn whatever a library raises in the block into `kind("problem: cause. remedy")`.

    Libraries let the errors of every parser and HTTP client through, so no list would be whole.
    """
    try:
        yield
    except (MegatokError, MemoryError):
        raise
    except BaseException as error:
        if not (isinstance(error, Exception) or is_panic(error)):
            raise
        raise kind(f"{problem}: {first_line(error)} {remedy}".rstrip()) from error


def is_panic(error: BaseException) -> bool:
    """A Rust library's panic is no Exception, and its class cannot be imported."""
    return type(error).__name__ == "PanicException"


def first_line(error: BaseException) -> str:
    """A library's error as one sentence, to quote in ours."""
    line = hide_secrets(str(error)).strip().partition("\n")[0][:300] or type(error).__name__
    return line.rstrip(".") + "."


def first_few(items: Sequence[str], most: int = 5) -> str:
    """A list that may be long, to quote in a message."""
    return ", ".join(items[:most]) + (", ..." if len(items) > most else "")


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"This needs {module}, but {error.name} is not installed. Install megatok with its "
            f"'{extra}' extra: pip install '.[{extra}]' in a clone."
        ) from error
