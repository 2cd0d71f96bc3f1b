"""Checks on datasets that are to be merged or blended."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec

from megatok.data.store import names
from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import Policy, TokenizerRecord, differences
from megatok.errors import MismatchError
from megatok.io import storage
from megatok.tokenizer.core.fingerprint import IDS_PER_DIGEST

logger = logging.getLogger("megatok")

_SAME_INPUT = "were made from the same input"


def check_together(
    datasets: Sequence[Dataset], *, allow_tokenizer_mismatch: bool, may_append: bool = False
) -> None:
    """Refuse mixed tokenizers. What else is doubled or mixed may be meant, and gets a warning.

    With `may_append`, one tokenizer may have more ids than another, as in a job.
    """
    if len(datasets) < 2:
        return
    if not allow_tokenizer_mismatch:
        _check_one_tokenizer(datasets, may_append=may_append)
    _warn_of_repeats(datasets)
    _warn_of_mixed_forms(datasets)


def _check_one_tokenizer(datasets: Sequence[Dataset], *, may_append: bool) -> None:
    known = [(each.name, each.manifest.tokenizer) for each in datasets if each.manifest]
    if may_append:  # each is held against the next larger
        known.sort(key=lambda each: each[1].vocab_size)
    for (name, smaller), (other, larger) in pairwise(known):
        is_appended = may_append and smaller.vocab_size < larger.vocab_size
        compared = _comparable(smaller, larger) if is_appended else (smaller, larger)
        if found := differences(*compared):
            raise MismatchError(
                f"{name} and {other} were made by different tokenizers: {found}. "
                "Preprocess one again; --allow-tokenizer-mismatch overrides this check."
            )
        if is_appended:
            logger.warning(
                "%a has more ids than %a. Only the job's tokenizer can show that both fit it: "
                "'megatok launch' checks that, and so does this command if you name it.",
                other,
                name,
            )
    if 0 < len(known) < len(datasets):
        unknown = next(each.name for each in datasets if not each.manifest)
        logger.warning("%a has no manifest, so its tokenizer cannot be checked.", unknown)


def _comparable(smaller: TokenizerRecord, larger: TokenizerRecord) -> list[TokenizerRecord]:
    """Both, cut to the runs of ids that both have a digest of."""
    runs = smaller.vocab_size // IDS_PER_DIGEST
    return [
        msgspec.structs.replace(
            each,
            vocab_size=runs * IDS_PER_DIGEST,
            vocabulary_digests=each.vocabulary_digests[:runs],
        )
        for each in (smaller, larger)
    ]


def _warn_of_repeats(datasets: Sequence[Dataset]) -> None:
    first_with: dict[object, Dataset] = {}
    for dataset in datasets:
        storage.overlapped(lambda pair: pair.manifest, dataset.pairs, at=dataset.name)
        for what, mark in _marks(dataset):
            first = first_with.setdefault(mark, dataset)
            if first is not dataset and (what != _SAME_INPUT or _run_of(first) != _run_of(dataset)):
                logger.warning(
                    "%a and %a %s, so documents may count twice.", first.name, dataset.name, what
                )
                break


def _warn_of_mixed_forms(datasets: Sequence[Dataset]) -> None:
    known = [(each, each.manifest.policy) for each in datasets if each.manifest]
    forms = {_form(each.content, policy): each for each, policy in reversed(known) if policy}
    if len(forms) > 1:
        described = [f"{each.name!a} has {form}" for form, each in forms.items()]
        logger.warning("These datasets are not made alike: %s.", "; ".join(described))


def _marks(dataset: Dataset) -> Iterator[tuple[str, object]]:
    """Things that two datasets would not share if their documents were all different."""
    for pair in dataset.pairs:
        yield "are the same files", storage.identity(pair.prefix)
        if (manifest := pair.manifest) and pair.tokens:
            key = manifest.policy.key if manifest.policy else None
            yield from ((_SAME_INPUT, (each, key)) for each in manifest.inputs if each.bytes)
            yield "hold the same tokens", manifest.xxh3_128.get("bin", pair.prefix)


def _run_of(dataset: Dataset) -> str:
    """Equal among the shards or parts of one run, which share inputs but no documents."""
    prefix = dataset.pairs[0].prefix
    folder, _ = storage.split(prefix)
    return folder if storage.split(folder)[1] == names.PARTS_FOLDER else names.without_shard(prefix)


def _form(content: str, policy: Policy) -> str:
    if content != "text":
        return "loss masks"
    traits = ["an eod after each document" if policy.append_eod else "no eod"]
    if policy.prefix or policy.suffix:
        traits.append(f"the ids {policy.prefix} before each text and {policy.suffix} after it")
    if policy.prepend_bos:
        traits.append("a BOS before each document")
    if policy.sentences:
        traits.append("sentences as sequences")
    return " and ".join(traits)
