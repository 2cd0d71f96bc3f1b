"""The builder of PrunedTokenizer."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec

from megatok.builders.build import build_base
from megatok.builders.config import TokenizerConfig
from megatok.builders.huggingface import adopt_as_configured
from megatok.errors import ConfigError, FileError
from megatok.files import existing_path, fetch, first_line, read_text
from megatok.tokenizer import saved
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.pruned import export as pruned_export
from megatok.tokenizer.pruned import id_map
from megatok.tokenizer.pruned.id_map import IdMap
from megatok.tokenizer.pruned.tokenizer import PrunedTokenizer

_NO_MAP = (
    "Give a JSON file as pruned_id_map (--pruned-id-map), or as tokenizer_model a folder whose "
    "tokenizer_config.json holds a pruned_id_map."
)


class _Exported(msgspec.Struct):
    """The tokenizer.json that `MappedTokenizer` reads and writes."""

    old_to_new: list[int]
    base: dict[str, Any]
    base_model: str


def build(config: TokenizerConfig) -> Tokenizer:
    if config.pruned_id_map is None:
        base, old_to_new = _load_with_its_map(config)
    else:
        path = fetch(config.pruned_id_map, names=[id_map.FILE_NAME])
        old_to_new = id_map.from_file(read_text(path).encode(), source=str(path))
        base = build_base(config)
    return PrunedTokenizer(base, old_to_new, unmapped=config.pruned_unmapped)


def _load_with_its_map(config: TokenizerConfig) -> tuple[Tokenizer, IdMap]:
    """The base and the map in a Hugging Face folder. The code in that folder is never run."""
    location, revision = config.tokenizer_model, config.tokenizer_revision
    if location is None or config.base_tokenizer_type not in (None, "HuggingFaceTokenizer"):
        raise ConfigError(f"PrunedTokenizer needs an id map. {_NO_MAP}")
    path = fetch(location, names=["tokenizer_config.json"], revision=revision)
    try:
        settings = msgspec.json.decode(read_text(path), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is damaged: {first_line(error)} Copy it again.") from error
    if "pruned_id_map" in settings:
        old_to_new, exported = settings["pruned_id_map"], None
    elif settings.get("tokenizer_class") == "MappedTokenizer":
        path = fetch(location, names=["tokenizer.json"], revision=revision)
        exported = saved.parse_versioned(
            read_text(path).encode(), _Exported, newest=pruned_export.FORMAT, source=str(path)
        )
        old_to_new = exported.old_to_new
    else:
        raise ConfigError(f"{location} holds no id map. {_NO_MAP}")
    return adopt_as_configured(_load_unmapped(location, revision, exported), config), old_to_new


def _load_unmapped(location: str, revision: str | None, exported: _Exported | None) -> Any:
    from transformers import PreTrainedTokenizerFast

    from megatok.tokenizer.pruned.mapped_tokenizer import base_definition

    options = {"revision": revision}
    try:
        with tempfile.TemporaryDirectory() as folder:
            if exported:
                path = Path(folder, "tokenizer.json")
                path.write_text(base_definition(msgspec.structs.asdict(exported)), encoding="utf-8")
                options["tokenizer_file"] = str(path)
            return PreTrainedTokenizerFast.from_pretrained(
                existing_path(location) or location, **options
            )
    except Exception as error:  # transformers lets the errors of every parser through
        raise FileError(
            f"Cannot load the unpruned tokenizer in {location}: {first_line(error)} Check that "
            "its files are whole."
        ) from error
