"""New and trained rows inside PEFT's own two files, so that stock PEFT loads them.

Where it can, an adapter lists them as PEFT's trainable tokens. Otherwise it holds whole tables.
Stock PEFT grows a base to the size of the tokenizer in the adapter's folder, and never pads it.

It draws those rows at random, and they show wherever the trainable tokens are off: under
`disable_adapter()`, and in the reference of TRL's trainers. No file can set a part of a table, so
unless an adapter is to be compact, it also holds the whole table that lies below its tokens.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from megatok.errors import import_extra
from megatok.model.adapters.switching import adapter_rows
from megatok.model.origin import added_ids, unpadded_size
from megatok.model.tables import (
    USUAL_TABLES,
    Model,
    Table,
    find_tables,
    peft_model_in,
    transformers_model_in,
)
from megatok.model.trainable_rows import read_rows

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ROWS = "trainable_tokens_delta"  # despite the name, the rows themselves
_BELOW_ROWS = "base_layer.weight"
_IN_LORA = "token_adapter"


def folder_of(adapter_name: str, save_directory: Path) -> Path:
    """Where PEFT's `save_pretrained` puts an adapter."""
    return save_directory if adapter_name == "default" else save_directory / adapter_name


def adapter_with_rows(
    model: Model, ids: list[int], saved_in: Path, *, compact: bool
) -> dict[str, bytes]:
    """The two files that PEFT has written into `saved_in`, with the rows of `ids` added."""
    peft_model, tables = peft_model_in(model), find_tables(model)
    config = json.loads((saved_in / CONFIG).read_bytes())
    tensors = safetensors.torch.load((saved_in / WEIGHTS).read_bytes())
    keys = _paths(peft_model)
    holds_whole_table = any(
        f"{keys[holder]}.weight" in tensors for table in tables for holder in table.holders
    )
    has_free_option = config.get("trainable_token_indices", "absent") is None
    as_tokens = _token_tables(model) if has_free_option and not holds_whole_table else {}
    if as_tokens:
        config["trainable_token_indices"] = dict.fromkeys(as_tokens, ids)
    for table in tables:
        names = [f"{keys[holder]}.{table.attribute}" for holder in table.holders]
        if table in as_tokens.values():
            path = f"{keys[_token_layer(model, table)]}.{_IN_LORA}"
            tensors |= _as_tokens(model, table, ids, path, compact=compact)
        elif not any(name in tensors or ".modules_to_save." in name for name in names):
            tensors[names[0]] = table.values.detach().cpu()
    return _files(config, tensors)


def adapter_of_rows(model: Model, ids: list[int], *, compact: bool) -> dict[str, bytes]:
    """For a model without PEFT: an adapter of trainable tokens alone, if there can be one."""
    inner = transformers_model_in(model)
    if inner is None or not (as_tokens := _token_tables(model)):
        return {}
    config = {
        "peft_type": "TRAINABLE_TOKENS",
        "base_model_name_or_path": inner.name_or_path or None,
        "auto_mapping": {
            "base_model_class": type(inner).__name__,
            "parent_library": type(inner).__module__,
        },
        "inference_mode": True,
        "target_modules": list(as_tokens),
        "token_indices": ids,
    }
    paths = _paths(inner)
    tensors: dict[str, Tensor] = {}
    for table in find_tables(model):
        for path in (f"base_model.model.{paths[holder]}".rstrip(".") for holder in table.holders):
            if table in as_tokens.values():
                is_first = path.endswith(paths[_token_layer(model, table)])  # the rest are tied
                tensors |= _as_tokens(model, table, ids, path, compact=compact or not is_first)
            else:
                tensors[f"{path}.{table.attribute}"] = table.values.detach().to("cpu", copy=True)
    return _files(config, tensors)


def layers_are_plain(model: Model) -> bool:
    """Whether PEFT has wrapped neither the embedding nor the head of a transformers model."""
    inner = transformers_model_in(model)
    layers = {inner.get_input_embeddings(), inner.get_output_embeddings()} - {None}
    return layers <= {holder for table in find_tables(model) for holder in table.holders}


def has_trainable_tokens(model: nn.Module) -> bool:
    """Whether PEFT itself trains some rows. It then computes the table with each use."""
    return any(_ROWS in module._modules for module in model.modules())


