"""How `to_dataset`'s rows keep watch on trainers, whatever `datasets` derives from them.

A subclass of `Dataset` is lost in a shuffle or a mix, but its `info` is handed on. So the type of
the ids does the checks, and the info gives that type to features that are read from a cache.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from megatok.data.rows.calling_trainer import Training, calling_trainer, locals_of
from megatok.data.rows.served import Served
from megatok.data.rows.trainer_checks import ID_COLUMNS, Facts, check, longest_row
from megatok.errors import ConfigError, import_extra

if TYPE_CHECKING:
    import datasets
else:
    datasets = import_extra("datasets", extra="datasets")

_ACCEPTED: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()


class WatchfulId(datasets.Value):  # type: ignore[misc]
    """To `datasets` and in files, it is a plain `Value`."""

    def __init__(self, dtype: str, facts: Facts) -> None:
        super().__init__(dtype)
        self.facts = facts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Value) and other.dtype == self.dtype

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __deepcopy__(self, memo: object) -> "WatchfulId":
        """`datasets` calls this whenever it derives one dataset from others."""
        _check_calling_trainer(self.facts)
        return WatchfulId(self.dtype, _with_the_rest_of_a_mix(self.facts))

    def decode_example(self, value: int, token_per_repo_id: object = None) -> int:
        """And this once for each row that is read."""
        _check_calling_trainer(self.facts)
        return value


class WatchfulInfo(datasets.DatasetInfo):  # type: ignore[misc]
    """In files it is a plain `DatasetInfo`, since `facts` is no field."""

    def __init__(self, facts: Facts, **given: Any) -> None:
        self.facts = facts
        super().__init__(**given)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "features" and value is not None:
            value = datasets.Features({key: self._watched(key, value[key]) for key in value})
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        """A mix keeps the first info only if that equals all the others."""
        return _being_merged() is not None or bool(super().__eq__(other))

    def copy(self) -> "WatchfulInfo":
        facts = _with_the_rest_of_a_mix(self.facts)
        if infos := _being_merged():  # so this is the info of the mix, whose columns may be more
            plain = [datasets.DatasetInfo(**_fields(each)) for each in infos]
            merged = _fields(datasets.DatasetInfo.from_merge(plain))
            return WatchfulInfo(facts, **merged | {"features": None})
        return WatchfulInfo(facts, **deepcopy(_fields(self)))

    def _watched(self, column: str, feature: Any) -> Any:
        ids = feature.feature if isinstance(feature, datasets.List) else None
        if column not in ID_COLUMNS or not isinstance(ids, datasets.Value):
            return feature
        return datasets.List(WatchfulId(ids.dtype, self.facts), feature.length)


def default_cache() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "megatok")


def watched(path: str, served: Served, *, holds_pairs: bool, has_mask: bool) -> Any:
    plain = datasets.Dataset.from_file(path)
    facts = Facts(longest_row(plain), holds_pairs, has_mask, served)
    return datasets.Dataset(plain.data, WatchfulInfo(facts))


def _fields(info: Any) -> dict[str, Any]:
    return {each.name: getattr(info, each.name) for each in fields(info)}


def _facts_of(dataset: Any) -> Facts | None:
    features = getattr(getattr(dataset, "info", None), "features", None) or {}
    elements = (getattr(each, "feature", None) for each in features.values())
    return next((each.facts for each in elements if isinstance(each, WatchfulId)), None)


def _being_merged() -> list[Any] | None:
    call = locals_of(datasets.DatasetInfo.from_merge)
    return [each for each in call["dataset_infos"] if each is not None] if call else None


def _with_the_rest_of_a_mix(facts: Facts) -> Facts:
    """A mix takes after its first part, and tells no part of the others."""
    if call := locals_of(datasets.concatenate_datasets):
        parts = call["dsets"]
    elif call := locals_of(datasets.interleave_datasets):
        parts = call["datasets"]
    else:
        return facts
    parts = [each for each in parts if getattr(each, "num_rows", None) != 0]
    if not any(known := list(map(_facts_of, parts))):
        return facts
    is_table = isinstance(parts[0], datasets.Dataset)  # a stream has only its features
    leads = isinstance(parts[0].info, WatchfulInfo) if is_table else known[0]
    if not leads or call["info"] is not None:
        raise ConfigError(
            "A mix takes after its first dataset, so this one would no longer refuse a trainer "
            "that cuts samples or lets them see each other. Put a result of to_dataset first, "
            "and give no info."
        )
    return reduce(Facts.joined, filter(None, known))


def _check_calling_trainer(read: Facts) -> None:
    if not (training := calling_trainer()):
        return
    accepted = _ACCEPTED.setdefault(training.trainer, set())
    settings = (training.model, training.args, training.data_collator, training.processing_class)
    for dataset, facts in _ours(training, read):
        rows = getattr(dataset, "_fingerprint", None)
        case = (rows, facts, training.trains_on(dataset), *map(id, settings))
        if case not in accepted:
            accepted.add(case)  # first, because looking at a stream's columns leads back here
            try:
                check(training, dataset, facts)
            except BaseException:
                accepted.discard(case)
                raise


def _ours(training: Training, read: Facts) -> Iterator[tuple[Any, Facts]]:
    """A mapped stream has no features, so rows that belong to no other dataset are its."""
    shown = [(each, facts) for each in training.datasets if (facts := _facts_of(each))]
    yield from shown
    if not any(facts == read for _, facts in shown):
        streams = (each for each in training.datasets if isinstance(each, datasets.IterableDataset))
        yield from ((each, read) for each in streams if not _facts_of(each))
