"""Checking a finished dataset, in constant memory."""

import numpy as np

from megatok.data.store.datasets import Dataset
from megatok.data.store.indexed import Sections, byte_offsets, checksum, file_of
from megatok.data.store.manifest import check_fit
from megatok.errors import FileError, MismatchError
from megatok.tokenizer.base import Tokenizer


def verify(
    dataset: Dataset, tokenizer: Tokenizer | None, *, allow_tokenizer_mismatch: bool = False
) -> list[str]:
    """The checks that could be made. Raises at the first fault."""
    check_structure(dataset.sections)
    passed, manifest = ["structure"], dataset.manifest
    limit = tokenizer.vocab_size if tokenizer else None
    if manifest:
        _check_counts(dataset)
        check_checksums(dataset)
        passed += ["counts", "checksums"]
        if tokenizer and not allow_tokenizer_mismatch:
            check_fit(manifest, tokenizer, dataset.prefix)
            passed.append("tokenizer")
        limit = 2 if manifest.content == "mask" else limit or manifest.tokenizer.vocab_size
    if dataset.sections.modes is None:  # an image's sequence holds bytes, not ids
        _check_ids(dataset, limit)
        passed.append("id range" if limit else "no negative id")
    return passed


def check_structure(sections: Sections) -> None:
    def fail(what: str) -> FileError:
        return FileError(f"{sections.lengths.path} is damaged: {what}. Copy or make it again.")

    if any(chunk.min() < 0 for chunk in sections.lengths.chunks()):
        raise fail("a sequence has a negative length")
    expected = byte_offsets(sections.lengths, sections.tokens.dtype)
    if not all(map(np.array_equal, expected, sections.offsets.chunks())):
        raise fail("its sequences do not lie back to back")
    previous = 0
    for number, chunk in enumerate(sections.document_index.chunks()):
        if chunk[0] < previous or np.any(chunk[1:] < chunk[:-1]) or (number == 0 and chunk[0]):
            raise fail("its document boundaries do not count up from 0")
        previous = chunk[-1]
    if previous != sections.lengths.size:
        raise fail(f"its documents end at sequence {previous:,} of {sections.lengths.size:,}")


def check_checksums(dataset: Dataset) -> None:
    for suffix in ("bin", "idx") if dataset.manifest else ():
        assert dataset.manifest
        path = file_of(dataset.prefix, f".{suffix}")
        if checksum(path) != dataset.manifest.xxh3_128.get(suffix):
            raise FileError(
                f"{path} does not match its manifest's checksum. Copy or make it again."
            )


def _check_counts(dataset: Dataset) -> None:
    assert dataset.manifest
    counts, sections = dataset.manifest.counts, dataset.sections
    if (
        counts.sequences != sections.lengths.size
        or counts.documents != sections.document_index.size - 1
        or counts.documents != counts.written + counts.empty
        or counts.records != counts.documents + counts.skipped
        or dataset.manifest.dtype != sections.tokens.dtype.name
    ):
        raise MismatchError(
            f"The counts in {dataset.prefix}.json do not add up, or are not those of the index. "
            "Copy or make the dataset again."
        )


def _check_ids(dataset: Dataset, limit: int | None) -> None:
    done = 0
    for chunk in dataset.sections.tokens.chunks():
        if chunk.min() < 0 or (limit and chunk.max() >= limit):
            place = int(chunk.argmin() if chunk.min() < 0 else chunk.argmax())
            raise MismatchError(
                f"Token {done + place:,} of {dataset.prefix}.bin is {chunk[place]}, outside the "
                f"vocabulary{f' of {limit:,}' if limit else ''}. Is this the right tokenizer?"
            )
        done += len(chunk)
