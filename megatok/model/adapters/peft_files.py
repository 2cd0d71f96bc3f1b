"""New and trained rows inside PEFT's own two files, so that stock PEFT loads them.

Where it can, an adapter lists them as PEFT's trainable tokens. Otherwise it holds whole tables.
Stock PEFT grows a base to the size of the tokenizer in the adapter's folder, and never pads it.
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
_ROWS_IN_LORA = f"token_adapter.{_ROWS}"


def folder_of(adapter_name: str, save_directory: Path) -> Path:
    """Where PEFT's `save_pretrained` puts an adapter."""
    return save_directory if adapter_name == "default" else save_directory / adapter_name


def adapter_with_rows(model: Model, ids: list[int], saved_in: Path) -> dict[str, bytes]:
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
            tensors[f"{keys[_token_layer(model, table)]}.{_ROWS_IN_LORA}"] = _rows(table, ids)
        elif not any(name in tensors or ".modules_to_save." in name for name in names):
            tensors[names[0]] = table.values.detach().cpu()
    return _files(config, tensors)


def adapter_of_rows(model: Model, ids: list[int]) -> dict[str, bytes]:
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
    tensors = {}
    for table in find_tables(model):
        for path in (f"base_model.model.{paths[holder]}".rstrip(".") for holder in table.holders):
            if table in as_tokens.values():
                tensors[f"{path}.{_ROWS}"] = _rows(table, ids)
            else:
                tensors[f"{path}.{table.attribute}"] = table.values.detach().to("cpu", copy=True)
    return _files(config, tensors)


def layers_are_plain(model: Model) -> bool:
    """Whether PEFT has wrapped neither the embedding nor the head of a transformers model."""
    inner = transformers_model_in(model)
    layers = {inner.get_input_embeddings(), inner.get_output_embeddings()} - {None}
    return layers <= {holder for table in find_tables(model) for holder in table.holders}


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
            state_dict.pop(f"{prefix}{name}.{_ROWS_IN_LORA}", None)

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


def _rows(table: Table, ids: list[int]) -> Tensor:
    return read_rows(table, torch.tensor(ids)).cpu()


def _files(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, bytes]:
    return {
        CONFIG: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n",
        WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
    }
