"""The folder of a fine-tune: PEFT's two files, the new or trained rows, and the tokenizer."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from megatok.errors import ExportError, FileError, MegatokError, MismatchError, first_line
from megatok.io.files import parse_json, write_atomically
from megatok.model import trainable_rows
from megatok.model.adapters import peft_files
from megatok.model.adapters.switching import adapter_rows
from megatok.model.origin import added_ids, growth_of, rewrites
from megatok.model.tables import (
    USUAL_TABLES,
    Model,
    find_tables,
    peft_model_in,
    transformers_model_in,
)
from megatok.model.trainable_rows import (
    altered_ids,
    has_trained_rows,
    note_altered,
    trained_ids,
    update_tables,
    write_rows,
)
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.serving import GENERATION_CONFIG, add_stop_ids
from megatok.tokenizer.formats import saved_folder
from megatok.tokenizer.formats.saved_folder import is_saved_folder

logger = logging.getLogger("megatok")

FORMAT = 1
_WITNESSES = 8
_BASE = "base."


class Header(msgspec.Struct):
    """The file's tensors are each table's rows for `ids`, and the first one's for `witness_ids`.

    Beside a PEFT adapter, `base.<table>` has the rows for `ids` that the model has without it.
    """

    format: int
    table_size: int
    tables: list[str]
    """Those that the base model has too."""
    ids: list[int]
    trained_ids: list[int] | None
    added_ids: tuple[int, int] | None
    witness_ids: list[int]
    """A few frozen rows, by which the base model is recognised."""
    peft_sha256: dict[str, str]
    base_rewrites: int = 0
    """A merge leaves the witnesses as they are, and so may a pruning."""


class SavedRows(NamedTuple):
    header: Header
    tensors: dict[str, Tensor]

    def write_into(self, model: Model, *, of_base: bool = False) -> None:
        for table in find_tables(model):
            name = _BASE + table.name if of_base else table.name
            if name in self.tensors:
                write_rows(table, _tensor(self.header.ids), self.tensors[name])
        note_altered(model, self.header.ids)


def changed_ids(model: Model) -> list[int]:
    """The ids whose rows are new or trained, and so not the base model's."""
    return sorted(altered_ids(model).union(trained_ids(model) or (), added_ids(model) or ()))


def embedding_option(model: Model) -> bool | str:
    """PEFT's `save_embedding_layers`. It stores whole tables if it finds that they were resized.

    That is needed only if someone else has resized them, as we then do not know the new rows, or
    if all their rows are being trained.
    """
    if _trains_whole_tables(model) and peft_files.layers_are_plain(model):
        return True
    is_ours = growth_of(model) is not None or transformers_model_in(model) is None
    return False if is_ours else "auto"


def _trains_whole_tables(model: Model) -> bool:
    """Whether it does so beside an adapter, as with PEFT's `modules_to_save`."""
    return peft_model_in(model) is not None and any(
        table.values.requires_grad and not has_trained_rows(table) for table in find_tables(model)
    )


def rows_path(model: Model, folder: Path) -> Path:
    """A last pipeline stage holds only the head, and must not overwrite the first one's file."""
    has_embedding = find_tables(model)[0].name == "embedding"
    return folder / (
        "megatok_rows.safetensors" if has_embedding else "megatok_head_rows.safetensors"
    )


def write_folder(model: Model, folder: Path, *, peft_saved_in: Path | None, compact: bool) -> None:
    """Under tensor parallelism every rank must call it, and the first one writes.

    `peft_saved_in` is where PEFT has just saved the model's adapter, if it has one.
    """
    tables, ids = find_tables(model), changed_ids(model)
    update_tables(model)
    if peft_saved_in is None:
        files, checked = peft_files.adapter_of_rows(model, ids, compact=compact), {}
    else:
        files = checked = peft_files.adapter_with_rows(model, ids, peft_saved_in, compact=compact)
    files = files | {rows_path(model, folder).name: _rows_file(model, checked)}
    if settings := getattr(transformers_model_in(model), "generation_config", None):
        files[GENERATION_CONFIG] = settings.to_json_string().encode()  # PEFT saves none

    group = tables[0].group
    if group is None or group.rank() == 0:
        for name, content in files.items():
            with write_atomically(folder / name) as file:
                file.write(content)
        # After the generation config, to which it adds its stops.
        _save_tokenizer(model, folder, is_checkpoint=peft_saved_in == folder)
    if group is not None:
        torch.distributed.barrier(group)


