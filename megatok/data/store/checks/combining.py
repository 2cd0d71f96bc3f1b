"""Checks on datasets that are to be merged or blended."""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise

import msgspec

from megatok.data.store.checks.repeats import check_no_repeats
from megatok.data.store.datasets import Dataset
from megatok.data.store.manifest import Manifest, TokenizerRecord, differences
from megatok.errors import MismatchError
from megatok.tokenizer.core.fingerprint import IDS_PER_DIGEST

logger = logging.getLogger("megatok")


def check_together(
    datasets: Sequence[Dataset],
    *,
    allow_tokenizer_mismatch: bool,
    allow_repeats: bool,
    allow_mixed_data: bool,
    may_append: bool = False,
) -> None:
    """With `may_append`, one tokenizer may have more ids than another, as in a job."""
    if len(datasets) < 2:
        return
    if not allow_tokenizer_mismatch:
        _check_one_tokenizer(datasets, may_append=may_append)
    if not allow_mixed_data:
        check_made_alike({each.name: each.manifest for each in datasets})
    if not allow_repeats:
        check_no_repeats(datasets)


def check_made_alike(manifests: Mapping[str, Manifest | None]) -> None:
    """Raise unless the documents of these datasets, by name, start, end and are cut alike."""
    forms: dict[str, str] = {}
    for name, manifest in manifests.items():
        if manifest and (form := _form(manifest)):
            forms.setdefault(form, name)
    if len(forms) > 1:
        described = "; ".join(f"{name} has {form}" for form, name in forms.items())
        raise MismatchError(
            f"These datasets are not made alike: {described}. Preprocess them with the same "
            "flags, or add --allow-mixed-data if that is meant."
        )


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


def _form(manifest: Manifest) -> str | None:
    """None where it is unknown: records of ids, for one, bring their own BOS and eod."""
    policy, made_by = manifest.policy, manifest.tokenizer
    if policy is None or policy.samples:
        return None
    before = ["BOS" if each == made_by.bos else f"id {each}" for each in policy.prefix]
    after = ["eod" if each == made_by.eod else f"id {each}" for each in policy.suffix]
    before, after = ["BOS"] * policy.prepend_bos + before, after + ["eod"] * policy.append_eod
    traits = [f"{', '.join(after) or 'no eod'} after each document"]
    if before:
        traits.append(f"{', '.join(before)} before it")
    if policy.sentences:
        traits.append("sentences as sequences")
    return " and ".join(traits)
