"""Loading a Hugging Face model with the head that it was saved with, and saving it whole."""

import logging
import shutil
from pathlib import Path
from typing import Any

from megatok.errors import FileError, library_failure
from megatok.io.locations import locate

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
    if not locate(location).is_folder:
        raise FileError(f"There is no folder {location}. Give a model's folder or Hub name.")

    import transformers

    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    with library_failure(
        FileError,
        f"transformers cannot load a model from {location}",
        "Check the name, that it has safetensors weights, and whether it needs "
        "--trust-remote-code.",
    ):
        config = transformers.AutoConfig.from_pretrained(location, **options)
        name = (config.architectures or ["AutoModel"])[0]
        for auto_class, target in getattr(config, "auto_map", {}).items():
            if trust_remote_code and target.endswith(f".{name}"):
                name = auto_class
        model, report = getattr(transformers, name).from_pretrained(
            location, use_safetensors=True, dtype="auto", output_loading_info=True, **options
        )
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
    # With config.json, since the Hub's library warns if nothing matches.
    origin = locate(source, revision=revision).fetch_folder(["config.json", *_COMPANIONS])
    with library_failure(FileError, f"Cannot save the model in {folder}"):
        model.save_pretrained(folder)
        for path in (path for pattern in _COMPANIONS for path in origin.glob(pattern)):
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
