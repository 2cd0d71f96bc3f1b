"""The builder of PrunedTokenizer."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from megatok.builders.config import TokenizerConfig
from megatok.builders.huggingface import conversion_of
from megatok.errors import ConfigError, FileError, library_failure
from megatok.io.files import read_json, read_text
from megatok.io.locations import Location, locate
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.loading import adopt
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


def build(config: TokenizerConfig, build_base: Callable[[], Tokenizer]) -> Tokenizer:
    if config.pruned_id_map is None:
        base, old_to_new = _load_with_its_map(config)
    else:
        path = locate(config.pruned_id_map).fetch([id_map.FILE_NAME])
        old_to_new = id_map.from_file(read_text(path).encode(), source=str(path))
        base = build_base()
    return PrunedTokenizer(base, old_to_new, unmapped=config.pruned_unmapped)


def _load_with_its_map(config: TokenizerConfig) -> tuple[Tokenizer, IdMap]:
    """The base and the map in a Hugging Face folder. The code in that folder is never run."""
    is_huggingface = config.base_tokenizer_type in (None, "HuggingFaceTokenizer")
    if config.tokenizer_model is None or not is_huggingface:
        raise ConfigError(f"PrunedTokenizer needs an id map. {_NO_MAP}")
    location = config.location("tokenizer_model")
    settings = read_json(location.fetch(["tokenizer_config.json"]), dict[str, Any])
    if "pruned_id_map" in settings:
        old_to_new, exported = settings["pruned_id_map"], None
    elif settings.get("tokenizer_class") == "MappedTokenizer":
        path = location.fetch(["tokenizer.json"])
        exported = read_json(path, _Exported, newest=pruned_export.FORMAT)
        old_to_new = exported.old_to_new
    else:
        raise ConfigError(f"{location.name} holds no id map. {_NO_MAP}")
    return adopt(_load_unmapped(location, exported), conversion_of(config)), old_to_new


def _load_unmapped(location: Location, exported: _Exported | None) -> Any:
    from transformers import PreTrainedTokenizerFast

    from megatok.tokenizer.pruned.mapped_tokenizer import base_definition

    options = {"revision": location.revision}
    problem = f"Cannot load the unpruned tokenizer in {location.name}"
    with (
        library_failure(FileError, problem, "Check that its files are whole."),
        tempfile.TemporaryDirectory() as folder,
    ):
        if exported:
            path = Path(folder, "tokenizer.json")
            path.write_text(base_definition(msgspec.structs.asdict(exported)), encoding="utf-8")
            options["tokenizer_file"] = str(path)
        return PreTrainedTokenizerFast.from_pretrained(location.name, **options)
