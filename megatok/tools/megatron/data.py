"""Opening the data that a Megatron job names, and holding it against the job's tokenizer."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatok.data.blends.regrouping import Member, open_blend
from megatok.data.store import names
from megatok.data.store.checks.combining import check_made_alike
from megatok.data.store.checks.fit import check_dataset_fit
from megatok.data.store.datasets import Dataset, open_dataset
from megatok.data.store.folder import is_dataset_folder
from megatok.data.store.manifest import Manifest
from megatok.errors import ConfigError, FileError, MegatokError, MismatchError, first_few
from megatok.io import storage
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")

Blend = tuple[list[str], list[float] | None]
"""Megatron's form: the paths, and their weights if they have any."""

SPLITS = ("training", "validation", "test")
ALL_SPLITS = "all splits"


def blends_in(args: Namespace) -> dict[str, Blend]:
    """Those that the arguments name, in any of Megatron's five ways."""
    if not hasattr(args, "data_path") or getattr(args, "mock_data", False):
        return {}
    from megatron.training.utils import get_blend_and_blend_per_split

    return named_blends(*get_blend_and_blend_per_split(args))


def named_blends(blend: Any, per_split: Any) -> dict[str, Blend]:
    given = {ALL_SPLITS: blend, **dict(zip(SPLITS, per_split or (), strict=False))}
    return {name: each for name, each in given.items() if each and each[0]}


def data_paths(args: Namespace) -> list[str]:
    return list(dict.fromkeys(path for paths, _ in blends_in(args).values() for path in paths))


def open_blends(blends: dict[str, Blend]) -> dict[str, list[Member]]:
    return {name: open_blend(*blend, open_tokenized) for name, blend in blends.items()}


def open_tokenized(path: str) -> Dataset | None:
    """None for what only the script can read, such as JSON Lines or a folder of images."""
    is_ours = False
    try:
        is_ours = storage.exists(f"{path}.idx") or is_dataset_folder(path)
        if is_ours or not (storage.exists(path) or Path(path).is_dir()):
            return open_dataset(path)
    except MegatokError:
        # Megatron may reach a store that we cannot, but it would take ids with masks for text.
        if is_ours or names.is_part(path) or names.mask_prefix(path) or names.ids_prefix(path):
            raise
    return None


def check_data(members: Sequence[Member], tokenizer: Tokenizer | None, args: Namespace) -> bool:
    """Refuse data that the job would train wrongly on. Gives whether it comes with masks."""
    is_sft = getattr(args, "sft", False)
    allow_mismatch = getattr(args, "allow_tokenizer_mismatch", False)
    opened = {member.paths[0]: member.dataset for member in members}

    def checked(dataset: Dataset | None) -> Manifest | None:
        if dataset is None:
            return None
        return _checked_manifest(dataset, tokenizer, len(opened), allow_mismatch=allow_mismatch)

    manifests = storage.overlapped(checked, list(opened.values()), at=next(iter(opened), ""))
    contents: dict[str, str | None] = {}
    unchecked = []
    for (path, dataset), manifest in zip(opened.items(), manifests, strict=True):
        contents[path] = _content(dataset, manifest) if dataset else None
        if dataset and not dataset.tokens:
            raise FileError(f"{path} holds no tokens. Leave it out, or preprocess it.")
        if not manifest and (dataset or not is_sft):
            unchecked.append(path)
    if unchecked:
        logger.warning(
            "%d of %d data paths have no manifest here, so their tokenizer is not checked: %s",
            len(unchecked),
            len(opened),
            first_few(unchecked, 1),
        )
    has_masks = _check_contents(contents, is_sft=is_sft)
    if not getattr(args, "allow_mixed_data", True):  # only launch has a flag to override this
        check_made_alike(dict(zip(opened, manifests, strict=True)))
    return has_masks


def _checked_manifest(
    dataset: Dataset, tokenizer: Tokenizer | None, among: int, *, allow_mismatch: bool
) -> Manifest | None:
    manifest = None
    try:
        if (manifest := dataset.manifest) and tokenizer:
            _check_fit(dataset, manifest, tokenizer, among)
    except (FileError, MismatchError) as error:  # another tool may have left a PREFIX.json
        if not allow_mismatch:
            raise
        logger.warning("Going on, as --allow-tokenizer-mismatch says: %s", error)
    return manifest


def _check_fit(dataset: Dataset, manifest: Manifest, tokenizer: Tokenizer, among: int) -> None:
    try:
        check_dataset_fit(dataset, tokenizer, among=among)
    except MismatchError as error:
        made_by, compat = manifest.tokenizer, tokenizer.context.megatron_compat
        is_alike = made_by.tokenizer_type == tokenizer.context.tokenizer_type
        if is_alike and compat and made_by.megatron_compat != compat:
            raise MismatchError(
                f"{error} For this job, preprocess the data again with --megatron-compat {compat}."
            ) from error
        raise


def _content(dataset: Dataset, manifest: Manifest | None) -> str:
    """Raises for a mask, and for ids that have lost theirs."""
    if dataset.masks:
        dataset.check_not_pairs()
        return "ids"
    content = manifest.content if manifest else "text"
    if content == "mask" or (not manifest and dataset.has_ids_beside):
        raise ConfigError(f"{dataset.name} is a loss mask, not tokens. Give the ids beside it.")
    if content == "ids":
        raise ConfigError(
            f"{dataset.name} cannot be trained on without its loss mask, the .bin and .idx files "
            "whose name has _mask where its own has _ids. Put them beside it."
        )
    return content


def _check_contents(contents: dict[str, str | None], *, is_sft: bool) -> bool:
    """Whether the data comes with masks. A path's content is None if it is not tokenized."""
    with_masks = [path for path, content in contents.items() if content == "ids"]
    others = [path for path, content in contents.items() if content != "ids"]
    if with_masks and not is_sft:
        raise ConfigError(
            f"{with_masks[0]} comes with a loss mask, which this job would ignore: it would train "
            "on the prompts too. Run it as 'megatok launch SCRIPT --sft ...'."
        )
    if with_masks and others:
        raise ConfigError(
            f"{with_masks[0]} comes with a loss mask and {others[0]} does not, and one job "
            "reads one kind. Make both with 'megatok preprocess --conversations'."
        )
    if is_sft and (text := next((path for path in others if contents[path]), None)):
        raise ConfigError(
            f"--sft trains on conversations, but {text} is plain text without a loss mask. Drop "
            "--sft, or make the data with 'megatok preprocess --conversations'."
        )
    return bool(with_masks)
