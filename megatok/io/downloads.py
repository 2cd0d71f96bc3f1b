"""Local copies of a tokenizer's files that lie behind a URL."""

import hashlib
import re
import secrets
from pathlib import Path
from urllib.parse import urldefrag

from megatok.errors import FileError
from megatok.io import storage
from megatok.io.files import MAX_FILE_BYTES, cache_folder, write_atomically
from megatok.io.trees import Tree
from megatok.io.urls import is_http, public_name
from megatok.secrecy import Url

LOCK_SECONDS = 600
# Not every .msgpack is Flax's: a saved tokenizer may have one too.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|distcp|ckpt|gguf|onnx|h5|npy)\Z|flax_model")


def local_copy(url: str) -> Path:
    """Of a file, or of a folder but for a model's weights. A copy of each version is made once."""
    if is_http(url) and not Url.of(url).address.endswith("/"):  # it is taken to stay as it is
        address, fragment = urldefrag(url)
        pinned = re.fullmatch(r"sha256=([0-9a-f]{64})", fragment.lower())
        if fragment and not pinned:
            raise FileError("Cannot read the # in the URL. Write #sha256= and 64 hex digits.")
        return _download(address, _folder_for(url) / _file_name(address), pinned and pinned[1])
    tree = Tree()
    if tree.status(url) is None:
        raise FileError(f"There is no file or folder {public_name(url)}. Check the URL.")
    if not tree.is_folder(url):
        return _download(url, _folder_for(_version(tree, url)) / _file_name(url))
    names = [name for name in tree.files_under(url) if not _WEIGHTS.search(name)]
    files = {name: storage.join(url, name) for name in names if ".." not in name.split("/")}
    if sum(found.size or 0 for found in map(tree.status, files.values()) if found) > MAX_FILE_BYTES:
        raise _too_large(url)
    folder = _folder_for(" ".join(_version(tree, file) for file in files.values()))
    for name, file in files.items():
        _download(file, folder / name.lstrip("/"))
    return folder


def _version(tree: Tree, url: str) -> str:
    found = tree.status(url)
    return f"{public_name(url)} {(found and found.stamp) or secrets.token_hex()}"


def _folder_for(version: str) -> Path:
    return cache_folder() / "downloads" / hashlib.sha256(version.encode()).hexdigest()[:32]


def _file_name(url: str) -> str:
    return re.sub(r"[^\w.-]", "_", storage.split(url)[1]).strip(".") or "file"


def _download(url: str, path: Path, sha256: str | None = None) -> Path:
    from filelock import FileLock

    if path.exists():
        return path
    with storage.failure_to("download", url):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so the next in line takes over.
        with FileLock(path.parent.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not path.exists():
                _copy(url, path, sha256)
    return path


def _copy(url: str, path: Path, sha256: str | None) -> None:
    digest = hashlib.sha256()
    with storage.open_file(url) as source, write_atomically(path) as file:
        while chunk := source.read(1 << 20):
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > MAX_FILE_BYTES:
                raise _too_large(url)
        if sha256 not in (None, found := digest.hexdigest()):
            raise FileError(f"{url} has SHA-256 {found}, not {sha256}. Check the URL and the hash.")


def _too_large(url: str) -> FileError:
    return FileError(f"{url} is over {MAX_FILE_BYTES >> 30} GiB. Is it the right URL?")
