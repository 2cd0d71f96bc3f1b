"""Saving and loading what a fine-tune changed: a PEFT adapter, and the new or trained rows."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from megatok.errors import ConfigError, import_extra
from megatok.io.files import output_path
from megatok.model.adapters import adapter_folder, peft_files
from megatok.model.adapters.checkpoints import join_adapter, train_only_rows
from megatok.model.adapters.switching import rows_of
from megatok.model.adapters.wrapping import follow_into_adapters
from megatok.model.origin import growth_of, named_as_its_base, note_added_ids, note_growth
from megatok.model.resizing import enlarge
from megatok.model.tables import (
    USUAL_TABLES,
    Model,
    find_tables,
    modules_of,
    peft_model_in,
    transformers_model_in,
)
from megatok.model.trainable_rows import rows_released
from megatok.tokenizer.chat.serving import saved_stop_ids, teach_stops

logger = logging.getLogger("megatok")


def save_adapter(model: Model, folder: str | os.PathLike[str], *, compact: bool = False) -> None:
    """Write the PEFT adapter, if any, and the rows from `grow_embeddings` and `train_only_rows`.

    The tokenizer that `grow_embeddings` was given is saved too, and the generation config with the
    stop tokens. Under tensor parallelism every rank must call this, and the first one writes.

    Args:
        compact: Leave out the whole tables, which stock PEFT needs to train the adapter further.
    """
    folder = output_path(folder)
    if not adapter_folder.changed_ids(model):
        raise ConfigError("No row of this model is new or trained. Call train_only_rows first.")
    if (peft_model := peft_model_in(model)) is None:
        adapter_folder.write_folder(model, folder, peft_saved_in=None, compact=compact)
    else:
        name = peft_model.active_adapter
        with (
            tempfile.TemporaryDirectory() as scratch,
            rows_of(peft_model, name),
            named_as_its_base(model),
        ):
            type(peft_model).save_pretrained(  # PEFT's own, without our extension
                peft_model,
                scratch,
                selected_adapters=[name],
                save_embedding_layers=adapter_folder.embedding_option(model),
            )
            saved_in = peft_files.folder_of(name, Path(scratch))
            adapter_folder.write_folder(model, folder, peft_saved_in=saved_in, compact=compact)
    _warn_if_stock_peft_cannot_grow(model, folder)
    if peft_model is None:
        _check_all_is_saved(model, folder)  # last, so that the rows are safe either way


def load_adapter(model: Model, folder: str | os.PathLike[str], *, trainable: bool = False) -> Any:
    """The base `model`, grown in place and with the saved rows, wrapped in the saved adapter.

    `folder` is one of `save_adapter`'s, or a `Trainer` checkpoint. With `trainable`, the adapter
    and the rows that were being trained go on learning.
    """
    folder = os.path.expanduser(folder)  # noqa: PTH111 - PEFT takes a str
    rows = adapter_folder.read_rows(model, Path(folder))
    header, table, before = rows.header, find_tables(model)[0], growth_of(model)
    peft = import_extra("peft", extra="lora") if header.peft_sha256 else None
    added, base_rows = header.added_ids and range(*header.added_ids), table.size
    known = min(added.start if added else base_rows, base_rows)
    with rows_released(model):  # grow_embeddings has checked this very growth before
        # A shard cannot grow, and its padding depends on the number of ranks.
        enlarge(
            model, header.table_size if table.group is None else header.ids[-1] + 1, known=known
        )
    if added:
        note_added_ids(model, added)
        note_growth(
            model,
            base_rows=before.base_rows if before else base_rows,
            tokenizer=before.tokenizer if before else None,
        )
    if peft:
        rows.write_into(model, of_base=True)  # modules_to_save will keep these as its originals
        config = peft_files.config_without_rows(model, folder)
        with peft_files.rows_passed_over(model):
            model = peft.PeftModel.from_pretrained(
                model, folder, is_trainable=trainable, config=config
            )
        rows.write_into(model, of_base=True)  # the adapter may have held whole, trained tables
        join_adapter(model, header.ids, frozen=True)
    rows.write_into(model)
    follow_into_adapters(model)
    teach_stops(transformers_model_in(model), saved_stop_ids(Path(folder)))
    if trainable:
        train_only_rows(model, header.trained_ids)
    return model


def _check_all_is_saved(model: Model, folder: Path) -> None:
    unsaved = [
        f"{type(module).__name__}.{name}"
        for module in modules_of(model)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad
        and not (name.startswith("trained_") or hasattr(module, f"trained_{name}"))
    ]
    if unsaved:
        raise ConfigError(
            f"{folder} has the rows, but an adapter cannot hold {len(unsaved)} more trainable "
            f"tensors, such as {unsaved[0]}. If they were trained, save the whole model. If not, "
            "call model.requires_grad_(False) before train_only_rows."
        )


def _warn_if_stock_peft_cannot_grow(model: Model, folder: Path) -> None:
    growth = growth_of(model)
    if growth is None or growth.rows <= growth.base_rows:
        return
    further = [table.name for table in find_tables(model) if table.name not in USUAL_TABLES]
    resizing = type(transformers_model_in(model)).resize_token_embeddings
    if further and resizing.__qualname__.startswith("PreTrainedModel."):  # it has none of its own
        logger.warning(
            "Stock PEFT cannot load %s, since transformers does not resize %s. Load it with "
            "load_adapter, or merge the adapter and save the whole model.",
            folder,
            further[0],
        )
    elif not (folder / "tokenizer_config.json").exists():
        logger.warning(
            "%s has no Hugging Face tokenizer, from which stock PEFT would learn the model's new "
            "size. Save one there, or load the folder with load_adapter.",
            folder,
        )
