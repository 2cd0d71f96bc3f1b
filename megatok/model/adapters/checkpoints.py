"""`train_only_rows`, and keeping new and trained rows in a PeftModel's checkpoints.

A whole model's state dict holds the rows anyway. A PeftModel saves its adapter alone, so some of
its methods are extended: those with which `Trainer` writes a checkpoint and resumes from one, the
one with which TRL adds a reference adapter, and those that merge adapters or take them off.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from megatok.errors import ConfigError, MismatchError
from megatok.model.adapters import adapter_folder, peft_files
from megatok.model.adapters.switching import (
    BASE,
    adapter_rows,
    forget_adapter_rows,
    is_adapted_layer,
    rows_of,
)
from megatok.model.origin import (
    added_ids,
    growth_of,
    named_as_its_base,
    note_growth,
    note_rewrite,
    unpadded_size,
)
from megatok.model.resizing import resize
from megatok.model.tables import Model, find_tables, modules_of, peft_model_in
from megatok.model.trainable_rows import (
    attach_rows,
    has_trained_rows,
    release_rows,
    rows_released,
    trained_ids,
)
from megatok.tokenizer.core.decoding import as_id_list

logger = logging.getLogger("megatok")


def train_only_rows(model: Model, ids: Iterable[int] | None) -> None:
    """Of the tensors that ids index, train the rows of `ids` and no others.

    Call it after PEFT has wrapped the model, and before making the optimizer. Another call takes
    this one's place, and `ids=None` undoes it; both keep what was learned.

    On a PeftModel the rows belong to the active adapter, and its checkpoints hold them. It loses
    the padding that `grow_embeddings` gave it, because stock PEFT would load it without, and so
    with other probabilities.
    """
    if ids is None:
        release_rows(model)
        forget_adapter_rows(model)
        return
    chosen, peft_model = sorted(set(as_id_list(ids))), peft_model_in(model)
    if peft_model is None and any(map(is_adapted_layer, modules_of(model))):
        raise ConfigError(
            "This model has a PEFT adapter but is no PeftModel, as after transformers' "
            "add_adapter, so its checkpoints would lack the trained rows. Give train_only_rows "
            "what peft.get_peft_model or load_adapter returns."
        )
    attach_rows(model, chosen)
    if peft_model is not None:
        _size_as_stock_peft_does(model, highest_id=chosen[-1])
        join_adapter(peft_model, chosen)


def join_adapter(peft_model: Any, ids: list[int], *, frozen: bool = False) -> None:
    """Make the rows of `ids` a part of the active adapter. Without it they stay as they are now."""
    rows = adapter_rows(peft_model)
    rows.hand_to(peft_model.active_adapter)
    rows.set_aside(ids)
    attach_rows(peft_model, ids, other_rows=rows.other_rows, frozen=frozen)
    extend_methods(peft_model, peft_model.base_model)
    peft_model.add_adapter = partial(_add_adapter, peft_model)
    if hasattr(tuner := peft_model.base_model, "merge_and_unload"):
        tuner.merge_adapter = partial(_merge_adapter, peft_model)
        tuner.unload = partial(_unload, peft_model)


def extend_methods(peft_model: Any, tuner: Any) -> None:
    """Those that matter also if the new rows are not trained. `tuner` is its `base_model`."""
    peft_model.save_pretrained = partial(_save_pretrained, peft_model)
    peft_model.load_adapter = partial(_load_adapter, peft_model)
    if hasattr(tuner, "merge_and_unload"):  # prompt learning has none
        tuner.merge_and_unload = partial(_merge_and_unload, peft_model)


def _add_adapter(model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
    """A further adapter gets a frozen copy of the rows. TRL's reference is such an adapter."""
    type(model).add_adapter(model, adapter_name, *args, **options)
    rows = adapter_rows(model)
    rows.aside.pop(adapter_name, None)  # a deleted adapter may have had this name
    rows.set_aside([])


def _merge_and_unload(model: Any, *args: Any, **options: Any) -> Any:
    adapter_rows(model).hand_to(model.active_adapter)
    train_only_rows(model, None)
    _untie_if_adapted(model)
    merged = type(model.base_model).merge_and_unload(model.base_model, *args, **options)
    note_rewrite(merged)
    return merged


