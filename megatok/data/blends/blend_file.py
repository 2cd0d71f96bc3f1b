"""Weights for Megatron's blended datasets, spread over each one's parts by their tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from megatok.data.store.checks.combining import check_together
from megatok.data.store.checks.fit import check_dataset_fit
from megatok.data.store.datasets import Dataset, find_datasets
from megatok.data.store.pairs import Pair
from megatok.errors import ConfigError
from megatok.io import storage
from megatok.io.urls import without_secrets
from megatok.tokenizer.base import Tokenizer

_SPEC = re.compile(r"(?P<name>[^=]+)=(?P<weight>[^:]+):(?P<location>.+)", re.DOTALL)


@dataclass(frozen=True)
class Component:
    """One NAME=WEIGHT:LOCATION of a blend."""

    name: str
    weight: float
    share: float
    """Its weight over that of all."""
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


def plan_blend(
    specs: Sequence[str],
    tokenizer: Tokenizer | None,
    *,
    allow_tokenizer_mismatch: bool,
    allow_repeats: bool,
    allow_mixed_data: bool,
) -> list[Component]:
    """Each spec is NAME=WEIGHT:LOCATION. The weights need not add up to 1."""
    parsed = [_parse(spec) for spec in specs]
    total = sum(weight for _, weight, _ in parsed)
    components = [
        Component(name, weight, weight / total, _datasets(at)) for name, weight, at in parsed
    ]
    datasets = [dataset for each in components for dataset in each.datasets]
    if tokenizer and not allow_tokenizer_mismatch:
        for dataset in datasets:
            check_dataset_fit(dataset, tokenizer, among=len(datasets))
    if len({dataset.content for dataset in datasets}) > 1:
        raise ConfigError(
            "Some of these datasets come with a loss mask and some do not, and one job reads one "
            "kind. Blend each kind apart."
        )
    is_settled = allow_tokenizer_mismatch or tokenizer is not None
    check_together(
        datasets,
        allow_tokenizer_mismatch=is_settled,
        allow_repeats=allow_repeats,
        allow_mixed_data=allow_mixed_data,
        may_append=True,
    )
    return components


def samples_to_hold(components: Sequence[Component]) -> int:
    """Over about how many samples stock Megatron keeps each component within a tenth of its share.

    It takes from whichever pair is furthest behind, so parts of one size fall due together. A
    component can thus be ahead or behind by one sample for each of its parts.
    """
    return max(math.ceil(10 * len(each.pairs) / each.share) for each in components)


def data_args(components: Sequence[Component]) -> str:
    """The content of the file for `--data-args-path`."""
    lines = []
    for component in components:
        pairs = component.pairs
        weights = _spread(component.weight, [pair.tokens for pair in pairs])
        for pair, weight in zip(pairs, weights, strict=True):
            path = without_secrets(storage.absolute(pair.prefix))
            if re.search(r"[\s\x00-\x1f\x7f-\x9f]", path):
                raise ConfigError(
                    f"{path!a} holds a space or a control character, and Megatron splits this "
                    "file at spaces. Rename it."
                )
            lines.append(f"{weight!r} {path}\n")
    return "".join(lines)


def _spread(weight: float, sizes: Sequence[int]) -> list[float]:
    """Shares that add up to `weight` to the last bit, which can decide the order of a blend."""
    unit = math.ulp(weight)
    units, total = int(weight / unit), sum(sizes)
    edges = [units * done // total for done in accumulate(sizes, initial=0)]
    return [(stop - start) * unit for start, stop in pairwise(edges)]


def _parse(spec: str) -> tuple[str, float, str]:
    found = _SPEC.fullmatch(spec)
    try:
        if found and 0 < float(found["weight"]) < math.inf:
            return found["name"], float(found["weight"]), storage.as_location(found["location"])
    except ValueError:
        pass
    raise ConfigError(f"Cannot read {spec!r}. Write NAME=WEIGHT:DIR with a weight above 0.")


def _datasets(location: str) -> list[Dataset]:
    datasets = []
    for dataset in find_datasets([location], lone_shards=True):
        # A part that was cut short in copying is better found now than when the job starts.
        storage.overlapped(lambda pair: pair.sections, dataset.pairs, at=location)
        dataset.check_not_half()
        if dataset.tokens:
            datasets.append(dataset)
    if not datasets:
        raise ConfigError(f"{location} holds no tokens. Leave it out of the blend.")
    return datasets
