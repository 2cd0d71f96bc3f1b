"""Holding the data paths of a Megatron job against its tokenizer."""

import inspect
import logging
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from megatok.data.store import names
from megatok.data.store.datasets import Dataset, open_dataset
from megatok.data.store.folder import is_dataset_folder
from megatok.data.store.manifest import Manifest, check_fit
from megatok.errors import ConfigError, FileError, MegatokError, MismatchError
from megatok.io import storage
from megatok.tokenizer.base import Tokenizer

logger = logging.getLogger("megatok")


class CheckedData(NamedTuple):
    has_masks: bool
    sizes: dict[str, int]
    """For each prefix, how many things `--split` divides: records if masked, else sequences."""

    @property
    def size(self) -> list[int]:
        """The number of prefixes, and of those things in all. Moving the data keeps both."""
        return [len(self.sizes), sum(self.sizes.values())]


def data_paths(args: Namespace) -> list[str]:
    """Every path that the arguments name, in any of Megatron's five ways."""
    if not hasattr(args, "data_path") or getattr(args, "mock_data", False):
        return []
    from megatron.training.utils import get_blend_and_blend_per_split

    blend, per_split = inspect.unwrap(get_blend_and_blend_per_split)(args)  # with folders whole
    blends = filter(None, [blend, *(per_split or ())])
    return list(dict.fromkeys(path for paths, _ in blends for path in paths))


def open_tokenized(path: str) -> Dataset | None:
    """None for what only the script can read, such as JSON Lines or a folder of images."""
    is_ours = False
    try:
        is_ours = storage.exists(f"{path}.idx") or is_dataset_folder(path)
        if is_ours or not (storage.exists(path) or Path(path).is_dir()):
            return open_dataset(path)
    except MegatokError:
        # Megatron may reach a store that we cannot, but it would take ids with masks for text.
        if is_ours or names.mask_prefix(path) or names.ids_prefix(path):
            raise
    return None


def check_data(args: Namespace, tokenizer: Tokenizer) -> CheckedData:
    """Refuse data that the job would train wrongly on."""
    return check_paths(
        data_paths(args),
        tokenizer,
        is_sft=getattr(args, "sft", False),
        allow_mismatch=getattr(args, "allow_tokenizer_mismatch", False),
    )


def check_paths(
    paths: list[str], tokenizer: Tokenizer, *, is_sft: bool, allow_mismatch: bool
) -> CheckedData:
    opened = storage.overlapped(open_tokenized, paths, at=paths[0]) if paths else []
    contents: dict[str, str | None] = {}
    unchecked = []
    for path, dataset in zip(paths, opened, strict=True):
        manifest, contents[path] = None, None
        if dataset:
            manifest = _checked_manifest(dataset, tokenizer, allow_mismatch=allow_mismatch)
            contents[path] = _content(dataset, manifest)
        if not manifest and (dataset or not is_sft):
            unchecked.append(path)
    if unchecked:
        logger.warning(
            "%d of %d data paths have no manifest here, so their tokenizer is not checked: %s%s",
            len(unchecked),
            len(paths),
            unchecked[0],
            ", ..." if unchecked[1:] else "",
        )
    has_masks = _check_contents(contents, is_sft=is_sft)
    pairs = [pair for dataset in opened if dataset for pair in dataset.pairs]
    sizes = {pair.prefix: pair.documents if has_masks else pair.sequences for pair in pairs}
    return CheckedData(has_masks, sizes)


def _checked_manifest(
    dataset: Dataset, tokenizer: Tokenizer, *, allow_mismatch: bool
) -> Manifest | None:
    manifest = None
    try:
        if manifest := dataset.manifest:
            _check_fit(manifest, tokenizer, dataset.name)
    except (FileError, MismatchError) as error:  # another tool may have left a PREFIX.json
        if not allow_mismatch:
            raise
        logger.warning("Going on, as --allow-tokenizer-mismatch says: %s", error)
    return manifest


def _check_fit(manifest: Manifest, tokenizer: Tokenizer, path: str) -> None:
    try:
        check_fit(manifest, tokenizer, path)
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
    prefix = dataset.pairs[0].prefix
    if dataset.masks:
        return "ids"
    ids = names.ids_prefix(prefix)
    content = manifest.content if manifest else "text"
    if content == "mask" or (not manifest and ids and storage.exists(f"{ids}.idx")):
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
