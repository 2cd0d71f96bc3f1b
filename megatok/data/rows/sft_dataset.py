"""Ids and their loss mask, packed into rows for Megatron's `--sft` path or for transformers."""

import os
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.checks import whole_number
from megatok.data.rows.calling_trainer import Training, calling_trainer
from megatok.data.rows.isolation import check_now, guard
from megatok.data.rows.packing import pack
from megatok.data.rows.served import Served
from megatok.data.rows.transformers_rows import check_loaders_collator, model_inputs
from megatok.data.store.checks.fit import check_dataset_fit
from megatok.data.store.reader import IndexedReader
from megatok.data.store.sources import Source
from megatok.errors import ConfigError, FileError, import_extra
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.layout import IGNORE_INDEX

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")


class PackedRecord(NamedTuple):
    """The record behind the sample that takes a row's positions from `start` up to `stop`."""

    document: int
    source: Source | None
    start: int
    stop: int


class PackedImage(NamedTuple):
    """An image whose placeholder tokens take a row's positions from `start` up to `stop`."""

    path: str | None
    """As the record spells it. None if the record holds the picture itself."""
    start: int
    stop: int


class _Slot(NamedTuple):
    sequence: int
    start: int
    stop: int


class PackedSFTDataset(torch.utils.data.Dataset[MutableMapping[str, "torch.Tensor"]]):
    """Whole samples packed into rows. No sample is cut, and each is seen once in an epoch.

    Args:
        prefix: A path or URL: of the ids without .bin, which ends in `_ids`, of a set of such
            shards, or of a dataset folder. The mask lies beside the ids.
        tokenizer: It gives `pad`, and is checked against the manifest unless `check_tokenizer`
            is off.
        format: Whom the rows are for. Megatron wants its labels shifted, while a transformers
            model shifts them itself.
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
        format: Literal["megatron", "transformers"] = "megatron",
        documents: ArrayLike | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        multiple: int = 1,
        check_tokenizer: bool = True,
    ) -> None:
        prefix = os.fspath(prefix)
        if format not in ("megatron", "transformers"):
            raise ConfigError(f"format is {format!r}. Give megatron or transformers.")
        multiple, seed = whole_number("multiple", multiple, least=1), whole_number("seed", seed)
        if whole_number("sequence_length", sequence_length, least=1) % multiple:
            raise ConfigError(
                f"sequence_length is {sequence_length}. Give a positive multiple of {multiple}."
            )
        self._ids, self._mask = self._open(prefix)
        self._ids.dataset.check_not_pairs()
        if check_tokenizer:
            check_dataset_fit(self._ids.dataset, tokenizer)
        # The mask is by position, so a tokenizer without a pad may fill with any real id.
        # A stock transformers model lacks a pad that we have added.
        self._pad, self._format = max(tokenizer.pad, 0) if format == "megatron" else 0, format
        self._length, self._multiple, self._seed = sequence_length, multiple, seed
        self._served = (
            Served.of(self._ids.dataset, tokenizer) if format == "transformers" else Served()
        )
        if not check_tokenizer:
            self._served = self._served._replace(vocabularies=())

        self._members, self._row_starts = self._packed(documents)
        self.rows_per_epoch = len(self._row_starts) - 1
        self._size = self.rows_per_epoch
        if num_samples is not None:
            self._size = whole_number("num_samples", num_samples)
        self._orders: dict[int, NDArray[np.int64]] = {}

    def __len__(self) -> int:
        self._meet_trainer()
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        """As a loader's workers are spawned."""
        self._meet_trainer()
        return vars(self)

    def __getitem__(self, index: int) -> MutableMapping[str, "torch.Tensor"]:
        self._meet_trainer()  # a Subset asks for no length
        slots, length = self._slots(index), self._length
        tokens, targets = np.full(length, self._pad, np.int64), np.full(length, IGNORE_INDEX)
        for sequence, start, stop in slots:
            tokens[start:stop] = self._ids[sequence]
            # A sample's first id is never a target: what comes before it is another sample.
            trained = self._mask[sequence][1:] != 0
            targets[start + 1 : stop] = np.where(trained, tokens[start + 1 : stop], IGNORE_INDEX)

        # As in Megatron, padding belongs to the sample before it.
        starts = [slot.start for slot in slots]
        sizes = np.diff([*starts, length])
        positions = np.arange(length) - np.repeat(starts, sizes)
        if self._format == "transformers":
            row = model_inputs(*map(torch.from_numpy, (tokens, targets, positions)))
            check_loaders_collator(row)
            return row

        labels, loss_mask = np.full(length, self._pad, np.int64), np.zeros(length, np.float32)
        for _, start, stop in slots:
            labels[start : stop - 1] = targets[start + 1 : stop]
        loss_mask[:-1] = targets[1:] != IGNORE_INDEX
        return {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(labels),
            "loss_mask": torch.from_numpy(loss_mask),
            "position_ids": torch.from_numpy(positions),
            "cu_seqlens": torch.from_numpy(self._cu_seqlens(starts)),
            "max_seqlen": torch.tensor(int(sizes.max()), dtype=torch.int32),
        }

    def records(self, index: int) -> list[PackedRecord]:
        """Where each sample of a row came from, in the row's order."""
        found = []
        for sequence, start, stop in self._slots(index):
            document = self._ids.document_of(sequence)
            found.append(PackedRecord(document, self._ids.source(document), start, stop))
        return found

    def images(self, index: int) -> list[PackedImage]:
        """The images of a row, in the order in which a model expects their pixels."""
        found = []
        for slot, record in zip(self._slots(index), self.records(index), strict=True):
            if record.source is None:
                raise FileError(
                    f"{self._ids.prefix} has no record of its sources, and so none of its images. "
                    "Keep the .sources file with it, or preprocess again."
                )
            fields = record.source.fields
            if "image_positions" in fields:
                sample = slot.sequence - self._ids.document_index[record.document]
                # A sample that was cut, or is an early turn, holds only the first images.
                held = zip(fields["images"], fields["image_positions"][sample], strict=False)
                for path, (start, stop) in held:
                    found.append(PackedImage(path, slot.start + start, slot.start + stop))
        return found

    def check_model(self, model: Any, *, batch_size: int = 1) -> None:
        """Let a model take rows outside `Trainer`. MismatchError if its samples would mingle."""
        check_now(model, whole_number("batch_size", batch_size, least=1))
        self._served.teach_stops(model)

    def _meet_trainer(self) -> None:
        if not (training := calling_trainer()):
            return
        if self._format != "transformers":
            raise ConfigError(
                f"These rows are Megatron's, which {type(training.trainer).__name__} does not "
                'take. Give PackedSFTDataset format="transformers".'
            )
        if training.trains_on(self):
            self._served.check_template(training)
        self._served.check_vocabulary(training)
        self._prepare(training)

    def _prepare(self, training: Training) -> None:
        guard(training.model)
        self._served.teach_stops(training.model)
        if training.trains_on(self):
            self._served.teach_date(training)

    def _open(self, prefix: str) -> tuple[IndexedReader, IndexedReader]:
        ids = IndexedReader(prefix)
        if ids.mask is None:
            raise FileError(
                f"{prefix} has no loss mask beside it. Give the folder, or the path ending in "
                "_ids, that 'megatok preprocess --conversations' wrote, and keep the _mask files "
                "with it."
            )
        return ids, ids.mask

    def _packed(self, documents: ArrayLike | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sequences row after row, and where each row starts among them."""
        prefix, multiple = self._ids.prefix, self._multiple
        samples = _sequences_of(self._ids, documents)
        if not len(samples):
            raise ConfigError(f"This part of {prefix} holds no samples. Give it a larger share.")
        lengths = self._ids.lengths[samples].astype(np.int64)
        if too_long := np.count_nonzero(lengths > self._length):
            raise ConfigError(
                f"{too_long:,} sample(s) of {prefix} are longer than the sequence length of "
                f"{self._length}, up to {lengths.max():,}. Raise that, or preprocess with "
                f"--max-length {self._length}."
            )
        # Shuffled, so that neighbours of equal length do not share a row.
        order = np.random.RandomState([self._seed]).permutation(len(samples))
        rows = pack(-(-lengths[order] // multiple) * multiple, self._length)
        members = samples[order][np.argsort(rows, kind="stable")]
        return members, np.concatenate([[0], np.bincount(rows).cumsum()])

    def _slots(self, index: int) -> list[_Slot]:
        epoch, place = divmod(range(self._size)[index], self.rows_per_epoch)
        row = self._order_in(epoch)[place]
        slots, start = [], 0
        for sequence in self._members[self._row_starts[row] : self._row_starts[row + 1]].tolist():
            size = self._ids.length_of(sequence)
            slots.append(_Slot(sequence, start, start + size))
            start += -(-size // self._multiple) * self._multiple
        return slots

    def _order_in(self, epoch: int) -> NDArray[np.int64]:
        if epoch not in self._orders:
            # RandomState's stream is frozen, so a resumed job sees the same rows under any numpy.
            shuffled = np.random.RandomState([self._seed, epoch]).permutation(self.rows_per_epoch)
            self._orders = {epoch: shuffled}
        return self._orders[epoch]

    def _cu_seqlens(self, starts: list[int]) -> NDArray[np.int32]:
        """The last entry is repeated up to a fixed size, so that rows can be stacked."""
        boundaries = np.full(self._length + 1, self._length, np.int32)
        boundaries[: len(starts)] = starts
        return boundaries


def _prepare_before_fork() -> None:
    """Behind a `Subset`, only a loader's workers ever call the rows, and the model is not there."""
    if training := calling_trainer():
        for rows in training.datasets:
            if isinstance(rows, PackedSFTDataset):
                rows._prepare(training)


os.register_at_fork(before=_prepare_before_fork)


def _sequences_of(reader: IndexedReader, documents: ArrayLike | None) -> NDArray[np.int64]:
    """The non-empty sequences of `documents`, so that one record never spans two splits."""
    counts = np.diff(reader.document_index)
    chosen = np.zeros(len(counts), np.bool_)
    try:
        chosen[slice(None) if documents is None else np.asarray(documents, np.int64)] = True
    except IndexError as error:
        raise ConfigError(f"There are {len(counts):,} documents: {error}.") from error
    return np.flatnonzero(chosen.repeat(counts) & (reader.lengths > 0))