def read_rows(model: Model, folder: Path) -> SavedRows:
    """The folder's rows, if it is whole and was saved from the same base as `model`."""
    path = rows_path(model, folder)
    try:
        with safetensors.safe_open(path, "pt") as file:
            content = (file.metadata() or {}).get("megatok", "").encode()
            header = parse_json(content, Header, newest=FORMAT, source=str(path))
            names = {*header.tables, "witnesses", *file.keys()}
            tensors = {name: file.get_tensor(name) for name in names}
        if header.peft_sha256:
            _check_peft_files(header, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(
            f"Cannot load an adapter from {folder}: {first_line(error)} Give a whole folder that "
            "save_adapter wrote, or the checkpoint of a PEFT model with new or trained rows. Any "
            "other checkpoint needs no megatok, and loads with from_pretrained."
        ) from error
    rows = SavedRows(header, tensors)
    _check_base(model, rows, folder)
    return rows


def _rows_file(model: Model, adapter: dict[str, bytes]) -> bytes:
    tables, ids, added = find_tables(model), changed_ids(model), added_ids(model)
    candidates = range(added.start if added else tables[0].size)[: len(ids) + _WITNESSES]
    if _trains_whole_tables(model):
        candidates = range(0)
    header = Header(
        format=FORMAT,
        table_size=tables[0].size,
        tables=[table.name for table in peft_files.base_tables(model)],
        ids=ids,
        trained_ids=trained_ids(model),
        added_ids=(added.start, added.stop) if added else None,
        witness_ids=sorted(set(candidates).difference(ids))[:_WITNESSES],
        peft_sha256={name: hashlib.sha256(data).hexdigest() for name, data in adapter.items()},
        base_rewrites=rewrites(model),
    )
    tensors = {table.name: trainable_rows.read_rows(table, _tensor(ids)).cpu() for table in tables}
    if (peft_model := peft_model_in(model)) is not None:
        rows = adapter_rows(peft_model)
        tensors |= {_BASE + table.name: rows.of_base(table, _tensor(ids)) for table in tables}
    tensors["witnesses"] = tables[0].read(_tensor(header.witness_ids)).cpu()
    return safetensors.torch.save(tensors, {"megatok": msgspec.json.encode(header).decode()})


def _save_tokenizer(model: Model, folder: Path, *, is_checkpoint: bool) -> None:
    growth = growth_of(model)
    if growth is None or growth.tokenizer is None:
        return
    tokenizer = growth.tokenizer
    # Trainer may save its own tokenizer over these files, and our index would call them damaged.
    if is_checkpoint and isinstance(tokenizer, Tokenizer) and not is_saved_folder(folder):
        with suppress(ExportError):
            saved_folder.write(tokenizer.autotokenizer_files(), folder)
            add_stop_ids(folder, getattr(tokenizer, "stop_ids", []))
            return
    try:
        tokenizer.save_pretrained(folder)
    except MegatokError as error:  # no reason to lose the rows
        logger.warning("%s gets no tokenizer. %s", folder, error)


def _check_peft_files(header: Header, rows_file: Path) -> None:
    # The config need only be there. People edit it, for instance to name a base that has moved.
    rows_file.with_name(peft_files.CONFIG).stat()
    weights = rows_file.with_name(peft_files.WEIGHTS)
    if hashlib.sha256(weights.read_bytes()).hexdigest() != header.peft_sha256.get(weights.name):
        raise FileError(
            f"{weights} is not the adapter that was saved with {rows_file.name}. Copy the folder "
            "again, or save both with save_adapter."
        )


def _check_base(model: Model, rows: SavedRows, folder: Path) -> None:
    header, tensors = rows
    if rewrites(model) < header.base_rewrites:
        raise MismatchError(
            f"{folder} was trained on a model that had been pruned, or merged with an earlier "
            "adapter, and this one has not. Give the base that it was trained on: load the saved "
            "one, or repeat prune_model, or load_adapter and merge_and_unload."
        )
    saved = {name: tuple(tensors[name].shape[1:]) for name in header.tables}
    # Earlier releases saved the usual tables alone.
    names = (*USUAL_TABLES, *saved)
    tables = [table for table in peft_files.base_tables(model) if table.name in names]
    found = {table.name: tuple(table.rows.shape[1:]) for table in tables}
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


def _tensor(ids: list[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64)
