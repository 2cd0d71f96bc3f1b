"""Loading a Hugging Face model with the head that it was saved with, and saving it whole."""

import logging
import shutil
from pathlib import Path
from typing import Any

from megatok.errors import FileError
from megatok.files import existing_path, first_line, is_hub_name

logger = logging.getLogger("megatok")

# sentence-transformers keeps its pooling and projections here. Without them it assumes a mean.
_COMPANIONS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/*.json",
    "[0-9]_*/*.safetensors",
)


def load_model(location: str, *, revision: str | None, trust_remote_code: bool) -> Any:
    """The model in a folder or Hub repository, in its own dtype, from safetensors files."""
    if not existing_path(location) and not is_hub_name(location):
        raise FileError(f"There is no folder {location}. Give a model's folder or Hub name.")

    import transformers

    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(location, **options)
        name = (config.architectures or ["AutoModel"])[0]
        for auto_class, target in getattr(config, "auto_map", {}).items():
            if trust_remote_code and target.endswith(f".{name}"):
                name = auto_class
        model, report = getattr(transformers, name).from_pretrained(
            location, use_safetensors=True, dtype="auto", output_loading_info=True, **options
        )
    except Exception as error:  # transformers lets the errors of every parser through
        raise FileError(
            f"transformers cannot load a model from {location}: {first_line(error)} Check the "
            "name, that it has safetensors weights, and whether it needs --trust-remote-code."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise FileError(
            f"{location} lacks weights of a {name}, such as {missing[0]}, and random ones would be "
            "saved in their place. Correct 'architectures' in its config.json."
        )
    if unused := sorted(report["unexpected_keys"]):
        logger.warning("A %s has no use for %s: left out.", name, ", ".join(unused))
    return model


def save_model(model: Any, folder: Path, *, source: str, revision: str | None) -> None:
    """Write `model` into `folder`, with the files of `source` that belong to its other layers."""
    from huggingface_hub import snapshot_download

    try:
        if is_hub_name(source):
            patterns = ["config.json", *_COMPANIONS]  # it warns if nothing matches
            source = snapshot_download(source, revision=revision, allow_patterns=patterns)
        model.save_pretrained(folder)
        for path in (path for pattern in _COMPANIONS for path in Path(source).glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    except Exception as error:  # safetensors and the Hub have errors of their own
        raise FileError(f"Cannot save the model in {folder}: {first_line(error)}") from error
