"""A dataset of any number of parts, as the one low-level dataset that Megatron indexes."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.blends.snapshot import Snapshot
from megatok.data.store.datasets import Dataset
from megatok.data.store.folder import folder_holding
from megatok.data.store.reader import IndexedReader
from megatok.data.trace.index_cache import IndexDescription
from megatok.io.files import cache_folder
from megatok.io.urls import is_remote
from megatok.tools.megatron.patching import Function, wrap, wrap_static


class DataPath(str):
    """A path in Megatron's blend that brings its parts along, so that no rank looks them up."""

    snapshot: Snapshot
    checksum: str

    @classmethod
    def of(cls, snapshot: Snapshot) -> "DataPath":
        is_one_pair = len(snapshot.parts) == 1
        path = cls(snapshot.dataset().pairs[0].prefix if is_one_pair else snapshot.name)
        path.snapshot, path.checksum = snapshot, snapshot.checksum()
        return path

    @property
    def is_local_pair(self) -> bool:
        return len(self.snapshot.parts) == 1 and not is_remote(self)


class LowLevelDataset:
    """What Megatron's datasets ask of its `IndexedDataset`.

    The two arrays are read only to build an index, so a rank that finds it cached has neither.
    """

    def __init__(self, path: DataPath, config: Any) -> None:
        dataset = path.snapshot.dataset()
        self.reader = IndexedReader(dataset, mmap=config.mmap_bin_files)
        self.get = self.reader.get
        self.path_prefix = _home_of_indexes(dataset, config)

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, sequence: int) -> NDArray[Any]:
        return self.reader[sequence]

    @property
    def sequence_lengths(self) -> NDArray[np.int32]:
        return self.reader.lengths

    @property
    def document_indices(self) -> NDArray[np.int64]:
        return self.reader.document_index


def _home_of_indexes(dataset: Dataset, config: Any) -> str:
    """Where Megatron keeps them without `--data-cache-path`. It can do so only in a file system."""
    if is_remote(dataset.name):
        return str(getattr(config, "object_storage_cache_path", None) or cache_folder() / "indexes")
    first = dataset.pairs[0].prefix
    folder = folder_holding(first)
    return folder.location if folder else first


def stock_kinds() -> tuple[Any, Any]:
    """The classes that open .bin and .idx files: for GPT and FIM, and for BERT and T5."""
    from megatron.core.datasets.gpt_dataset import GPTDataset
    from megatron.core.datasets.masked_dataset import MaskedWordPieceDataset

    return GPTDataset, MaskedWordPieceDataset


@cache
def install() -> None:
    """Make Megatron's datasets take a `DataPath`. With any other path they do as before."""
    from megatron.core.datasets.megatron_dataset import MegatronDataset

    by_sequence, by_document = stock_kinds()
    wrap(MegatronDataset, "__init__", _name_after_checksum)
    wrap_static(by_sequence, "build_low_level_dataset", _open)
    wrap_static(by_document, "build_low_level_dataset", _open)
    wrap_static(by_sequence, "numel_low_level_dataset", _count_sequences)
    wrap_static(by_document, "numel_low_level_dataset", _count_documents)


def _open(stock: Function, dataset_path: str, config: Any) -> Any:
    if isinstance(dataset_path, DataPath) and not dataset_path.is_local_pair:
        return LowLevelDataset(dataset_path, config)
    return stock(dataset_path, config)


def _count_sequences(stock: Function, low_level_dataset: Any) -> Any:
    if isinstance(low_level_dataset, LowLevelDataset):
        return len(low_level_dataset)
    return stock(low_level_dataset)


def _count_documents(stock: Function, low_level_dataset: Any) -> Any:
    if isinstance(low_level_dataset, LowLevelDataset):
        return low_level_dataset.reader.dataset.documents
    return stock(low_level_dataset)


def _name_after_checksum(initialize: Function, dataset: Any, *a: Any, **kw: Any) -> None:
    """Megatron names an index after the data's path, and so would reuse it for other data there."""
    initialize(dataset, *a, **kw)
    if isinstance(dataset.dataset_path, DataPath):
        identifiers = dataset.unique_identifiers
        identifiers["dataset_path"] = dataset.dataset_path.checksum
        dataset.unique_description, dataset.unique_description_hash = IndexDescription.of(
            identifiers
        )
