"""Our tokenizer for a saved folder, or for another library's tokenizer."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from megatok.errors import ConfigError, FileError, library_failure
from megatok.io.files import naming, read_bytes, read_text
from megatok.io.locations import Location, locate
from megatok.tokenizer import extension
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.cache import Entry, installed_version
from megatok.tokenizer.foreign import PROBES, ForeignTokenizer, OpaqueTokenizer
from megatok.tokenizer.formats import saved_folder, tokenizer_json
from megatok.tokenizer.formats.published_rules import Rules
from megatok.tokenizer.formats.saved_folder import INDEX
from megatok.tokenizer.formats.transformers_folder import (
    deciding_files,
    extra_tokens_name,
    load_definition,
    load_transformers,
    reads_only_deciding_files,
)
from megatok.tokenizer.huggingface import HuggingFaceTokenizer

logger = logging.getLogger("megatok")

_DECIDING_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "tiktoken", "mistral_common")
_EXPORTED = ("model_max_length", "padding_side", "truncation_side", "model_input_names")


class Conversion(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `load_transformers`, and then those of `adopt`."""

    rules: Rules = "auto"
    use_fast: bool = True
    trust_remote_code: bool = False
    borrow_roles: bool = False
    parse_special: bool | None = None
    add_special_tokens: bool = True


class _Converted(msgspec.Struct):
    files: dict[str, bytes]
    warnings: list[str]


def as_tokenizer(given: Any) -> Tokenizer:
    """One of our tokenizers for a folder, a Hub name or any object, which is left unchanged."""
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        folder = saved_folder.find(os.fspath(given))
        return load_saved(folder) if folder else convert(locate(given), Conversion())
    if hasattr(given, "split_special_tokens"):  # every transformers tokenizer has it
        return adopt(given, Conversion())
    if all(hasattr(given, name) for name in ("encode", "decode", "__len__")):
        return OpaqueTokenizer(given)
    raise ConfigError(
        f"Expected a tokenizer, but found {given!r:.60}. Give one of megatok's or transformers', "
        "its folder or Hub name, or an object with encode, decode and a length."
    )


def load_saved(folder: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Tokenizer:
    return from_files(
        lambda name: read_bytes(Path(folder, name)),
        source=str(folder),
        trust_remote_code=trust_remote_code,
    )


def from_files(
    read: Callable[[str], bytes], *, source: str, trust_remote_code: bool = False
) -> Tokenizer:
    """The tokenizer whose files `read` gives by name. `source` names them in errors."""
    index, files = saved_folder.read(read, source=source)
    # The settings are constructor arguments, and may be anything.
    with library_failure(
        FileError, f"{source}/{INDEX} does not describe a tokenizer", "Save it again."
    ):
        tokenizer = Tokenizer.restored(index.tokenizer, files, trust_remote_code=trust_remote_code)
        found = tokenizer.fingerprint
    if found != index.fingerprint:
        raise FileError(
            f"{source} was saved with fingerprint {index.fingerprint} but loads as {found}. "
            f"If {INDEX} was edited, undo that or save the tokenizer again."
        )
    tokenizer.note(megatron_compat=index.megatron_compat)
    return tokenizer


def convert(
    location: Location, options: Conversion, *, warn: Callable[[str], None] = logger.warning
) -> Tokenizer:
    """Our tokenizer for Hugging Face's folder, repository or lone tokenizer.json.

    The result is cached, since importing transformers takes seconds.
    """
    before = _conversion_entry(location, options)
    if stored := before and before.read():
        tokenizer = from_files(stored.files.__getitem__, source=location.name)
        tokenizer.note(tokenizer_type=None)
        warnings = stored.warnings
    else:
        warnings = []
        loaded = _load(location, options, warn=warnings.append)
        tokenizer = adopt(loaded, options)
        after = _conversion_entry(location, options)
        # A repository has been downloaded meanwhile, but local files must not have changed.
        is_settled = after and (location.repo or (before and before.path == after.path))
        is_plain = isinstance(tokenizer, HuggingFaceTokenizer) and reads_only_deciding_files(loaded)
        if after and is_settled and is_plain:
            after.write(_Converted(tokenizer.to_files(), warnings))
    for warning in warnings:
        warn(warning)
    return tokenizer


def _conversion_entry(location: Location, options: Conversion) -> Entry[_Converted] | None:
    files = deciding_files(location)
    if files is None:
        return None
    versions = list(map(installed_version, _DECIDING_LIBRARIES))
    # transformers picks some classes by the name.
    return Entry("conversion", _Converted, os.fsencode(location.name), files, options, versions)


def _load(location: Location, options: Conversion, *, warn: Callable[[str], None]) -> Any:
    if location.is_folder:
        return load_transformers(
            location.name,
            revision=location.revision,
            trust_remote_code=options.trust_remote_code,
            rules=options.rules,
            warn=warn,
            use_fast=options.use_fast,
        )
    path = location.fetch()
    definition = read_text(path).encode()
    with naming(path):
        HuggingFaceTokenizer(definition=definition, roles={})  # for its errors
    return load_definition(definition)


def adopt(loaded: Any, options: Conversion) -> Tokenizer:
    """One of our tokenizers with the ids of a transformers tokenizer, which is left unchanged."""
    roles = {role: getattr(loaded, f"{role}_token_id") for role in tokenizer_json.ROLES}
    if options.borrow_roles:
        roles = with_borrowed_roles(roles)
    extra = getattr(loaded, extra_tokens_name(loaded)) or ()
    roles |= {"eod": roles["eos"], "additional": loaded.convert_tokens_to_ids(list(extra))}
    parse_special, add_special_tokens = options.parse_special, options.add_special_tokens
    if parse_special is None:
        parse_special = not loaded.split_special_tokens

    tokenizer = _as_definition(loaded, roles, parse_special, add_special_tokens)
    if tokenizer is None:
        tokenizer = ForeignTokenizer(
            loaded, roles=roles, parse_special=parse_special, add_special_tokens=add_special_tokens
        )
    templates = loaded.chat_template
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    tokenizer.note(chat_template=named.pop("default", None), named_templates=named or None)
    return tokenizer


def with_borrowed_roles(roles: dict[str, Any]) -> dict[str, Any]:
    """A missing eos or sep is the other's token, and so is a missing bos or cls."""
    partners = {"eos": "sep", "sep": "eos", "bos": "cls", "cls": "bos"}
    missing = (role for role in partners if roles.get(role) is None)
    return roles | {role: roles.get(partners[role]) for role in missing}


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
    config = {name: getattr(loaded, name) for name in _EXPORTED}
    if extension.CONFIG_KEY in loaded.init_kwargs:
        config[extension.CONFIG_KEY] = loaded.init_kwargs[extension.CONFIG_KEY]
    tokenizer = HuggingFaceTokenizer(
        definition=tokenizer_json.encode(tokenizer_json.mended(definition)),
        roles=roles,
        parse_special=parse_special,
        config=config,
    )
    expected = [loaded(text, add_special_tokens=add_special_tokens).input_ids for text in PROBES]
    return tokenizer if tokenizer.tokenize_batch(PROBES) == expected else None
