"""Reading small local files, and writing files that appear whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from megatok.errors import FileError, library_failure
from megatok.io.urls import is_remote, normalized

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 30  # the largest real vocabularies take some 35 MB


class _Versioned(msgspec.Struct):
    format: int


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # not from the file system: requests' errors are OSErrors too
            raise
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read_bytes(path: Path) -> bytes:
    """The content of a small file, such as a vocabulary or a manifest."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Is it the right file?")
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if content.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file. Run 'git lfs pull' beside it.")
    if not content:
        raise FileError(f"{path} is empty. Copy or download it again.")
    return content


def read_text(path: Path) -> str:
    """A small text file as editors save it: UTF-8 or UTF-16, with or without BOM and CRLF."""
    content = read_bytes(path)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not UTF-8 text (byte {error.start:,}). It may be cut short, or another "
            "kind of file: check the path and the tokenizer type."
        ) from error


def read_json(
    path: Path, shape: type[T], *, newest: int | None = None, remedy: str = "Copy it again."
) -> T:
    """A JSON file as an instance of `shape`. The options are those of `parse_json`."""
    return parse_json(read_text(path), shape, source=str(path), newest=newest, remedy=remedy)


def parse_json(
    content: bytes | str,
    shape: type[T],
    *,
    source: str,
    newest: int | None = None,
    remedy: str = "Copy it again.",
) -> T:
    """`newest` is for our own files: the highest `format` field that this release can read."""
    with library_failure(FileError, f"{source} is damaged, or another kind of file", remedy):
        if isinstance(content, bytes):
            content = content.decode("utf-8-sig")
        if newest is not None:
            version = msgspec.json.decode(content, type=_Versioned).format
            if not 1 <= version <= newest:
                raise FileError(
                    f"{source} has format version {version}, and this megatok reads versions 1 "
                    f"to {newest}. Upgrade megatok."
                )
        return msgspec.json.decode(content, type=shape)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Name the file in the errors of code that sees only its content."""
    try:
        yield
    except FileError as error:
        raise FileError(
            f"Cannot load {path}: {error} Check the path and the tokenizer type, or copy it again."
        ) from error


def cache_folder() -> Path:
    """Where downloads and conversions are kept."""
    if chosen := os.environ.get("MEGATOK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatok")


def output_path(location: str | os.PathLike[str]) -> Path:
    """Where to write, with `~` expanded."""
    if is_remote(path := normalized(location)):
        raise FileError(f"Cannot save to the URL {path}. Save to a path, and upload that.")
    return Path(path)


def existing_path(location: str | os.PathLike[str]) -> Path | None:
    """`location` with `~` expanded, if something is there. Unlike pathlib, this never raises."""
    path = os.path.expanduser(location)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110
