"""Whether a model with this tokenizer may be trained on a dataset."""

from collections.abc import Iterable

import numpy as np

from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import check_fit
from megatok.data.store.reader import IndexedReader
from megatok.errors import MismatchError
from megatok.io import storage
from megatok.tokenizer.base import Tokenizer

_SAMPLES_IN_ALL, _MOST_SAMPLES, _FEWEST_SAMPLES = 1024, 64, 4
_SAMPLE_TOKENS = 1024


def check_dataset_fit(dataset: Dataset, tokenizer: Tokenizer, *, among: int = 1) -> None:
    """Raise unless the ids mean the same to `tokenizer`, and it would give them again."""
    if dataset.manifest:
        check_fit(dataset.manifest, tokenizer, dataset.name)
        check_not_outdated(dataset, tokenizer, among=among)


def check_not_outdated(dataset: Dataset, tokenizer: Tokenizer, *, among: int = 1) -> None:
    """A tokenizer that appends ids keeps the old ones' meaning, but may use its new ones instead.

    That is tried on a sample, which is smaller for a dataset `among` many.
    """
    manifest = dataset.manifest
    if manifest is None or manifest.content == "mask":
        return
    first_new = manifest.tokenizer.vocab_size
    if tokenizer.vocab_size == first_new:
        return
    beginnings = sampled_beginnings(dataset, among=among)
    texts = (tokenizer.detokenize(ids, skip_special_tokens=True) for ids in beginnings)
    if new_ids := first_new_ids(map(tokenizer.encode_text, texts), first_new=first_new):
        raise MismatchError(
            f"{dataset.name} was tokenized before the ids from {first_new:,} were added, and "
            f"{len(new_ids)} of {len(beginnings)} sampled texts now get such ids, as for "
            f"{tokenizer.detokenize(new_ids[:1])!r}. The model would not learn them there. "
            "Preprocess it again with this tokenizer. In a command, --allow-tokenizer-mismatch "
            "overrides this check."
        )


def sampled_beginnings(dataset: Dataset, *, among: int = 1) -> list[list[int]]:
    """The first ids of sequences from all over the dataset."""
    wanted = min(max(_SAMPLES_IN_ALL // among, _FEWEST_SAMPLES), _MOST_SAMPLES, dataset.sequences)
    reader = IndexedReader(dataset)

    def beginning(sequence: int) -> list[int]:
        length = min(reader.length_of(sequence), _SAMPLE_TOKENS)
        return list(reader.get(sequence, 0, length).tolist())

    spread = np.linspace(0, dataset.sequences - 1, wanted).astype(int).tolist()
    return list(storage.overlapped(beginning, spread, at=dataset.name))


def first_new_ids(samples: Iterable[list[int]], *, first_new: int) -> list[int]:
    """For each sample that has an id from `first_new` on, the first such id."""
    firsts = (next((each for each in ids if each >= first_new), None) for ids in samples)
    return [each for each in firsts if each is not None]
