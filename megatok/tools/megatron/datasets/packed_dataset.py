"""Packed rows of conversations, in the form that Megatron's dataset builder builds."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.builders.collectives import Ranks
from megatok.data.rows.sft_dataset import PackedSFTDataset
from megatok.data.store.datasets import Dataset
from megatok.data.store.reader import IndexedReader
from megatok.data.trace.index_cache import CachedIndex, IndexDescription
from megatok.errors import ConfigError
from megatok.io.files import write_atomically
from megatok.tools.megatron.datasets.low_level import DataPath


class MegatronPackedSFTDataset(PackedSFTDataset):
    """With `--data-cache-path`, the first rank packs the rows, and the others map its result."""

    def __init__(
        self,
        dataset: IndexedReader,
        dataset_path: DataPath,
        indices: NDArray[np.int32] | None,
        num_samples: int | None,
        index_split: Any,
        config: Any,
    ) -> None:
        from megatron.core import utils

        if indices is None:
            raise ConfigError("Packed rows cannot load fast. Drop --dataloader-fast-cache-load.")
        self.dataset_path, self.index_split, self.config = dataset_path, index_split, config
        length = getattr(config, "packed_sequence_length", None) or config.sequence_length
        multiple = _alignment(config)
        self.unique_identifiers = {
            "class": PackedSFTDataset.__name__,
            "dataset_path": dataset_path.checksum,
            "num_samples": num_samples,
            "index_split": index_split.name,
            "random_seed": config.random_seed,
            "sequence_length": length,
            "split": config.split,
            "multiple": multiple,
        }
        self._ids, self._cached = dataset, None
        index = None
        if config.path_to_cache:
            index = CachedIndex.described(Path(config.path_to_cache), self.unique_identifiers)
            self._cached = index if index.description_file.exists() else None
        super().__init__(
            dataset_path,
            config.tokenizer,
            sequence_length=length,
            documents=indices,
            num_samples=num_samples,
            seed=config.random_seed,
            multiple=multiple,
            check_tokenizer=False,  # the launcher does, and knows --allow-tokenizer-mismatch
        )
        # Whole epochs, as in GPTDataset: a blend may ask for a few more rows than it announced.
        self._epochs = -(-self._size // self.rows_per_epoch)
        self._size = self._epochs * self.rows_per_epoch
        # Before 0.19, Megatron hands `cu_seqlens` to the attention kernel with any padding in it.
        self._pads_cu_seqlens = hasattr(utils, "flatten_batch_for_packed_sequences")
        if self._cached:
            shuffled = self._cached.array("shuffle_index")
            self._orders = dict(enumerate(shuffled.reshape(self._epochs, self.rows_per_epoch)))
        elif index and Ranks().is_first:
            self._save(index)

    def _open(self, prefix: str) -> tuple[IndexedReader, IndexedReader]:
        ids, masks = self._ids, self._ids.dataset.masks
        if masks and self._cached:  # whoever packed these rows has compared the two
            return ids, IndexedReader(Dataset(masks[0].prefix, masks))
        if ids.mask is None:
            raise ConfigError(f"{prefix} has no loss mask. Preprocess with --conversations.")
        return ids, ids.mask

    def _packed(self, documents: ArrayLike | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if self._cached:
            return self._cached.array("sequence_index"), self._cached.array("row_index")
        return super()._packed(documents)

    def _cu_seqlens(self, starts: list[int]) -> NDArray[np.int32]:
        padded = super()._cu_seqlens(starts)
        return padded if self._pads_cu_seqlens else padded[: len(starts) + 1]

    def _save(self, index: CachedIndex) -> None:
        """The description comes last, since it says that the arrays are there."""
        orders = [np.empty(0, np.int64), *map(self._order_in, range(self._epochs))]
        arrays = {
            "sequence_index": self._members,
            "row_index": self._row_starts,
            "shuffle_index": np.concatenate(orders),
        }
        for name, array in arrays.items():
            with write_atomically(index.array_file(name)) as file:
                np.save(file, array, allow_pickle=False)
        with write_atomically(index.description_file) as file:
            file.write(IndexDescription.of(index.description).text.encode())

    @staticmethod
    def build_low_level_dataset(dataset_path: DataPath, config: Any) -> IndexedReader:
        return IndexedReader(dataset_path.snapshot.dataset(), mmap=config.mmap_bin_files)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: IndexedReader) -> int:
        return low_level_dataset.dataset.documents


def _alignment(config: Any) -> int:
    """What a sample's length must divide by, to be shared among context and sequence ranks."""
    ranks: int = getattr(config, "context_parallel_size", None) or 1
    if any(getattr(config, f"{kind}_context_parallel", False) for kind in ("dynamic", "hybrid")):
        chunks = 2 * ranks * int(config.data_parallel_size)
    else:
        chunks = 2 * ranks if ranks > 1 else 1
    return chunks * (getattr(config, "sequence_parallel_size", None) or 1)