def base_tables(model: Model) -> list[Table]:
    """The tables that the base model has too. PEFT's `modules_to_save` unties a tied head."""
    inner, tables = transformers_model_in(model), find_tables(model)
    was_tied = inner is not None and getattr(inner.config, "tie_word_embeddings", False)
    if was_tied and not layers_are_plain(model):
        return [table for table in tables if table.name != "head"]
    return tables


def config_without_rows(model: Model, folder: str) -> Any:
    """The adapter's config, less what `adapter_with_rows` has added. The tables then stay plain."""
    config = import_extra("peft", extra="lora").PeftConfig.from_pretrained(folder)
    listed = getattr(config, "trainable_token_indices", None)
    if isinstance(listed, dict) and listed.keys() <= _token_tables(model).keys():
        config.trainable_token_indices = None
    return config


@contextmanager
def rows_passed_over(model: Model) -> Iterator[None]:
    """A block in which PEFT loads an adapter, but not its copy of the rows."""
    layers = _token_tables(model)

    def pass_over(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any) -> None:
        for name in layers:
            for part in (_ROWS, _BELOW_ROWS):
                state_dict.pop(f"{prefix}{name}.{_IN_LORA}.{part}", None)

    with _before_loading(model, pass_over):
        yield


@contextmanager
def whole_tables_cut_to_size(model: Model) -> Iterator[list[str]]:
    """A block in which PEFT loads an adapter whose tables may be padded. It lists those found."""
    paths = _paths(transformers_model_in(model))
    sizes = {
        f"{paths[holder]}.{table.attribute}": table.size
        for table in find_tables(model)
        for holder in table.holders
    }
    found: list[str] = []

    def cut(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any) -> None:
        found.extend(name for name in sizes if prefix + name in state_dict)
        for name in found:
            state_dict[prefix + name] = state_dict[prefix + name][: sizes[name]]

    with _before_loading(model, cut):
        yield found


def tables_below_tokens_padded(model: nn.Module) -> Any:
    """A block in which PEFT loads trainable tokens into a model that has kept its padding."""

    def pad(inner: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name, own in inner.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            if name.endswith(_BELOW_ROWS) and (saved := state_dict.get(name)) is not None:
                state_dict[name] = torch.cat([saved.to(own), own.data[len(saved) :]])

    return _before_loading(model, pad)


def _before_loading(model: Model, hook: Any) -> Any:
    inner = transformers_model_in(model)
    return nullcontext() if inner is None else inner.register_load_state_dict_pre_hook(hook)


def _token_tables(model: Model) -> dict[str, Table]:
    """The tables for which trainable tokens can stand, by the names of their layers."""
    inner, tables = transformers_model_in(model), find_tables(model)
    if inner is None or not layers_are_plain(model):
        return {}
    head = inner.get_output_embeddings()
    if any(head in table.holders and table.attribute != "weight" for table in tables):
        return {}  # PEFT's wrapper knows nothing of a row's bias or scale
    layers, paths = [(_token_layer(model, table), table) for table in tables], _paths(inner)
    return {
        paths[layer]: table
        for layer, table in layers
        if table.name in USUAL_TABLES or isinstance(layer, nn.Embedding)
    }


def _token_layer(model: Model, table: Table) -> Any:
    inner = transformers_model_in(model)
    if table.name not in USUAL_TABLES:
        return inner.get_submodule(table.name.rpartition(".")[0])
    return inner.get_output_embeddings() if table.name == "head" else inner.get_input_embeddings()


def _paths(root: nn.Module) -> dict[nn.Module, str]:
    return {module: path for path, module in root.named_modules()}


def _as_tokens(
    model: Model, table: Table, ids: list[int], path: str, *, compact: bool
) -> dict[str, Tensor]:
    """The tensors of PEFT's layer for trainable tokens, which is at `path`."""
    tensors = {f"{path}.{_ROWS}": read_rows(table, torch.tensor(ids)).cpu()}
    if not compact and (new := added_ids(model)):
        size = max(unpadded_size(model), ids[-1] + 1)
        below = tensors[f"{path}.{_BELOW_ROWS}"] = table.rows[:size].to("cpu", copy=True)
        old = torch.tensor([each for each in ids if each not in new], dtype=torch.int64)
        if (peft_model := peft_model_in(model)) is not None:
            below[old] = adapter_rows(peft_model).of_base(table, old).to(below)
    return tensors


def _files(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, bytes]:
    return {
        CONFIG: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n",
        WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
    }
