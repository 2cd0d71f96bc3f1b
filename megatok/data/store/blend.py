"""Weights for Megatron's blended datasets, spread over each one's parts by their tokens."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from megatok.data.store.combining import check_together
from megatok.data.store.datasets import Dataset, find_datasets
from megatok.data.store.pairs import Pair
from megatok.errors import ConfigError
from megatok.io import storage
from megatok.io.urls import is_remote

logger = logging.getLogger("megatok")

MAX_DATASETS = 32766  # Megatron numbers the datasets of a blend as int16
_MEGATRONS_URLS = ("s3://", "msc://")
_SPEC = re.compile(r"(?P<name>[^=]+)=(?P<weight>[^:]+):(?P<location>.+)", re.DOTALL)


@dataclass(frozen=True)
class Component:
    """One NAME=WEIGHT:LOCATION of a blend."""

    name: str
    share: float
    datasets: list[Dataset]

    @property
    def pairs(self) -> list[Pair]:
        """Megatron cannot open a pair without tokens."""
        return [pair for dataset in self.datasets for pair in dataset.pairs if pair.tokens]

    @property
    def tokens(self) -> int:
        return sum(dataset.tokens for dataset in self.datasets)

    def epochs(self, trained_tokens: float) -> float:
        return self.share * trained_tokens / self.tokens


def plan_blend(specs: Sequence[str], *, allow_tokenizer_mismatch: bool = False) -> list[Component]:
    """Each spec is NAME=WEIGHT:LOCATION. The weights need not add up to 1."""
    parsed = [_parse(spec) for spec in specs]
    total = sum(weight for _, weight, _ in parsed)
    components = [Component(name, weight / total, _datasets(at)) for name, weight, at in parsed]
    if (count := sum(len(each.pairs) for each in components)) > MAX_DATASETS:
        raise ConfigError(
            f"This blend has {count:,} parts, and Megatron takes at most {MAX_DATASETS:,}. "
            "Join some with 'megatok merge'."
        )
    datasets = [dataset for each in components for dataset in each.datasets]
    check_together(datasets, allow_tokenizer_mismatch=allow_tokenizer_mismatch)
    return components


def data_args(components: Sequence[Component]) -> str:
    """The content of the file for `--data-args-path`."""
    lines = []
    for component in components:
        per_token = component.share / component.tokens
        for pair in component.pairs:
            path = storage.absolute(pair.prefix)
            if re.search(r"[\s\x00-\x1f\x7f-\x9f]", path):
                raise ConfigError(
                    f"{path!a} holds a space or a control character, and Megatron splits this "
                    "file at spaces. Rename it."
                )
            lines.append(f"{per_token * pair.tokens:.12g} {path}\n")
    return "".join(lines)


def _parse(spec: str) -> tuple[str, float, str]:
    found = _SPEC.fullmatch(spec)
    try:
        if found and 0 < float(found["weight"]) < math.inf:
            return found["name"], float(found["weight"]), storage.as_location(found["location"])
    except ValueError:
        pass
    raise ConfigError(f"Cannot read {spec!r}. Write NAME=WEIGHT:DIR with a weight above 0.")


def _datasets(location: str) -> list[Dataset]:
    if is_remote(location) and not location.startswith(_MEGATRONS_URLS):
        logger.warning("Megatron reads only s3:// and msc:// URLs, and %a is neither.", location)
    datasets = []
    for dataset in find_datasets([location], lone_shards=True):
        # A part that was cut short in copying is better found now than when the job starts.
        storage.overlapped(lambda pair: pair.sections, dataset.pairs, at=location)
        if dataset.content == "mask":
            logger.warning("Leaving out %a: it is a loss mask without its ids.", dataset.name)
        elif dataset.tokens:
            datasets.append(dataset)
    if not datasets:
        raise ConfigError(f"{location} holds no tokens. Leave it out of the blend.")
    return datasets
