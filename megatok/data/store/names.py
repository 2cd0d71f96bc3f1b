"""The names of datasets and of their files. No other module takes such a name apart.

    out/web_text_document-00003-of-00016.bin
    └─────┘ └───────────┘└─────────────┘└──┘
    output    dataset         shard     suffix

All but the suffix is a pair's prefix.
"""

import re
from typing import NamedTuple

from megatok.errors import ConfigError

SUFFIXES = (".bin", ".sources", ".skipped", ".json", ".idx")
"""In the order of publishing. Without its .idx nothing looks finished, so that comes last."""
WORK_SUFFIX = ".partial"
PLAN_FILE, INDEX_FILE, PARTS_FOLDER = "plan.json", "index.json", "parts"
SHARD_PATTERN = "-[0-9]*-of-[0-9]*"

_IDS, _MASK = "_ids", "_mask"
_PART = re.compile(rf"(^|/){PARTS_FOLDER}/part-\d{{5,}}(-[0-9a-f]+)+_[^/]+\Z")
_SHARD = re.compile(r"-(?P<index>\d{5,})-of-(?P<count>\d{5,})\Z")


class ShardName(NamedTuple):
    stem: str
    """The prefix without the shard's suffix."""
    number: int
    total: int


CONVERSATIONS = "conversations"
PREFERENCES = "preferences"
"""The kind of sample whose documents are pairs, of which the second is not to be learnt."""


def text_name(key: str, *, sentences: bool) -> str:
    """Megatron's name for the dataset of one JSON key."""
    level = "sentence" if sentences else "document"
    return f"{key.replace('/', '_')}_{level}"


def sample_names(kind: str) -> tuple[str, str]:
    """The names of the ids and of the loss mask."""
    return kind + _IDS, kind + _MASK


def prefix_of(output_prefix: str, name: str, shard: tuple[int, int] | None = None) -> str:
    return f"{output_prefix}_{name}{shard_suffix(shard)}"


def shard_suffix(shard: tuple[int, int] | None) -> str:
    """Padded with zeros, so that sorted names are in order for Megatron's merge tool too."""
    if shard is None:
        return ""
    number, total = shard
    width = max(5, len(str(total)))
    return f"-{number:0{width}}-of-{total:0{width}}"


def shard_name(prefix: str) -> ShardName | None:
    found = _SHARD.search(prefix)
    if found is None:
        return None
    return ShardName(prefix[: found.start()], int(found["index"]), int(found["count"]))


def without_shard(prefix: str) -> str:
    return _SHARD.sub("", prefix)


def is_part(prefix: str) -> bool:
    """Whether it is named as a pair in a dataset folder is."""
    return _PART.search(prefix) is not None


def mask_prefix(ids: str) -> str | None:
    """Where the mask of these ids belongs. None if the name is not one of ids."""
    return _with_ending(ids, _IDS, _MASK)


def ids_prefix(mask: str) -> str | None:
    """Where the ids of this mask belong. None if the name is not one of a mask."""
    return _with_ending(mask, _MASK, _IDS)


def paired_prefixes(output_prefix: str) -> tuple[str, str]:
    """The prefixes of merged ids and masks. The user may or may not have written `_ids`."""
    if mask := mask_prefix(output_prefix):
        return output_prefix, mask
    return sample_names(output_prefix)


def check_output_prefix(prefix: str) -> None:
    in_folder = prefix.partition("://")[2].partition("/")[2] if "://" in prefix else prefix
    if in_folder.rpartition("/")[2] in ("", ".", ".."):
        raise ConfigError(f"The output prefix {prefix!r} lacks a name. Give one, as in out/web.")


def without_suffix(file: str) -> str | None:
    """The prefix that a file would belong to. None if no pair has a file of that kind."""
    return file.rpartition(".")[0] if file.endswith(SUFFIXES) else None


def _with_ending(prefix: str, old: str, new: str) -> str | None:
    stem = without_shard(prefix)
    if not stem.endswith(old):
        return None
    return stem.removesuffix(old) + new + prefix.removeprefix(stem)
