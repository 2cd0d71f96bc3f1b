"""The class that a saved folder's `tokenizer_metadata.json` names for `--tokenizer-metadata`."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from megatok.builders.build import build_tokenizer
from megatok.builders.config import PADDING_OPTIONS
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import saved_folder
from megatok.tools.megatron import stopping
from megatok.tools.megatron.data import blends_in, check_data, open_blends
from megatok.tools.megatron.installation import running_arguments

logger = logging.getLogger("megatok")


class SavedTokenizer:
    """Calling this gives the tokenizer saved at `path`. Saved folders store its name and module."""

    def __new__(cls, path: str, config: Mapping[str, Any], **options: Any) -> Tokenizer:  # type: ignore[misc]
        if not saved_folder.find(path):
            raise ConfigError(
                f"{config.get('metadata_path')} belongs to a folder that megatok saved, but "
                f"Megatron was told to load {path}. Pass --tokenizer-type HuggingFaceTokenizer, "
                "and that folder as --tokenizer-model."
            )
        args = running_arguments() or Namespace()
        tokenizer = build_tokenizer(
            {
                "tokenizer_model": path,
                "trust_remote_code": options.get("trust_remote_code"),
                "chat_template": options.get("chat_template"),
                "special_tokens": options.get("additional_special_tokens"),
                **{name: getattr(args, name, None) for name in (*PADDING_OPTIONS, "rank")},
            }
        )
        if not getattr(args, "rank", 0):
            _check_without_launcher(args, tokenizer)
            has_edges = tokenizer.prefix or tokenizer.suffix
            # Not refused: up to 0.16 that is Megatron's default, and so nobody's request.
            if has_edges and not options.get("include_special_tokens", True):
                logger.warning("%s keeps the ids that it puts around each text.", path)
        stopping.install_for(tokenizer)
        return tokenizer


def _check_without_launcher(args: Namespace, tokenizer: Tokenizer) -> None:
    members = [member for blend in open_blends(blends_in(args)).values() for member in blend]
    has_masks = check_data(members, tokenizer, args)
    names_only_pairs = all(
        set(paths) <= {pair.prefix for pair in dataset.pairs}
        for paths, _, dataset in members
        if dataset
    )
    if has_masks or not names_only_pairs:
        raise ConfigError(
            "Stock Megatron reads neither loss masks nor dataset folders. Run this job as "
            "'megatok launch SCRIPT ...'."
        )
