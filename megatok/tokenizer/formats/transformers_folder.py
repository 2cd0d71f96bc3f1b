"""Loading files through transformers."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from megatok.errors import ConfigError, ExportError, FileError, library_failure
from megatok.io.files import cache_folder, existing_path, read_bytes, write_atomically
from megatok.io.locations import Location, locate
from megatok.tokenizer.formats import published_rules, saved_folder, stock_files, tokenizer_json
from megatok.tokenizer.formats.published_rules import Rules

logger = logging.getLogger("megatok")

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_ASKED_FILES = ("tokenizer.json", "config.json", *_SETTINGS_FILES)  # of every repository
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_DECIDING_FILES = (
    *_SETTINGS_FILES,
    *("config.json", "tokenizer*", "*vocab*", "merges*", "tekken*", "*.model", "*.tiktoken"),
    *("chat_template*", "additional_chat_templates/*"),
)


def load_transformers(
    name: str,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    rules: Rules = "auto",
    warn: Callable[[str], None] = logger.warning,
    **options: Any,
) -> Any:
    """AutoTokenizer's result for a folder or a Hub name, unless `rules` prefers the file."""
    location = locate(name, revision=revision)
    if not location.is_folder:
        raise FileError(f"There is no folder {location.name}. Give a folder or a Hub name.")
    if location.path:
        for file in (*_SETTINGS_FILES, *_VOCABULARY_FILES):
            if path := existing_path(location.path / file):
                read_bytes(path)  # for its errors: transformers' name no file

    from transformers import AutoTokenizer, PretrainedConfig
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    is_elsewhere = options.keys() & {"cache_dir", "subfolder", "token"}  # than `location` looks
    uses_cache = location.repo is not None and not is_elsewhere
    with library_failure(
        FileError,
        f"transformers cannot load a tokenizer from {location.name}",
        "Check the path or name, that its files are whole, and whether it needs "
        "--trust-remote-code.",
    ):
        # A cached repository is still loaded by its name, by which transformers may pick a class.
        is_cached = uses_cache and _is_cached_whole(location)
        where = {"revision": revision, "local_files_only": is_cached}
        if "pruned_id_map" in get_tokenizer_config(location.name, **where):
            raise ConfigError(
                f"{location.name} holds a pruned_id_map, which HuggingFaceTokenizer would ignore "
                "or apply only in part. Use --tokenizer-type PrunedTokenizer."
            )
        # Offline, or behind a mirror, transformers takes an absent config for a lost connection.
        lacks_config = uses_cache and not _has_model_config(location, is_cached=is_cached)
        loaded = AutoTokenizer.from_pretrained(
            location.name,
            config=PretrainedConfig() if lacks_config else None,
            trust_remote_code=trust_remote_code,
            **where,
            **options,
        )
        path = published_file(location, options.get("subfolder", ""), options.get("cache_dir"))
        if published := published_rules.overruling(loaded, path, rules):
            if rules == "auto":
                warn(
                    f"transformers' {type(loaded).__name__} would encode text by other rules than "
                    f"the tokenizer.json of {location.name}. Following the file. For the ids of "
                    "that class, pass --tokenizer-hf-rules transformers."
                )
            loaded = published_rules.following(published, loaded, location.name, **where, **options)
    if len(loaded) <= len(loaded.all_special_ids) + 1:  # transformers 5 makes one up from a config
        raise FileError(f"{location.name} holds no vocabulary. Copy the tokenizer's files there.")
    if uses_cache and not is_cached:
        _is_cached_whole(location, just_loaded=True)
    return loaded


def _has_model_config(location: Location, *, is_cached: bool) -> bool:
    found = location.cached("config.json") if is_cached else location.find(["config.json"])
    return isinstance(found, Path)


def published_file(location: Location, subfolder: str = "", cache_dir: Any = None) -> Path | None:
    """The tokenizer.json, if any, of a folder or repository that transformers has loaded."""
    name = str(PurePosixPath(subfolder, "tokenizer.json"))
    found = location.cached(name, cache_dir) if location.repo else location.find([name])
    return found if isinstance(found, Path) else None


def deciding_files(location: Location) -> dict[str, bytes] | None:
    """All that transformers may read of a tokenizer here, by name. None if some is not at hand."""
    try:
        if not location.is_folder:
            return {"": read_bytes(location.fetch())}
        folder = location.path or _snapshot(location)
        if folder is None:
            return None
        paths = {path for each in _DECIDING_FILES for path in folder.glob(each) if path.is_file()}
        return {str(path.relative_to(folder)): read_bytes(path) for path in paths}
    except (FileError, OSError):  # loading will say what is wrong, if anything
        return None


def reads_only_deciding_files(loaded: Any) -> bool:
    names = loaded.vocab_files_names.values()
    return all(any(fnmatch(name, pattern) for pattern in _DECIDING_FILES) for name in names)


def _snapshot(location: Location) -> Path | None:
    """The folder in which the Hub's cache keeps what it has of a repository."""
    found = map(location.cached, _ASKED_FILES)
    return next((path.parent for path in found if isinstance(path, Path)), None)


def _is_cached_whole(location: Location, *, just_loaded: bool = False) -> bool:
    """Whether the Hub's cache is known to hold all of a repository's tokenizer.

    From a part of it, transformers would build a tokenizer with other ids, and say nothing.
    """
    folder = _snapshot(location)
    if folder is None:
        return False
    # Behind some mirrors the Hub's cache never notes an absent file, so we keep our own record.
    record = cache_folder() / "whole" / hashlib.sha256(bytes(folder)).hexdigest()[:32]
    listing = "\n".join(sorted(path.name for path in folder.iterdir()))
    with suppress(OSError, FileError):
        if just_loaded:
            with write_atomically(record) as file:
                file.write(listing.encode())
        if set(record.read_text().split("\n")) <= set(listing.split("\n")):
            return True
    return all(location.cached(file) is not None for file in _ASKED_FILES)


def extra_tokens_name(loaded: Any) -> str:
    """The attribute that lists the special tokens without a role.

    Up to transformers 4 it is the first, and the second is a dict of a model's named tokens.
    """
    old_name = "additional_special_tokens"
    return old_name if hasattr(loaded, old_name) else "extra_special_tokens"


def load_exported(folder: Path) -> Any:
    """AutoTokenizer's result for a folder into which we have just written its files."""
    from transformers import AutoTokenizer, PretrainedConfig

    has_code = "auto_map" in saved_folder.huggingface_config(folder)
    # That code is ours, or runs in this process already. A model's code beside it is not to run.
    options = {"config": PretrainedConfig()} if has_code else {}
    with library_failure(ExportError, "transformers refuses this tokenizer"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=has_code, **options)


def for_training(files: Mapping[str, bytes]) -> Any:
    """`autotokenizer_files` as `AutoTokenizer` loads them, with no folder left behind."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_exported(saved_folder.write(dict(files), folder))
    loaded.name_or_path = ""
    loaded.init_kwargs |= stock_files.FOLLOW_THE_FILE  # so that it is saved again
    return loaded


def to_transformers(files: Mapping[str, bytes], **settings: Any) -> Any:
    """`huggingface_files` as a `PreTrainedTokenizerFast`. ExportError if they need other code."""
    config = tokenizer_json.standard_config(files)
    return load_definition(files["tokenizer.json"], **config | settings)


def load_definition(definition: bytes, **settings: Any) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    library = tokenizers.Tokenizer.from_buffer(definition)
    return PreTrainedTokenizerFast(tokenizer_object=library, **settings)
