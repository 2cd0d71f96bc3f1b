"""A tokenizer as a set of files: the saved folder, and what ranks send to each other."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from megatok.errors import FileError
from megatok.io.files import (
    existing_path,
    output_path,
    parse_json,
    read_bytes,
    read_json,
    write_atomically,
)
from megatok.io.locations import locate
from megatok.io.urls import is_remote, normalized

FORMAT = 1
INDEX = "megatok.json"
MEGATRON_METADATA = "tokenizer_metadata.json"
_CONFIG, _DEFINITION = "tokenizer_config.json", "tokenizer.json"
_CONFIG_ADDITIONS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"


class Node(msgspec.Struct, omit_defaults=True):
    """One tokenizer: its constructor's arguments, sorted by how they are stored."""

    backend: str
    settings: dict[str, Any] = {}
    files: dict[str, str] = {}
    bases: dict[str, "Node"] = {}
    tokenizer_type: str | None = None
    chat_template: str | None = None
    named_templates: dict[str, str] | None = None


class Index(msgspec.Struct):
    format: int
    fingerprint: str
    megatron_compat: str | None
    tokenizer: Node
    sha256: dict[str, str]


def is_saved_folder(location: str | os.PathLike[str]) -> bool:
    return existing_path(Path(location, INDEX)) is not None


def find(name: str, *, revision: str | None = None, on_hub: bool = True) -> Path | None:
    """The local folder, if `name` is a folder, a URL or a Hub repository that megatok saved."""
    if is_remote(normalized(name)):
        name = locate(name).name
    if is_saved_folder(name):
        return existing_path(name)
    # Asking every repository for an index would need the network even where all else is cached.
    # So a file that its loader needs anyway tells whether to ask.
    try:
        location = locate(name, revision=revision)
        if not (on_hub and location.repo and location.is_folder):
            return None
        hint = location.find([_CONFIG, _DEFINITION, INDEX])
        if hint is None or (hint.name != INDEX and b'"saved_by"' not in read_bytes(hint)):
            return None
    except FileError:  # that loader will meet the same fault, and report it
        return None
    location = replace(location, revision=hint.parent.name)  # the cache names folders by commit
    path = location.find([INDEX])
    if path is None:  # transformers has saved it again
        return None
    for file in _names(read_index(path.parent), name):
        location.fetch([file])
    return path.parent


def read_index(folder: str | os.PathLike[str]) -> Index:
    return read_json(Path(folder, INDEX), Index, newest=FORMAT)


def saved_type(folder: str | os.PathLike[str]) -> str | None:
    return read_index(folder).tokenizer.tokenizer_type


def huggingface_config(folder: Path) -> dict[str, Any]:
    """What a folder's tokenizer_config.json says, if it has one."""
    path = existing_path(folder / _CONFIG)
    return read_json(path, dict[str, Any]) if path else {}


def signed(huggingface_files: dict[str, bytes]) -> dict[str, bytes]:
    """The same files, with the mark by which `find` knows our folders on the Hub."""
    config = json.loads(huggingface_files[_CONFIG]) | {"saved_by": "megatok"}
    content = json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n"
    return huggingface_files | {_CONFIG: content}


def megatron_metadata() -> dict[str, bytes]:
    """The file for Megatron's `--tokenizer-metadata`."""
    metadata = {
        "library": "megatok",
        "class_path": "megatok.tools.megatron_metadata",
        "class_name": "SavedTokenizer",
    }
    return {MEGATRON_METADATA: json.dumps(metadata, indent=2).encode() + b"\n"}


def with_index(
    files: dict[str, bytes], tokenizer: Node, fingerprint: str, megatron_compat: str | None
) -> dict[str, bytes]:
    """`files` and their index. It comes last, so that it is written last."""
    sha256 = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    index = Index(FORMAT, fingerprint, megatron_compat, tokenizer, sha256)
    return files | {INDEX: msgspec.json.format(msgspec.json.encode(index)) + b"\n"}


def read(read_file: Callable[[str], bytes], *, source: str) -> tuple[Index, dict[str, bytes]]:
    """The index, and the files that it lists, checked. `source` names them in errors."""
    index = parse_json(read_file(INDEX), Index, newest=FORMAT, source=f"{source}/{INDEX}")
    files = {}
    for name in _names(index, source):
        files[name] = read_file(name)
        if hashlib.sha256(files[name]).hexdigest() != index.sha256[name]:
            raise FileError(
                f"{source}/{name} has changed since it was saved. Copy the folder again, or, if "
                f"you edited it on purpose, delete {INDEX} and give the tokenizer type."
            )
    return index, files


def write(files: dict[str, bytes], folder: str | os.PathLike[str]) -> Path:
    """Write `files` into `folder`, and return its path."""
    folder = output_path(folder)
    # AutoTokenizer would also read what the tokenizer that this one replaces has left here.
    stale = [folder / name for name in (_DEFINITION, *_CONFIG_ADDITIONS)]
    # Files of templates hide the templates in a config.
    if template := json.loads(files[_CONFIG]).get("chat_template"):
        stale += [folder / _TEMPLATE, *folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")]
        if isinstance(template, str) and existing_path(folder / _TEMPLATE):
            files = {_TEMPLATE: template.encode()} | files  # a processor reads only this
    for path in set(stale) - {folder / name for name in files}:
        with suppress(OSError):  # a folder that cannot be changed fails below
            path.unlink()
    for name, content in files.items():
        with write_atomically(folder / name) as file:
            file.write(content)
    return folder


def _names(index: Index, source: str) -> list[str]:
    for name in index.sha256:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise FileError(f"{source}/{INDEX} names {name!r}, which lies outside the folder.")
    return list(index.sha256)
