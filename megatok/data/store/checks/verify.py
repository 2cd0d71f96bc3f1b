"""Checking a finished dataset, in constant memory."""

import numpy as np

from megatok.data.store.checks.fit import check_not_outdated
from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import Manifest, check_fit
from megatok.data.store.pairs import Pair, check_mask
from megatok.errors import MismatchError
from megatok.tokenizer.base import Tokenizer

_CHECKS = (
    "structure",
    "counts",
    "checksums",
    "tokenizer",
    "id range",
    "no negative id",
    "sources",
    "loss mask",
)


def verify(
    dataset: Dataset, tokenizer: Tokenizer | None, *, allow_tokenizer_mismatch: bool = False
) -> list[str]:
    """The checks that could be made on all of it. Raises at the first fault."""
    vocab_size = tokenizer.vocab_size if tokenizer else None
    passed = set()
    if tokenizer and dataset.manifest and not allow_tokenizer_mismatch:
        check_fit(dataset.manifest, tokenizer, dataset.name)
        passed.add("tokenizer")
    passed |= set.intersection(*(_verify_pair(pair, vocab_size) for pair in dataset.pairs))
    if not any(pair.tokens for pair in dataset.pairs):
        raise MismatchError(
            f"{dataset.name} has no tokens, and Megatron cannot open such a dataset. Check what "
            "it was made from, and make it again."
        )
    if dataset.masks:
        for pair, mask in zip(dataset.pairs, dataset.masks, strict=True):
            check_mask(pair, mask)
            _verify_pair(mask, 2)
        passed.add("loss mask")
    elif not (dataset.content == "mask" and dataset.has_ids_beside):
        dataset.check_not_half()
    if tokenizer and "tokenizer" in passed:  # last, since it decodes ids
        check_not_outdated(dataset, tokenizer)
    return sorted(passed, key=_CHECKS.index)


def _verify_pair(pair: Pair, limit: int | None) -> set[str]:
    pair.sections.check()
    passed, manifest = {"structure"}, pair.manifest
    if manifest:
        _check_counts(pair, manifest)
        pair.check_checksum("idx")
        passed |= {"counts", "checksums"}
        limit = 2 if manifest.content == "mask" else limit or manifest.tokenizer.vocab_size
    if pair.sections.modes is None:
        _check_ids(pair, limit)
        passed.add("id range" if limit else "no negative id")
    else:  # an image's sequence holds bytes, not ids
        pair.check_checksum("bin")
    if pair.open_sources():
        pair.check_checksum("sources")
        passed.add("sources")
    return passed


def _check_counts(pair: Pair, manifest: Manifest) -> None:
    counts = manifest.counts
    if (
        not counts.add_up()
        or (counts.documents, counts.sequences) != (pair.documents, pair.sequences)
        or manifest.dtype != pair.sections.tokens.dtype.name
    ):
        raise MismatchError(
            f"The counts in {pair.prefix}.json do not add up, or are not those of the index. "
            "Copy or make the dataset again."
        )


def _check_ids(pair: Pair, limit: int | None) -> None:
    """One pass serves the checksum too. If that is wrong, it is the better thing to be told."""
    done, outside = 0, None
    for block in pair.checked_blocks("bin"):
        ids = np.frombuffer(block, pair.sections.tokens.dtype)
        if outside is None and (ids.min() < 0 or (limit and ids.max() >= limit)):
            place = int(ids.argmin() if ids.min() < 0 else ids.argmax())
            outside = f"Token {done + place:,} of {pair.prefix}.bin is {ids[place]}"
        done += len(ids)
    if outside:
        of_size = f" of {limit:,}" if limit else ""
        raise MismatchError(
            f"{outside}, outside the vocabulary{of_size}. Is this the right tokenizer?"
        )