def _untie_if_adapted(model: Any) -> None:
    """PEFT would merge what the embedding has learned into a tied head too, and the reverse."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if any(map(is_adapted_layer, layers)):
        embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
        if head is not None and head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            model.config.tie_word_embeddings = False


def _merge_adapter(model: Any, *args: Any, **options: Any) -> Any:
    adapted = {layer.get_base_layer() for layer in filter(is_adapted_layer, model.modules())}
    for table in find_tables(model):
        if has_trained_rows(table) and adapted.intersection(table.holders):
            raise ConfigError(
                f"The adapter changes the {table.name}, and the trained rows would undo a part of "
                "that merge. Use merge_and_unload, or call train_only_rows(model, None) first."
            )
    return type(model.base_model).merge_adapter(model.base_model, *args, **options)


def _unload(model: Any) -> Any:
    adapter_rows(model).hand_to(BASE)
    train_only_rows(model, None)
    return type(model.base_model).unload(model.base_model)


def _size_as_stock_peft_does(model: Model, *, highest_id: int) -> None:
    growth, size = growth_of(model), unpadded_size(model)
    if growth is None or size >= growth.rows:
        return
    if highest_id < size and peft_files.layers_are_plain(model):
        with rows_released(model):
            resize(model, size)
        note_growth(model, base_rows=growth.base_rows, tokenizer=growth.tokenizer)
    else:
        logger.warning(
            "This model keeps its %d rows of padding, since they are being trained. Stock PEFT "
            "will not load its checkpoints; load_adapter will. To avoid that, give "
            "grow_embeddings pad=False.",
            growth.rows - size,
        )


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    safe_serialization: bool = True,
    selected_adapters: list[str] | None = None,
    save_embedding_layers: bool | str = "auto",
    is_main_process: bool = True,
    **options: Any,
) -> None:
    if peft_files.has_trainable_tokens(model):
        is_up_to_peft = True
    else:  # a trainer that shards the tables hands over a state dict, with the whole ones
        is_up_to_peft = options.get("state_dict") is not None and not _is_joined(model)
    compact = save_embedding_layers is False
    if save_embedding_layers == "auto":
        save_embedding_layers = is_up_to_peft or adapter_folder.embedding_option(model)
    with named_as_its_base(model):
        type(model).save_pretrained(
            model,
            save_directory,
            safe_serialization=True,  # whatever was asked: we read no pickle
            selected_adapters=selected_adapters,
            save_embedding_layers=save_embedding_layers,
            is_main_process=is_main_process,
            **options,
        )
    if is_main_process and not is_up_to_peft and adapter_folder.changed_ids(model):
        for name in model.peft_config if selected_adapters is None else selected_adapters:
            folder = peft_files.folder_of(name, Path(save_directory))
            with rows_of(model, name):
                adapter_folder.write_folder(model, folder, peft_saved_in=folder, compact=compact)


def _is_joined(peft_model: Any) -> bool:
    return has_trained_rows(find_tables(peft_model)[0])


def _load_adapter(
    model: Any, model_id: str | os.PathLike[str], adapter_name: str, *args: Any, **options: Any
) -> Any:
    load = partial(type(model).load_adapter, model, model_id, adapter_name, *args, **options)
    folder = Path(model_id, options.get("subfolder") or "")
    is_further = adapter_name not in model.peft_config
    if peft_files.has_trainable_tokens(model):
        with peft_files.tables_below_tokens_padded(model):
            return load()
    if not adapter_folder.rows_path(model, folder).exists():
        if is_further or not _is_joined(model):  # it brings no rows of ours
            return load()
        with rows_of(model, adapter_name), peft_files.whole_tables_cut_to_size(model) as found:
            result = load()
        if not found:
            logger.warning("%s holds none of the trained rows. They stay as they are.", folder)
        return result

    rows = adapter_folder.read_rows(model, folder)
    _check_same_rows(model, rows.header, folder, resumes=not is_further)
    if not (_is_joined(model) or any(table.values.requires_grad for table in find_tables(model))):
        join_adapter(model, rows.header.ids, frozen=True)
    if is_further:  # PEFT would wrap the tables for its trainable tokens
        config = peft_files.config_without_rows(model, str(folder))
        config.inference_mode = not options.get("is_trainable", False)
        model.add_adapter(adapter_name, config)
    with rows_of(model, adapter_name):
        adapter_rows(model).set_aside(rows.header.ids)
        with peft_files.rows_passed_over(model):
            result = load()
        rows.write_into(model)
    return result


def _check_same_rows(
    model: Model, header: adapter_folder.Header, folder: Path, *, resumes: bool
) -> None:
    """Other new ids are other tokens, and other trained ids do not fit the optimizer's state."""
    if header.ids[-1] >= (size := find_tables(model)[0].size):
        raise MismatchError(
            f"{folder} has a row for the id {header.ids[-1]}, but this model has only {size} rows. "
            "Call grow_embeddings first."
        )
    saved_added = range(*header.added_ids) if header.added_ids else None
    for kind, saved, own in (
        ("new", saved_added, added_ids(model)),
        ("trained", header.trained_ids, trained_ids(model) if resumes else None),
    ):
        if saved and own and saved != own:
            raise MismatchError(
                f"{folder} has the {kind} rows of {_described(saved)}, but this model those of "
                f"{_described(own)}. Set the model up as it was then, or use "
                "megatok.model.load_adapter."
            )


def _described(ids: Sequence[int]) -> str:
    return f"{len(ids)} ids from {ids[0]} to {ids[-1]}"
