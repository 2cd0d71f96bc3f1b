"""Saving and loading what a fine-tune changed: a PEFT adapter, and the new or trained rows."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from megatok.errors import ConfigError, FileError, MismatchError, import_extra
from megatok.files import first_line, write_atomically
from megatok.model.growth import added_ids, enlarge, note_added_ids
from megatok.model.tables import Model, Table, find_tables, modules_of
from megatok.model.trainable_rows import rows_released, train_only_rows, trained_ids, update_tables
from megatok.tokenizer.saved import parse_versioned

logger = logging.getLogger("megatok")

FORMAT = 1
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
_WITNESSES = 8


class _Header(msgspec.Struct):
    """The file's tensors are each table's rows for `ids`, and the first one's for `witness_ids`."""

    format: int
    table_size: int
    tables: list[str]
    ids: list[int]
    trained_ids: list[int] | None
    added_ids: tuple[int, int] | None
    witness_ids: list[int]
    """A few frozen rows, by which the base model is recognised."""
    peft_sha256: dict[str, str]


def save_adapter(model: Model, folder: str | os.PathLike[str]) -> None:
    """Write the PEFT adapter, if any, and the rows from `grow_embeddings` and `train_only_rows`.

    Under tensor parallelism every rank must call it, and the first one writes.
    """
    tables, trained, added = find_tables(model), trained_ids(model), added_ids(model)
    ids = {*(trained or ()), *(added or ())}
    if not ids:
        raise ConfigError("No row of this model is new or trained. Call train_only_rows first.")
    update_tables(model)
    peft_model = next((each for each in modules_of(model) if _is_peft_model(each)), None)
    _warn_of_unsaved(model, tables, has_adapter=peft_model is not None)
    files = {} if peft_model is None else _peft_files(peft_model)
    frozen = range(added.start if added else tables[0].size)[: len(ids) + _WITNESSES]
    header = _Header(
        format=FORMAT,
        table_size=tables[0].size,
        tables=[table.name for table in tables],
        ids=sorted(ids),
        trained_ids=trained,
        added_ids=(added.start, added.stop) if added else None,
        witness_ids=[each for each in frozen if each not in ids][:_WITNESSES],
        peft_sha256={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    )
    tensors = {table.name: table.read(_tensor(header.ids)).cpu() for table in tables}
    tensors["witnesses"] = tables[0].read(_tensor(header.witness_ids)).cpu()
    metadata = {"megatok": msgspec.json.encode(header).decode()}
    files[_rows_file(tables)] = safetensors.torch.save(tensors, metadata)

    group = tables[0].group
    if group is None or group.rank() == 0:
        for name, content in files.items():
            with write_atomically(Path(folder, name)) as file:
                file.write(content)
    if group is not None:
        torch.distributed.barrier(group)


def load_adapter(model: Model, folder: str | os.PathLike[str], *, trainable: bool = False) -> Any:
    """The base `model`, grown in place and with the saved rows, wrapped in the saved adapter.

    With `trainable`, the adapter and the rows that were being trained go on learning.
    """
    tables = find_tables(model)
    header, tensors = _read(Path(folder, _rows_file(tables)))
    _check_base(tables, header, tensors, folder)
    peft = import_extra("peft", extra="lora") if header.peft_sha256 else None
    added = header.added_ids and range(*header.added_ids)
    with rows_released(model):
        # A shard cannot grow, and its padding depends on the number of ranks.
        size = header.table_size if tables[0].group is None else header.ids[-1] + 1
        enlarge(model, size, known=min(added.start if added else size, tables[0].size))
        for table in find_tables(model):
            table.write(_tensor(header.ids), tensors[table.name])
    if added:
        note_added_ids(model, added)
    if peft:
        model = peft.PeftModel.from_pretrained(model, os.fspath(folder), is_trainable=trainable)
    if trainable:
        train_only_rows(model, header.trained_ids)
    return model


def _rows_file(tables: list[Table]) -> str:
    """A last pipeline stage holds only the head, and must not overwrite the first one's file."""
    return f"megatok_{'' if tables[0].name == 'embedding' else 'head_'}rows.safetensors"


def _tensor(ids: list[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64)


def _is_peft_model(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def _peft_files(model: Any) -> dict[str, bytes]:
    name = model.active_adapter
    with tempfile.TemporaryDirectory() as folder:
        # Left to itself, PEFT stores the whole embedding and head of a model that has grown.
        model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        subfolder = Path(folder, "" if name == "default" else name)
        return {file: (subfolder / file).read_bytes() for file in _PEFT_FILES}


def _warn_of_unsaved(model: Model, tables: list[Table], *, has_adapter: bool) -> None:
    unsaved = [table.name for table in tables if table.values.requires_grad]
    if not has_adapter:
        unsaved = [
            f"{type(module).__name__}.{name}"
            for module in modules_of(model)
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and name not in ("trained_weight", "trained_bias")
        ]
    if unsaved:
        logger.warning(
            "save_adapter leaves out %d trainable tensors, such as %s. If they were trained, save "
            "the whole model instead.",
            len(unsaved),
            unsaved[0],
        )


def _read(path: Path) -> tuple[_Header, dict[str, Tensor]]:
    folder = path.parent
    try:
        with safetensors.safe_open(path, "pt") as file:
            content = (file.metadata() or {}).get("megatok", "").encode()
            header = parse_versioned(content, _Header, newest=FORMAT, source=str(path))
            tensors = {name: file.get_tensor(name) for name in (*header.tables, "witnesses")}
        for name in _PEFT_FILES if header.peft_sha256 else ():
            digest = hashlib.sha256((folder / name).read_bytes()).hexdigest()
            # People edit the config, for instance to name a base model that has moved.
            if name.endswith(".safetensors") and digest != header.peft_sha256.get(name):
                raise FileError(
                    f"{folder / name} is not the adapter that was saved with {path.name}. Copy "
                    "the folder again, or save both with save_adapter."
                )
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(
            f"Cannot load an adapter from {folder}: {first_line(error)} Give a whole folder that "
            "save_adapter wrote."
        ) from error
    return header, tensors


def _check_base(
    tables: list[Table], header: _Header, tensors: dict[str, Tensor], folder: object
) -> None:
    saved = {name: tuple(tensors[name].shape[1:]) for name in header.tables}
    found = {table.name: tuple(table.values.shape[1:]) for table in tables}
    if saved != found:
        difference = f"rows of the shapes {saved}, and this model has {found}"
    else:
        witnesses = tables[0].read(_tensor(header.witness_ids)).float().cpu()
        # Loose enough for the same weights in another precision.
        if torch.allclose(witnesses, tensors["witnesses"].float(), rtol=1e-2, atol=1e-6):
            return
        difference = "other values in its frozen rows"
    raise MismatchError(
        f"{folder} was saved from a model with {difference}. Give the base that it was trained on."
    )
