"""The settings under which a trainer would not train `to_dataset`'s rows as they are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow.compute as pc

from megatok.data.rows.calling_trainer import Training
from megatok.data.rows.served import Served
from megatok.errors import ConfigError

ID_COLUMNS = ("input_ids", "chosen_ids", "rejected_ids")


class Facts(NamedTuple):
    """What holds for the results of `to_dataset` that some rows came from."""

    longest: int
    holds_pairs: bool
    has_mask: bool
    served: Served

    def joined(self, other: "Facts") -> "Facts":
        return Facts(
            max(self.longest, other.longest),
            self.holds_pairs or other.holds_pairs,
            self.has_mask or other.has_mask,
            self.served.joined(other.served),
        )


def check(training: Training, dataset: Any, facts: Facts) -> None:
    """`dataset` is a table, or else a stream, whose rows cannot be looked over."""
    is_table = hasattr(dataset, "_indices")
    if is_table:
        holds_pairs = "input_ids" not in dataset.column_names
        facts = facts._replace(longest=longest_row(dataset), holds_pairs=holds_pairs)
    _check_kind_of_rows(training, facts)
    if _is_trls(training.args):
        _check_nothing_is_cut(training, facts)
        _check_pair_texts(training, dataset, is_table=is_table)
    elif is_table and dataset is training.train_dataset:
        _check_rows_stack(training, dataset)
    if not facts.holds_pairs:
        _keep_labels_and_samples_apart(training, facts)
    if training.trains_on(dataset):
        facts.served.check_template(training)
        facts.served.teach_date(training)
    facts.served.check_vocabulary(training)
    facts.served.teach_stops(training.model)


def longest_row(dataset: Any) -> int:
    return max((pc.max(each).as_py() or 0 for each in _lengths(dataset)), default=0)


def _lengths(dataset: Any) -> Iterator[Any]:
    """From the offsets alone. A selection keeps the whole table, and the numbers of its rows."""
    for name in set(ID_COLUMNS) & set(dataset.column_names):
        lengths = pc.list_value_length(dataset.data.column(name))
        yield lengths if dataset._indices is None else lengths.take(dataset._indices.column(0))


def _is_trls(args: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)


def _is_a(trainer: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(trainer).__mro__)


def _check_kind_of_rows(training: Training, facts: Facts) -> None:
    trainer, name = training.trainer, type(training.trainer).__name__
    if facts.holds_pairs and _is_a(trainer, "SFTTrainer"):
        raise ConfigError(
            f"These rows are preference pairs, which {name} does not take. Give them to DPOTrainer "
            "or RewardTrainer, or preprocess without --preferences to train the chosen answers."
        )
    if not facts.holds_pairs and _is_a(trainer, "DPOTrainer", "RewardTrainer"):
        raise ConfigError(
            f"{name} takes preference pairs, and these rows are none. Give them to SFTTrainer, or "
            "preprocess with --conversations --preferences."
        )
    if getattr(training.args, "assistant_only_loss", False):
        raise ConfigError(
            "The labels of these rows already say what is trained: of a conversation, only the "
            "assistant's turns. Leave out assistant_only_loss."
        )


def _check_nothing_is_cut(training: Training, facts: Facts) -> None:
    limit = getattr(training.args, "max_length", None)
    if not limit or facts.longest <= limit:
        return
    if facts.holds_pairs:
        shorter = f"preprocess with --max-length {limit} --too-long drop"
    elif facts.has_mask:
        shorter = f"preprocess with --max-length {limit}"
    else:
        shorter = f"give to_dataset sequence_length={limit}"
    raise ConfigError(
        f"{type(training.trainer).__name__} would cut or leave out all that is longer than its "
        f"max_length of {limit:,}, and these rows have up to {facts.longest:,} ids. Give "
        f"{type(training.args).__name__}(max_length={facts.longest}), or {shorter}."
    )


def _check_pair_texts(training: Training, dataset: Any, *, is_table: bool) -> None:
    """DPOTrainer encodes them, by default with the model's tokenizer. One text shows which."""
    columns = getattr(dataset, "column_names", None)
    if not _is_a(training.trainer, "DPOTrainer") or not columns:
        return
    if "prompt_ids" in columns:  # it has encoded them by now
        return
    if "chosen" not in columns:
        raise ConfigError("DPOTrainer takes only texts. Give it to_dataset(name, tokenizer=...).")
    if is_table:
        (pair,) = dataset.data.table.slice(0, 1).to_pylist()
        theirs = getattr(training.processing_class, "tokenizer", training.processing_class)
        ids = theirs(pair["prompt"] + pair["chosen"], verbose=False).input_ids
        if ids != pair["chosen_ids"][: len(ids)] or ids[-1] != theirs.eos_token_id:
            raise ConfigError(
                "DPOTrainer's tokenizer gives these pairs other ids, or another end. Give it "
                "processing_class=tok.to_huggingface(), of the tokenizer that made them."
            )


def _check_rows_stack(training: Training, dataset: Any) -> None:
    """Neither of the collators that `Trainer` chooses pads labels, and neither says so."""
    from transformers import DataCollatorWithPadding, default_data_collator

    collator = training.data_collator
    pads_no_labels = collator is default_data_collator or type(collator) is DataCollatorWithPadding
    is_ragged = any(len(each.unique()) > 1 for each in _lengths(dataset))
    if pads_no_labels and is_ragged and training.args.train_batch_size > 1:
        raise ConfigError(
            "These rows differ in length, and Trainer's collator pads no labels. Give it "
            "data_collator=DataCollatorForSeq2Seq(tokenizer), or give to_dataset a sequence_length."
        )


def _keep_labels_and_samples_apart(training: Training, facts: Facts) -> None:
    from transformers import DataCollatorForLanguageModeling

    from megatok.data.rows import collators, isolation  # they need torch

    args, collator = training.args, training.data_collator
    packs = getattr(args, "packing", False) or getattr(args, "eval_packing", False)
    if packs and getattr(args, "packing_strategy", None) == "wrapped":
        raise ConfigError(
            "packing_strategy='wrapped' cuts rows, and lets them see each other. Leave it out. "
            "To cut plain text into rows, give to_dataset a sequence_length."
        )
    flattens = getattr(args, "padding_free", False)
    if isinstance(collator, DataCollatorForLanguageModeling):
        if not collator.mlm:  # in plain text too, where it untrains an eod that is also the pad
            raise collators.replaced_labels(type(collator).__name__)
    elif collator is not None:
        flattens |= collators.check_on_samples(collator, has_mask=facts.has_mask)
    if packs or flattens:
        isolation.guard(training.model)
