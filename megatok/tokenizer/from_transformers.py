"""Loading a tokenizer through transformers, taking it over as one of ours, and back."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from megatok.errors import ConfigError, FileError
from megatok.files import (
    cache_folder,
    existing_path,
    first_line,
    is_hub_name,
    read_bytes,
    write_atomically,
)
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.huggingface import HuggingFaceTokenizer

PROBES = ("", "Hello, world!", "  It's 1234.50\n\n\tfor x_y", "Съешь 東京 café 🦊")
_EXPORTED = ("model_max_length", "padding_side", "truncation_side", "model_input_names")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")


def load_transformers(
    location: str, *, revision: str | None = None, trust_remote_code: bool = False, **options: Any
) -> Any:
    """AutoTokenizer's result for a folder or a Hub name."""
    if (folder := existing_path(location)) and folder.is_dir():
        location = str(folder)
        for name in (*_SETTINGS_FILES, *_VOCABULARY_FILES):
            if existing_path(folder / name):
                read_bytes(folder / name)  # for its errors: transformers' name no file
    elif not is_hub_name(location):
        raise FileError(f"There is no folder {location}. Give a folder or a Hub name.")

    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    is_hub = is_hub_name(location)
    try:
        source = _whole_snapshot(location, revision) if is_hub else None
        if "pruned_id_map" in get_tokenizer_config(source or location, revision=revision):
            raise ConfigError(
                f"{location} holds a pruned_id_map, which HuggingFaceTokenizer would ignore or "
                "apply only in part. Use --tokenizer-type PrunedTokenizer."
            )
        loaded = AutoTokenizer.from_pretrained(
            source or location, revision=revision, trust_remote_code=trust_remote_code, **options
        )
    except ConfigError:
        raise
    except Exception as error:  # transformers lets the errors of every parser through
        raise FileError(
            f"transformers cannot load a tokenizer from {location}: {first_line(error)} Check the "
            "path or name, that its files are whole, and whether it needs --trust-remote-code."
        ) from error
    if len(loaded) <= len(loaded.all_special_ids) + 1:  # transformers 5 makes one up from a config
        raise FileError(f"{location} holds no vocabulary. Copy the tokenizer's files there.")
    if is_hub and source is None:
        _whole_snapshot(location, revision, just_loaded=True)
    return loaded


def _whole_snapshot(name: str, revision: str | None, *, just_loaded: bool = False) -> str | None:
    """The cached folder of a Hub repository, if it is known to hold the whole tokenizer.

    From a partial one, transformers would build a tokenizer with other ids, and say nothing.
    """
    from huggingface_hub import try_to_load_from_cache

    needed = ("tokenizer.json", "config.json", *_SETTINGS_FILES)
    # Each answer is a path, a note that the repository has no such file, or None for unknown.
    found = [try_to_load_from_cache(name, file, revision=revision) for file in needed]
    folder = next((Path(path).parent for path in found if isinstance(path, str)), None)
    if folder is None:
        return None
    # Behind some mirrors the Hub's cache never notes an absent file, so we keep our own record.
    record = cache_folder() / "whole" / hashlib.sha256(bytes(folder)).hexdigest()[:32]
    listing = "\n".join(sorted(path.name for path in folder.iterdir()))
    with suppress(OSError, FileError):
        if just_loaded:
            with write_atomically(record) as file:
                file.write(listing.encode())
        if set(record.read_text().split("\n")) <= set(listing.split("\n")):
            return str(folder)
    return None if None in found else str(folder)


def adopt(
    loaded: Any,
    *,
    borrow_roles: bool = False,
    parse_special: bool | None = None,
    add_special_tokens: bool = True,
) -> Tokenizer:
    """One of our tokenizers with the ids of a transformers tokenizer, which is left unchanged."""
    roles = {role: getattr(loaded, f"{role}_token_id") for role in tokenizer_json.ROLES}
    if borrow_roles:
        roles = with_borrowed_roles(roles)
    extra = getattr(loaded, extra_tokens_name(loaded)) or ()
    roles |= {"eod": roles["eos"], "additional": loaded.convert_tokens_to_ids(list(extra))}
    if parse_special is None:
        parse_special = not loaded.split_special_tokens

    tokenizer = _as_definition(loaded, roles, parse_special, add_special_tokens)
    if tokenizer is None:
        from megatok.tokenizer.foreign import ForeignTokenizer

        tokenizer = ForeignTokenizer(
            loaded, roles=roles, parse_special=parse_special, add_special_tokens=add_special_tokens
        )
    template = loaded.chat_template
    tokenizer.context.chat_template = (
        template.get("default") if isinstance(template, dict) else template
    )
    return tokenizer


def extra_tokens_name(loaded: Any) -> str:
    """The attribute that lists the special tokens without a role.

    Up to transformers 4 it is the first, and the second is a dict of a model's named tokens.
    """
    old_name = "additional_special_tokens"
    return old_name if hasattr(loaded, old_name) else "extra_special_tokens"


def to_transformers(tokenizer: Tokenizer, **settings: Any) -> Any:
    """`tokenizer` as a `PreTrainedTokenizerFast`. None if no plain `tokenizer.json` can hold it."""
    files = tokenizer.huggingface_files()
    config = tokenizer_json.standard_config(files)
    return config and load_definition(files["tokenizer.json"], **config | settings)


def load_definition(definition: bytes, **settings: Any) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    library = tokenizers.Tokenizer.from_buffer(definition)
    return PreTrainedTokenizerFast(tokenizer_object=library, **settings)


def with_borrowed_roles(roles: dict[str, Any]) -> dict[str, Any]:
    """eos and sep stand in for each other where one is missing, and so do bos and cls."""
    stand_ins = {"eos": "sep", "sep": "eos", "bos": "cls", "cls": "bos"}
    missing = (role for role in stand_ins if roles.get(role) is None)
    return roles | {role: roles.get(stand_ins[role]) for role in missing}


def _as_definition(
    loaded: Any, roles: dict[str, Any], parse_special: bool, add_special_tokens: bool
) -> Tokenizer | None:
    """None unless the tokenizers library alone gives the ids that `loaded` gives."""
    if not hasattr(loaded, "backend_tokenizer"):
        return None
    if not type(loaded).__module__.startswith("transformers."):  # its code may do anything
        return None
    definition = msgspec.json.decode(loaded.backend_tokenizer.to_str())
    definition |= {"truncation": None, "padding": None}
    if not add_special_tokens:
        definition["post_processor"] = None
    tokenizer = HuggingFaceTokenizer(
        definition=tokenizer_json.encode(definition),
        roles=roles,
        parse_special=parse_special,
        config={name: getattr(loaded, name) for name in _EXPORTED},
    )
    expected = [loaded(text, add_special_tokens=add_special_tokens).input_ids for text in PROBES]
    return tokenizer if tokenizer.tokenize_batch(PROBES) == expected else None
