"""The type of `to_dataset`'s ids, which refuses a trainer that would not train them as they are.

A subclass of `Dataset` is lost in a shuffle or a mix. The features are handed on.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import pyarrow.compute as pc

from megatok.data.rows.calling_trainer import Training, calling_trainer, teach_stops
from megatok.errors import ConfigError, import_extra

if TYPE_CHECKING:
    import datasets
else:
    datasets = import_extra("datasets", extra="datasets")

_COLUMNS = ("input_ids", "chosen_ids", "rejected_ids")
_ACCEPTED: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()


class WatchfulId(datasets.Value):  # type: ignore[misc]
    """To `datasets` and in files, it is `Value("int32")`."""

    def __init__(self, stop_ids: list[int], longest: int) -> None:
        super().__init__("int32")
        self.stop_ids, self.longest = stop_ids, longest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Value) and other.dtype == self.dtype

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __deepcopy__(self, memo: object) -> Self:
        """`datasets` calls this whenever it derives one dataset from another."""
        _check_calling_trainer()
        return self

    def decode_example(self, value: int, token_per_repo_id: object = None) -> int:
        """And this once for each row that is read."""
        _check_calling_trainer()
        return value


def default_cache() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "megatok")


def watched(path: str, stop_ids: list[int]) -> Any:
    plain = datasets.Dataset.from_file(path)
    ids = datasets.List(WatchfulId(stop_ids, _longest(plain)))
    features = {name: ids if name in _COLUMNS else each for name, each in plain.features.items()}
    return datasets.Dataset(plain.data, datasets.DatasetInfo(features=datasets.Features(features)))


def _check_calling_trainer() -> None:
    if not (training := calling_trainer()):
        return
    accepted = _ACCEPTED.setdefault(training.trainer, set())
    for dataset, ids in _ours(training):
        rows = getattr(dataset, "_fingerprint", None)
        case = (rows, id(training.model), id(training.args), id(training.data_collator))
        if case not in accepted:
            is_stream = isinstance(dataset, datasets.IterableDataset)
            _check_labels_are_kept(training)
            if _is_trls(training.args):
                _check_nothing_is_cut(training, ids.longest if is_stream else _longest(dataset))
                _check_pair_texts(training, dataset)
            elif dataset is training.train_dataset and not is_stream:
                _check_rows_stack(training, dataset)
            _keep_samples_apart(training)
            teach_stops(training.model, ids.stop_ids)
            accepted.add(case)


def _ours(training: Training) -> Iterator[tuple[Any, WatchfulId]]:
    held_out = training.eval_dataset
    others = held_out.values() if isinstance(held_out, dict) else [held_out]
    for dataset in (training.train_dataset, *others):
        features = getattr(getattr(dataset, "info", None), "features", None) or {}
        elements = (getattr(each, "feature", None) for each in features.values())
        if ids := next((each for each in elements if isinstance(each, WatchfulId)), None):
            yield dataset, ids


def _longest(dataset: Any) -> int:
    return max((pc.max(each).as_py() or 0 for each in _lengths(dataset)), default=0)


def _lengths(dataset: Any) -> Iterator[Any]:
    """From the offsets alone. A selection keeps the whole table, and the numbers of its rows."""
    for name in set(_COLUMNS) & set(dataset.column_names):
        lengths = pc.list_value_length(dataset.data.column(name))
        yield lengths if dataset._indices is None else lengths.take(dataset._indices.column(0))


def _is_trls(args: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)


def _check_nothing_is_cut(training: Training, longest: int) -> None:
    limit = getattr(training.args, "max_length", None)
    if limit and longest > limit:
        raise ConfigError(
            f"{type(training.trainer).__name__} would cut or leave out all that is longer than its "
            f"max_length of {limit:,}, and these rows have up to {longest:,} ids. Give "
            f"{type(training.args).__name__}(max_length={longest}), or preprocess with "
            f"--max-length {limit}. For plain text, give to_dataset sequence_length={limit}."
        )


def _check_pair_texts(training: Training, dataset: Any) -> None:
    """DPOTrainer encodes them, by default with the model's tokenizer. One text shows which."""
    is_dpo = any(kind.__name__ == "DPOTrainer" for kind in type(training.trainer).__mro__)
    if not is_dpo or "prompt_ids" in dataset.info.features:  # it has encoded them by now
        return
    if "chosen" not in dataset.info.features:
        raise ConfigError("DPOTrainer takes only texts. Give it to_dataset(name, tokenizer=...).")
    if isinstance(dataset, datasets.Dataset):
        (pair,) = dataset.data.table.slice(0, 1).to_pylist()
        theirs = getattr(training.processing_class, "tokenizer", training.processing_class)
        ids = theirs(pair["prompt"] + pair["chosen"], verbose=False).input_ids
        if ids != pair["chosen_ids"][: len(ids)] or ids[-1] != theirs.eos_token_id:
            raise ConfigError(
                "DPOTrainer's tokenizer gives these pairs other ids, or another end. Give it "
                "processing_class=tok.to_huggingface(), of the tokenizer that made them."
            )


def _check_labels_are_kept(training: Training) -> None:
    from transformers import DataCollatorForLanguageModeling

    collator = training.data_collator
    if isinstance(collator, DataCollatorForLanguageModeling) and not collator.mlm:
        raise ConfigError(
            "DataCollatorForLanguageModeling replaces the labels of these rows, which say what is "
            "trained. Give data_collator=DataCollatorForSeq2Seq(tokenizer), or for rows of one "
            "sequence_length none."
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


def _keep_samples_apart(training: Training) -> None:
    from transformers import DataCollatorWithFlattening

    from megatok.data.rows.isolation import guard

    args = training.args
    packs = getattr(args, "packing", False) or getattr(args, "eval_packing", False)
    if packs and getattr(args, "packing_strategy", None) == "wrapped":
        raise ConfigError(
            "packing_strategy='wrapped' cuts rows, and lets them see each other. Leave it out. "
            "To cut plain text into rows, give to_dataset a sequence_length."
        )
    flattens = isinstance(training.data_collator, DataCollatorWithFlattening)
    if packs or flattens or getattr(args, "padding_free", False):
        guard(training.model)
