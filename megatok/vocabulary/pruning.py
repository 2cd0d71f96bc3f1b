"""`prune`: counting a corpus's tokens, and cutting a vocabulary down to them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.checks import whole_number
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.records.base import SampleFormat
from megatok.data.run.counting import count_ids
from megatok.errors import ConfigError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.conversational import ConversationTokenizer
from megatok.tokenizer.chat.tokenizers import SFTTokenizer
from megatok.tokenizer.pruned.id_map import UNMAPPED
from megatok.vocabulary.pruner import Pruner


class Pruned(NamedTuple):
    tokenizer: Tokenizer
    old_to_new: list[int]
    coverage: float
    """The share of the corpus's tokens that were kept."""
    tokens_before: int
    tokens_after: int | None
    """None if the corpus came through a pipe, which cannot be read again."""


def prune(
    tokenizer: Tokenizer,
    inputs: Inputs,
    *,
    target_size: int | None = None,
    min_count: int | None = None,
    keep: Iterable[int] = (),
    samples: SampleFormat | None = None,
    input_format: str = "auto",
    **options: Any,
) -> Pruned:
    """A smaller vocabulary for a corpus, which splits the dropped tokens further.

    Args:
        keep: Ids to keep, however rare.
        options: How to read and run, as for `preprocess`.
    """
    check_limits(target_size, min_count)
    files = find_inputs(inputs, input_format=input_format)
    pruner = Pruner(tokenizer, target_size=target_size, min_count=min_count, keep=keep)

    def count(reader: Tokenizer) -> NDArray[np.int64]:
        size = reader.vocab_size
        if samples and not isinstance(reader, ConversationTokenizer):
            reader = SFTTokenizer(reader)  # it may add a pad token, for which we have no row
        counts = count_ids(files, reader, samples=samples, input_format=input_format, **options)
        return counts[:size]

    counts = count(tokenizer)
    total = int(counts.sum())
    if total == counts[list(tokenizer.special_ids)].sum():
        raise ConfigError("The corpus holds no text to count. Check --input and its fields.")
    pruned, old_to_new = pruner.prune(counts.tolist())
    covered = int(counts[np.array(old_to_new) != UNMAPPED].sum())

    total_after: int | None
    if covered == total:  # a corpus of kept tokens is split as before
        total_after = total
    elif any(file.size is None for file in files):
        total_after = None
    elif isinstance(tokenizer, ConversationTokenizer):
        total_after = int(count(tokenizer.rebuilt_over(pruned)).sum())
    else:
        total_after = int(count(pruned).sum())
    return Pruned(pruned, old_to_new, covered / total, total, total_after)


def check_limits(target_size: int | None, min_count: int | None) -> None:
    if target_size is None and min_count is None:
        raise ConfigError("Say how far to prune: give --target-size, --min-count or both.")
    for flag, limit in {"--target-size": target_size, "--min-count": min_count}.items():
        if limit is not None:
            whole_number(flag, limit, least=1)
