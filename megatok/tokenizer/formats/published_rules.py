"""Following a published `tokenizer.json` where transformers' class has rules of its own.

transformers 5 takes only the vocabulary from that file, and splits text as the class that a config
names does. A model was trained on the file's ids.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec

from megatok.errors import FileError, library_failure
from megatok.io.files import read_bytes
from megatok.tokenizer.formats.tokenizer_json import ROLES, Definition, essentials, stages

Rules = Literal["auto", "file", "transformers"]
"""Whom to follow. `auto` is the file if it is byte-level, and else the class."""

_MODEL_OPTIONS = (
    "dropout",
    "unk_token",
    "byte_fallback",
    "ignore_merges",
    "continuing_subword_prefix",
    "end_of_word_suffix",
)
_KEPT_SETTINGS = ("padding_side", "model_input_names")


class _Splitting(msgspec.Struct):
    pre_tokenizer: Definition | None = None


def load_published(path: Path) -> Any:
    """The file as the tokenizers library reads it, without what a fine-tuning has left in it."""
    import tokenizers

    with library_failure(FileError, f"tokenizers cannot read {path}"):
        library = tokenizers.Tokenizer.from_buffer(read_bytes(path))
    library.no_padding()
    library.no_truncation()
    return library


def overruling(loaded: Any, path: Path | None, rules: Rules) -> Any:
    """The file at `path`, loaded, if it is to decide in the place of `loaded`. Else None."""
    if path is None or rules == "transformers" or not hasattr(loaded, "backend_tokenizer"):
        return None
    if rules == "file":  # also where the rules agree, since a class may round unigram scores
        return load_published(path)
    if not _is_byte_level(path):
        return None
    published = load_published(path)
    has_same_edges = loaded("").input_ids == published.encode("").ids
    is_same = has_same_edges and _rules(loaded.backend_tokenizer) == _rules(published)
    return None if is_same else published


def following(published: Any, loaded: Any, name: str, **options: Any) -> Any:
    """`loaded` again, under the plain class, which also saves and reloads by the file's rules."""
    from transformers import PreTrainedTokenizerFast

    # The class may supply special tokens that the config leaves out.
    named = {f"{role}_token": getattr(loaded, f"{role}_token") for role in ROLES}
    roles = {role: token for role, token in named.items() if token}
    kept = {setting: getattr(loaded, setting) for setting in _KEPT_SETTINGS}
    plain = PreTrainedTokenizerFast.from_pretrained(name, **roles | kept | options)
    for stage in ("normalizer", "pre_tokenizer", "model", "post_processor"):  # loading changes some
        setattr(plain.backend_tokenizer, stage, getattr(published, stage))
    return plain


def _is_byte_level(path: Path) -> bool:
    with library_failure(FileError, f"{path} is cut short, or no tokenizer.json"):
        splitter = msgspec.json.decode(read_bytes(path), type=_Splitting).pre_tokenizer
    return any(step["type"] == "ByteLevel" for step in stages(splitter))


def _rules(library: Any) -> dict[str, Any]:
    def steps(stage: Any) -> Any:
        parsed = None if stage is None else msgspec.json.decode(stage.__getstate__())
        return essentials(list(stages(parsed)))

    return {
        "normalizer": steps(library.normalizer),
        "pre_tokenizer": steps(library.pre_tokenizer),
        "model": type(library.model).__name__,
        **{option: getattr(library.model, option, None) or None for option in _MODEL_OPTIONS},
    }
