"""A tokenizer as a set of files: the saved folder, and what ranks send to each other."""

import hashlib
import importlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from megatok.errors import FileError, MegatokError
from megatok.files import (
    existing_path,
    fetch,
    find_on_hub,
    first_line,
    is_hub_name,
    read_bytes,
    write_atomically,
)

if TYPE_CHECKING:
    from megatok.tokenizer.base import Tokenizer

T = TypeVar("T")

FORMAT = 1
INDEX = "megatok.json"
MEGATRON_METADATA = "tokenizer_metadata.json"
_CONFIG, _DEFINITION = "tokenizer_config.json", "tokenizer.json"
_CONFIG_ADDITIONS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATE = "chat_template.jinja"
_SAVED_BY = {"saved_by": "megatok"}

# Importing a backend's module registers it. A folder can name only a backend, never a module.
_BACKEND_MODULES = {
    "bytes": "byte_level",
    "character": "character.tokenizer",
    "extended": "extended",
    "foreign": "foreign",
    "motion": "motion.tokenizer",
    "multimodal": "chat",
    "null": "null",
    "null-multimodal": "null",
    "pruned": "pruned.tokenizer",
    "sentencepiece": "sentencepiece",
    "sft": "chat",
    "symbolic": "symbolic",
    "tiktoken": "tiktoken",
    "tokenizers": "huggingface",
}
_backends: dict[str, type["Tokenizer"]] = {}


class _Node(msgspec.Struct, omit_defaults=True):
    """One tokenizer: its constructor's arguments, sorted by how they are stored."""

    backend: str
    settings: dict[str, Any] = {}
    files: dict[str, str] = {}
    bases: dict[str, "_Node"] = {}
    tokenizer_type: str | None = None
    chat_template: str | None = None


class _Index(msgspec.Struct):
    format: int
    fingerprint: str
    megatron_compat: str | None
    tokenizer: _Node
    sha256: dict[str, str]


class _Versioned(msgspec.Struct):
    format: int


def register_backend(cls: type["Tokenizer"]) -> None:
    _backends[cls.backend] = cls


def is_saved_folder(location: str | os.PathLike[str]) -> bool:
    return existing_path(Path(location, INDEX)) is not None


def find(location: str, *, revision: str | None = None, on_hub: bool = True) -> Path | None:
    """The local folder, if `location` is a folder or a Hub repository that megatok saved."""
    if is_saved_folder(location):
        return existing_path(location)
    if not (on_hub and is_hub_name(location) and location.count("/") < 2):
        return None
    # Asking every repository for an index would need the network even where all else is cached.
    # So a file that its loader needs anyway tells whether to ask.
    try:
        hint = find_on_hub(location, [_CONFIG, _DEFINITION, INDEX], revision=revision)
        if hint is None or (hint.name != INDEX and b'"saved_by"' not in read_bytes(hint)):
            return None
    except FileError:  # that loader will meet the same fault, and report it
        return None
    commit = hint.parent.name  # the cache names its folders so
    path = find_on_hub(location, [INDEX], revision=commit)
    if path is None:  # transformers has saved it again
        return None
    index = parse_versioned(read_bytes(path), _Index, newest=FORMAT, source=f"{location}/{INDEX}")
    for name in _names(index, location):
        fetch(location, names=[name], revision=commit)
    return path.parent


def saved_type(folder: str | os.PathLike[str]) -> str | None:
    """The tokenizer type that a saved folder holds."""
    path = Path(folder, INDEX)
    index = parse_versioned(read_bytes(path), _Index, newest=FORMAT, source=str(path))
    return index.tokenizer.tokenizer_type


