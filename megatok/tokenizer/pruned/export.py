"""A `PrunedTokenizer` for Hugging Face: a standard file if one can say it, else a small class."""

from collections.abc import Sequence
from importlib import resources

import msgspec

from megatok.errors import ExportError
from megatok.tokenizer import extension
from megatok.tokenizer.base import Wrapper
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.huggingface import HuggingFaceTokenizer
from megatok.tokenizer.pruned.renumbering import inserted_ids, renumbered

FORMAT = 1
_MODULE = "mapped_tokenizer"
# The tokenizers library refuses a version that it does not know, and quotes it in its error.
_NEEDS_ITS_CLASS = "this tokenizer maps its ids: load it with trust_remote_code=True, or in megatok"


def exported_files(
    tokenizer: Wrapper, old_to_new: Sequence[int], representatives: Sequence[int], *, resplits: bool
) -> dict[str, bytes]:
    """`resplits` says that some of the base's tokens become several, which no file can say."""
    if resplits:
        raise ExportError("It splits some of its base's tokens again, which no file can say.")
    definition, settings = tokenizer_json.standard_form(tokenizer.base.huggingface_files())
    settings.pop(extension.CONFIG_KEY, None)  # its ids move
    if standard := _standard_definition(tokenizer, old_to_new, representatives, definition):
        return tokenizer_json.folder_files(tokenizer, standard, settings)
    parts = msgspec.json.decode(tokenizer_json.encode(definition), type=dict[str, msgspec.Raw])
    model = bytes(parts.pop("model")).decode()
    wrapped = {
        "version": _NEEDS_ITS_CLASS,
        "added_tokens": [],
        "format": FORMAT,
        "old_to_new": old_to_new,
        "representatives": representatives,
        "base": parts,
        "base_model": model,  # as text, so that no parser rounds a unigram score
    }
    settings |= {
        "tokenizer_class": "MappedTokenizer",
        "auto_map": {"AutoTokenizer": [f"{_MODULE}.MappedTokenizer"] * 2},
    }
    files = tokenizer_json.folder_files(tokenizer, msgspec.json.encode(wrapped), settings)
    source = resources.files(__package__).joinpath(f"{_MODULE}.py").read_bytes()
    return {f"{_MODULE}.py": source} | files


def _standard_definition(
    tokenizer: Wrapper,
    old_to_new: Sequence[int],
    representatives: Sequence[int],
    definition: Definition,
) -> bytes | None:
    """The base's definition with the new ids, if that encodes every text as `tokenizer` does."""
    new_ids = {old: new for new, old in enumerate(representatives)}
    dropped = tokenizer.base.inv_vocab.keys() - new_ids.keys()
    # Only a model of whole words gives its unknown token for just the tokens that it lost.
    fixed = inserted_ids(definition).union(token["id"] for token in definition["added_tokens"])
    if dropped and (
        definition["model"].get("type") != "WordLevel"
        or not dropped.isdisjoint(fixed)
        or {old_to_new[old] for old in dropped} != {tokenizer.unk}
    ):
        return None
    standard = tokenizer_json.encode(renumbered(definition, new_ids))
    # The library gives added tokens that its model lacks the next ids, whatever the file says.
    loaded = HuggingFaceTokenizer(definition=standard, roles={})
    added = {token["content"]: new_ids[token["id"]] for token in definition["added_tokens"]}
    return standard if loaded.markers == added else None
