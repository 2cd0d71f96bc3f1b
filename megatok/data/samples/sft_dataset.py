"""Ids and their loss mask, shifted and packed into the rows that Megatron's `--sft` path reads."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.checks import whole_number
from megatok.data.samples.packing import pack
from megatok.data.store.manifest import check_fit, read_manifest
from megatok.data.store.reader import IndexedReader
from megatok.errors import ConfigError, FileError, import_extra
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")


class PackedSFTDataset(torch.utils.data.Dataset[dict[str, "torch.Tensor"]]):
    """Whole samples packed into rows. No sample is cut, and each is seen once in an epoch.

    Args:
        prefix: The path of the ids without .bin, which ends in `_ids`. The mask lies beside it.
        tokenizer: It gives `pad`, and is checked against the manifest unless `check_tokenizer`
            is off.
        documents: The numbers of the records to use, such as a split's. By default, all.
        num_samples: The number of rows. By default one epoch; later ones get a new order.
        multiple: Each sample is padded to a multiple of this, for context parallelism.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        tokenizer: Tokenizer,
        *,
        sequence_length: int,
        documents: ArrayLike | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        multiple: int = 1,
        check_tokenizer: bool = True,
    ) -> None:
        prefix = os.fspath(prefix)
        multiple, seed = whole_number("multiple", multiple, least=1), whole_number("seed", seed)
        if whole_number("sequence_length", sequence_length, least=1) % multiple:
            raise ConfigError(
                f"sequence_length is {sequence_length}. Give a positive multiple of {multiple}."
            )
        self._ids, self._mask = _open_pair(prefix)
        if check_tokenizer and (manifest := read_manifest(prefix)):
            check_fit(manifest, tokenizer, prefix)
        # The mask is by position, so a tokenizer without a pad may fill with any real id.
        self._pad = max(tokenizer.pad, 0)
        self._length, self._multiple, self._seed = sequence_length, multiple, seed

        samples = _sequences_of(self._ids, documents)
        if not len(samples):
            raise ConfigError(f"This part of {prefix} holds no samples. Give it a larger share.")
        lengths = self._ids.lengths[samples].astype(np.int64)
        if too_long := np.count_nonzero(lengths > sequence_length):
            raise ConfigError(
                f"{too_long:,} sample(s) of {prefix} are longer than the sequence length of "
                f"{sequence_length}, up to {lengths.max():,}. Raise that, or preprocess with "
                f"--max-length {sequence_length}."
            )
        # Shuffled, so that neighbours of equal length do not share a row.
        order = np.random.RandomState([seed]).permutation(len(samples))
        rows = pack(-(-lengths[order] // multiple) * multiple, sequence_length)
        self._members = samples[order][np.argsort(rows, kind="stable")]
        self._row_starts = np.concatenate([[0], np.bincount(rows).cumsum()])
        self.rows_per_epoch = len(self._row_starts) - 1
        self._size = self.rows_per_epoch
        if num_samples is not None:
            self._size = whole_number("num_samples", num_samples)
        self._orders: dict[int, NDArray[np.int64]] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, "torch.Tensor"]:
        row = self._row_at(range(self._size)[index])
        length = self._length
        tokens, labels = np.full((2, length), self._pad, np.int64)
        loss_mask = np.zeros(length, np.float32)
        starts, start = [], 0
        for sample in self._members[self._row_starts[row] : self._row_starts[row + 1]].tolist():
            ids, trained = self._ids[sample].astype(np.int64), self._mask[sample][1:] != 0
            last = start + len(ids) - 1  # it has no label: what follows is another sample
            tokens[start : last + 1] = ids
            labels[start:last] = np.where(trained, ids[1:], IGNORE_INDEX)
            loss_mask[start:last] = trained
            starts.append(start)
            start += -(-len(ids) // self._multiple) * self._multiple

        # As in Megatron, the padding belongs to the last sample, and `cu_seqlens` repeats its
        # last entry up to a fixed size, so that rows can be stacked.
        cu_seqlens = np.full(length + 1, length, np.int32)
        cu_seqlens[: len(starts)] = starts
        sizes = np.diff(cu_seqlens[: len(starts) + 1])
        return {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(labels),
            "loss_mask": torch.from_numpy(loss_mask),
            "position_ids": torch.from_numpy(np.arange(length) - np.repeat(starts, sizes)),
            "cu_seqlens": torch.from_numpy(cu_seqlens),
            "max_seqlen": torch.tensor(int(sizes.max()), dtype=torch.int32),
        }

    def _row_at(self, index: int) -> int:
        epoch, place = divmod(index, self.rows_per_epoch)
        if epoch not in self._orders:
            # RandomState's stream is frozen, so a resumed job sees the same rows under any numpy.
            shuffled = np.random.RandomState([self._seed, epoch]).permutation(self.rows_per_epoch)
            self._orders = {epoch: shuffled}
        return int(self._orders[epoch][place])


class MegatronPackedSFTDataset(PackedSFTDataset):
    """The same, in the form that Megatron's `BlendedMegatronDatasetBuilder` builds."""

    def __init__(
        self,
        dataset: IndexedReader,
        dataset_path: str,
        indices: NDArray[np.int32] | None,
        num_samples: int | None,
        index_split: Any,
        config: Any,
    ) -> None:
        if indices is None:
            raise ConfigError("Packed samples have no cache. Drop --dataloader-fast-cache-load.")
        self.index_split, self.config = index_split, config
        length = getattr(config, "packed_sequence_length", None) or config.sequence_length
        multiple = _alignment(config)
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
        self.unique_identifiers = {
            "class": "megatok.PackedSFTDataset",
            "dataset_path": dataset_path,
            "index_split": index_split.name,
            "rows": [self.rows_per_epoch, len(self), length, multiple],
            "random_seed": config.random_seed,
        }

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> IndexedReader:
        return _open_pair(dataset_path)[0]

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: IndexedReader) -> int:
        return len(low_level_dataset.document_index) - 1


def _alignment(config: Any) -> int:
    """What a sample's length must divide by, to be shared among context and sequence ranks."""
    ranks: int = getattr(config, "context_parallel_size", None) or 1
    if any(getattr(config, f"{kind}_context_parallel", False) for kind in ("dynamic", "hybrid")):
        chunks = 2 * ranks * int(config.data_parallel_size)
    else:
        chunks = 2 * ranks if ranks > 1 else 1
    return chunks * (getattr(config, "sequence_parallel_size", None) or 1)


def _open_pair(prefix: str) -> tuple[IndexedReader, IndexedReader]:
    mask_prefix = f"{prefix.removesuffix('_ids')}_mask"
    if not prefix.endswith("_ids") or not Path(f"{mask_prefix}.idx").exists():
        raise FileError(
            f"{prefix} has no loss mask beside it. Give the path ending in _ids that "
            "'megatok preprocess --conversations' wrote, and keep the _mask files with it."
        )
    ids, mask = IndexedReader(prefix), IndexedReader(mask_prefix)
    if mask.dtype != np.uint8 or not np.array_equal(ids.lengths, mask.lengths):
        raise FileError(
            f"{mask_prefix} is not the mask of {prefix}: their samples differ in number or length. "
            "Take both from one run of 'megatok preprocess'."
        )
    return ids, mask


def _sequences_of(reader: IndexedReader, documents: ArrayLike | None) -> NDArray[np.int64]:
    """The non-empty sequences of `documents`, so that one record never spans two splits."""
    counts = np.diff(reader.document_index)
    chosen = np.zeros(len(counts), np.bool_)
    try:
        chosen[slice(None) if documents is None else np.asarray(documents, np.int64)] = True
    except IndexError as error:
        raise ConfigError(f"There are {len(counts):,} documents: {error}.") from error
    return np.flatnonzero(chosen.repeat(counts) & (reader.lengths > 0))