def to_files(tokenizer: "Tokenizer", *, for_huggingface: bool = False) -> dict[str, bytes]:
    """Everything that `from_files` needs, by file name. The index comes last."""
    files: dict[str, bytes] = {}
    node = _flatten(tokenizer, "", files)
    if for_huggingface:
        files = tokenizer.huggingface_files() | files
        if _CONFIG in files:  # see `find`
            config = json.loads(files[_CONFIG]) | _SAVED_BY
            files[_CONFIG] = json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n"
    index = _Index(
        format=FORMAT,
        fingerprint=tokenizer.fingerprint,
        megatron_compat=tokenizer.context.megatron_compat,
        tokenizer=node,
        sha256={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    )
    return files | {INDEX: msgspec.json.format(msgspec.json.encode(index)) + b"\n"}


def from_files(
    read: Callable[[str], bytes], *, source: str, trust_remote_code: bool = False
) -> "Tokenizer":
    """The tokenizer whose files `read` gives by name. `source` names them in errors."""
    index = parse_versioned(read(INDEX), _Index, newest=FORMAT, source=f"{source}/{INDEX}")
    files = {}
    for name in _names(index, source):
        files[name] = read(name)
        if hashlib.sha256(files[name]).hexdigest() != index.sha256[name]:
            raise FileError(
                f"{source}/{name} has changed since it was saved. Copy the folder again, or, if "
                f"you edited it on purpose, delete {INDEX} and give the tokenizer type."
            )
    try:
        tokenizer = _build(index.tokenizer, files, trust_remote_code)
        found = tokenizer.fingerprint
    except MegatokError:
        raise
    except Exception as error:  # the settings are constructor arguments, and may be anything
        raise FileError(
            f"{source}/{INDEX} does not describe a tokenizer: {first_line(error)} Save it again."
        ) from error
    if found != index.fingerprint:
        raise FileError(
            f"{source} was saved with fingerprint {index.fingerprint} but loads as {found}. "
            f"If {INDEX} was edited, undo that or save the tokenizer again."
        )
    tokenizer.context.megatron_compat = index.megatron_compat
    return tokenizer


def save(tokenizer: "Tokenizer", folder: str | os.PathLike[str]) -> None:
    metadata = {
        "library": "megatok",
        "class_path": "megatok.tools.megatron_metadata",
        "class_name": "SavedTokenizer",
    }
    files = {MEGATRON_METADATA: json.dumps(metadata, indent=2).encode() + b"\n"}
    files |= to_files(tokenizer, for_huggingface=True)
    folder = os.path.expanduser(folder)  # noqa: PTH111 - which raises for an unknown user
    # AutoTokenizer would also read what the tokenizer that this one replaces has left here.
    if _CONFIG in files or is_saved_folder(folder):
        for stale in {_DEFINITION, _CONFIG, *_CONFIG_ADDITIONS} - files.keys():
            with suppress(OSError):  # a folder that cannot be changed fails below
                Path(folder, stale).unlink()
        if tokenizer.chat_template and existing_path(Path(folder, _TEMPLATE)):
            files = {_TEMPLATE: tokenizer.chat_template.encode()} | files
    for name, content in files.items():
        with write_atomically(Path(folder, name)) as file:
            file.write(content)


def load(folder: str | os.PathLike[str], *, trust_remote_code: bool = False) -> "Tokenizer":
    return from_files(
        lambda name: read_bytes(Path(folder, name)),
        source=str(folder),
        trust_remote_code=trust_remote_code,
    )


def parse_versioned(content: bytes, shape: type[T], *, newest: int, source: str) -> T:
    """Read one of our JSON files, and refuse a format from a later release."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(content, type=_Versioned).format
        if not 1 <= version <= newest:
            raise FileError(
                f"{source} has format version {version}, and this megatok reads versions 1 to "
                f"{newest}. Upgrade megatok."
            )
        return msgspec.json.decode(content, type=shape)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{source} is damaged: {first_line(error)} Copy it again.") from error


def _names(index: _Index, source: str) -> list[str]:
    for name in index.sha256:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise FileError(f"{source}/{INDEX} names {name!r}, which lies outside the folder.")
    return list(index.sha256)


def _flatten(tokenizer: "Tokenizer", folder: str, files: dict[str, bytes]) -> _Node:
    context = tokenizer.context
    node = _Node(
        tokenizer.backend,
        tokenizer_type=context.tokenizer_type or type(tokenizer).__name__,
        chat_template=context.chat_template,
    )
    for name, value in tokenizer._arguments().items():
        if isinstance(value, bytes):
            node.files[name] = folder + tokenizer._file_names.get(name, name)
            files[node.files[name]] = value
        elif hasattr(value, "_arguments"):
            node.bases[name] = _flatten(value, f"{folder}{name}/", files)
        else:
            node.settings[name] = value
    return node


def _build(node: _Node, files: dict[str, bytes], trust_remote_code: bool) -> "Tokenizer":
    if node.backend in _BACKEND_MODULES:
        importlib.import_module(f"megatok.tokenizer.{_BACKEND_MODULES[node.backend]}")
    if node.backend not in _backends:
        raise FileError(
            f"This tokenizer was saved by the backend {node.backend!r}, which is not known here. "
            "Import the module that defines it first, or upgrade megatok."
        )
    arguments = dict(node.settings)
    arguments |= {name: files[path] for name, path in node.files.items()}
    arguments |= {name: _build(base, files, trust_remote_code) for name, base in node.bases.items()}
    tokenizer = _backends[node.backend]._restore(arguments, trust_remote_code=trust_remote_code)
    tokenizer.context.tokenizer_type = node.tokenizer_type
    tokenizer.context.chat_template = node.chat_template
    return tokenizer
