"""Saved files with which a server gives a model the prompts and stops that it was trained on."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from megatok.io.files import existing_path, read_json, write_atomically
from megatok.tokenizer.templates.renderers import FIXED_DATE

_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_SET_EOS = re.compile(r"^\{% set eos_token = .* %\}\n", re.MULTILINE)
GENERATION_CONFIG = "generation_config.json"


def served_template(template: str, *, eos: str | None, system_message: str | None) -> str:
    """`template` with what megatok supplies from outside written into it.

    `eos` is the token that it means by `eos_token`, if the saved folder names another.
    """
    template = with_fixed_date(template)
    if eos and "eos_token" in template:
        template = f"{{% set eos_token = {eos!r} %}}\n{template}"
    if system_message is not None:
        first = {"role": "system", "content": system_message}
        rest = "messages[1:] if messages[0].role == 'system' else messages"
        template = f"{{% set messages = [{first!r}] + ({rest}) %}}\n{template}"
    return template


def with_fixed_date(templates: Any) -> Any:
    """A template, or several by name, with the date that preprocessing gives them."""
    if isinstance(templates, Mapping):
        return {name: with_fixed_date(each) for name, each in templates.items()}
    today = datetime.fromisoformat(FIXED_DATE["today"])
    return _DATE.sub(lambda found: repr(today.strftime(found[2])), templates)


def template_digest(templates: str | Mapping[str, str]) -> str:
    """The same for a template and its served form, however its lines end. Manifests store it."""
    named = {"default": templates} if isinstance(templates, str) else templates
    plain = {
        name: _SET_EOS.sub("", each.replace("\r\n", "\n")).removesuffix("\n")
        for name, each in with_fixed_date(named).items()
    }
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def add_stop_ids(folder: Path, stop_ids: Sequence[int]) -> None:
    """Have `generate` stop on them, if a model or a PEFT adapter lies in `folder`."""
    if not stop_ids:
        return
    if path := existing_path(folder / GENERATION_CONFIG):
        settings = read_json(path, dict[str, Any])
    elif path := existing_path(folder / "config.json"):
        settings = _token_ids(read_json(path, dict[str, Any]))
    elif existing_path(folder / "adapter_config.json"):
        settings = {}
    else:
        return
    settings["eos_token_id"] = with_stops_first(stop_ids, settings.get("eos_token_id"))
    with write_atomically(folder / GENERATION_CONFIG) as file:
        file.write(json.dumps(settings, indent=2).encode() + b"\n")


def saved_stop_ids(folder: Path) -> list[int]:
    path = existing_path(folder / GENERATION_CONFIG)
    return with_stops_first([], read_json(path, dict[str, Any]).get("eos_token_id")) if path else []


def teach_stops(model: Any, stop_ids: Sequence[int]) -> None:
    """Have the model itself name the ends that it is trained on, however it is saved."""
    if stop_ids and (settings := getattr(model, "generation_config", None)):
        settings.eos_token_id = with_stops_first(stop_ids, settings.eos_token_id)


def with_stops_first(stop_ids: Sequence[int], known: int | list[int] | None) -> list[int]:
    """A model's `eos_token_id`, which was `known`."""
    stops = [*stop_ids, *(known if isinstance(known, list) else [known])]
    return [each for each in dict.fromkeys(stops) if each is not None]


def saving_stop_ids(theirs: Any, stop_ids: Sequence[int]) -> Any:
    """Have a transformers tokenizer add them where it is saved, as `Trainer` does after the model.

    A subclass would not do: its name would be saved, for `AutoTokenizer` to look up.
    """
    theirs.save_pretrained = partial(_save_with_stop_ids, theirs, stop_ids)
    return theirs


def _save_with_stop_ids(
    theirs: Any,
    stop_ids: Sequence[int],
    save_directory: str | os.PathLike[str],
    *arguments: Any,
    **options: Any,
) -> Any:
    written = type(theirs).save_pretrained(theirs, save_directory, *arguments, **options)
    add_stop_ids(Path(save_directory), stop_ids)
    return written


def _token_ids(model_config: Mapping[str, Any]) -> dict[str, Any]:
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: model_config[name] for name in names if name in model_config}
