"""Holding the data paths of a Megatron job against its tokenizer."""

import logging
import os
from argparse import Namespace

from megatok.data.store.manifest import Manifest, check_fit, read_manifest
from megatok.errors import ConfigError, FileError, MismatchError
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")


def data_prefixes(args: Namespace) -> list[str]:
    """Every dataset that the arguments name, in any of Megatron's five ways."""
    if not hasattr(args, "data_path") or getattr(args, "mock_data", False):
        return []
    from megatron.training.utils import get_blend_and_blend_per_split

    blend, per_split = get_blend_and_blend_per_split(args)
    blends = filter(None, [blend, *(per_split or ())])
    return list(dict.fromkeys(prefix for prefixes, _ in blends for prefix in prefixes))


def is_tokenized(prefix: str) -> bool:
    """Whether a data path holds ids. SFT and other datasets name a file of text instead."""
    return not os.path.isfile(prefix)  # noqa: PTH113 - it may be an object store's URL


def check_data(args: Namespace, tokenizer: Tokenizer) -> bool:
    """Refuse data that the job would train wrongly on. Returns whether it comes with masks."""
    allow_mismatch = getattr(args, "allow_tokenizer_mismatch", False)
    prefixes = data_prefixes(args)
    manifests = {
        prefix: _checked_manifest(prefix, tokenizer, allow_mismatch=allow_mismatch)
        for prefix in filter(is_tokenized, prefixes)
    }
    if unchecked := [prefix for prefix, manifest in manifests.items() if manifest is None]:
        logger.warning(
            "%d of %d data paths have no manifest here, so their tokenizer is not checked: %s%s",
            len(unchecked),
            len(prefixes),
            unchecked[0],
            ", ..." if unchecked[1:] else "",
        )
    with_masks: list[str] = []
    without_masks: list[str] = []
    for prefix in prefixes:
        manifest = manifests.get(prefix)
        content = manifest.content if manifest else _content_by_name(prefix)
        if content == "mask":
            raise ConfigError(f"{prefix} is a loss mask, not tokens. Give the path ending in _ids.")
        (with_masks if content == "ids" else without_masks).append(prefix)
    if with_masks:
        _check_masked(with_masks, without_masks, sft=getattr(args, "sft", False))
    return bool(with_masks)


def _checked_manifest(
    prefix: str, tokenizer: Tokenizer, *, allow_mismatch: bool
) -> Manifest | None:
    manifest = None
    try:
        if manifest := read_manifest(prefix):
            check_fit(manifest, tokenizer, prefix)
    except (FileError, MismatchError) as error:  # another tool may have left a PREFIX.json
        if not allow_mismatch:
            raise
        logger.warning("Going on, as --allow-tokenizer-mismatch says: %s", error)
    return manifest


def _check_masked(with_masks: list[str], without_masks: list[str], *, sft: bool) -> None:
    if not sft:
        raise ConfigError(
            f"{with_masks[0]} comes with a loss mask, which this job would ignore: it would train "
            "on the prompts too. Run it as 'megatok launch SCRIPT --sft ...'."
        )
    if without_masks:
        raise ConfigError(
            f"{with_masks[0]} comes with a loss mask and {without_masks[0]} does not, and one job "
            "reads one kind. Make both with 'megatok preprocess --conversations'."
        )
    for prefix in with_masks:
        if not _has_partner(prefix, "_ids", "_mask"):
            raise ConfigError(
                f"{prefix} cannot be trained on without its loss mask, the .bin and .idx files "
                "whose name ends in _mask where its own ends in _ids. Put them beside it."
            )


def _content_by_name(prefix: str) -> str:
    """For files that were copied without their manifests."""
    if _has_partner(prefix, "_ids", "_mask"):
        return "ids"
    return "mask" if _has_partner(prefix, "_mask", "_ids") else "text"


def _has_partner(prefix: str, own: str, other: str) -> bool:
    partner = prefix.removesuffix(own) + other
    files = (f"{partner}.bin", f"{partner}.idx")
    return prefix.endswith(own) and all(map(os.path.isfile, files))
