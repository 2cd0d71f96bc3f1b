"""Weights for Megatron's blended datasets, spread over each source's shards by their tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatok.data.store.datasets import Dataset, check_one_tokenizer, find_datasets
from megatok.errors import ConfigError

_SOURCE = re.compile(r"(?P<name>[^=]+)=(?P<weight>[^:]+):(?P<location>.+)")


@dataclass(frozen=True)
class BlendSource:
    name: str
    share: float
    shards: list[Dataset]

    @property
    def tokens(self) -> int:
        return sum(shard.sections.tokens.size for shard in self.shards)

    def epochs(self, trained_tokens: float) -> float:
        return self.share * trained_tokens / self.tokens


def plan_blend(
    specs: Sequence[str], *, allow_tokenizer_mismatch: bool = False
) -> list[BlendSource]:
    """Each spec is NAME=WEIGHT:LOCATION. The weights need not add up to 1."""
    parsed = [_parse(spec) for spec in specs]
    total = sum(weight for _, weight, _ in parsed)
    sources = [BlendSource(name, weight / total, _shards(at)) for name, weight, at in parsed]
    if not allow_tokenizer_mismatch:
        check_one_tokenizer([shard for source in sources for shard in source.shards])
    return sources


def data_args(sources: Sequence[BlendSource]) -> str:
    """The content of the file for `--data-args-path`."""
    lines = []
    for source in sources:
        per_token = source.share / source.tokens
        for shard in source.shards:
            path = str(Path(shard.prefix).absolute())
            if len(path.split()) > 1:
                raise ConfigError(f"Megatron would split {path!r} at its space. Rename it.")
            lines.append(f"{per_token * shard.sections.tokens.size:.12g} {path}\n")
    return "".join(lines)


def _parse(spec: str) -> tuple[str, float, str]:
    found = _SOURCE.fullmatch(spec)
    try:
        if found and 0 < float(found["weight"]) < math.inf:
            return found["name"], float(found["weight"]), found["location"]
    except ValueError:
        pass
    raise ConfigError(f"Cannot read {spec!r}. Write NAME=WEIGHT:DIR with a weight above 0.")


def _shards(location: str) -> list[Dataset]:
    # A mask goes with its ids, and Megatron cannot open a dataset without tokens.
    shards = [
        dataset
        for dataset in find_datasets([str(Path(location).expanduser())])
        if dataset.sections.tokens.size
        and not (dataset.manifest and dataset.manifest.content == "mask")
    ]
    if not shards:
        raise ConfigError(f"{location} holds no tokens. Leave it out of the blend.")
    return shards
