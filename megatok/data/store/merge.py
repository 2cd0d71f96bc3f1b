"""Joining datasets into one pair, with the bytes of Megatron's tools/merge_datasets.py."""

from collections.abc import Callable, Sequence

from megatok.data.store import indexed
from megatok.data.store.checks.combining import check_together
from megatok.data.store.datasets import Dataset, find_datasets, open_dataset
from megatok.data.store.manifest import check_replaceable
from megatok.data.store.names import check_output_prefix, paired_prefixes
from megatok.data.store.pairs import Pair, check_mask
from megatok.data.store.staging import Spool
from megatok.data.store.workspace import workspace_for
from megatok.data.store.writer import PairWriter, Progress
from megatok.errors import ConfigError, MismatchError
from megatok.io import storage


def merge(
    names: Sequence[storage.PathOrUrl],
    output_prefix: storage.PathOrUrl,
    *,
    multimodal: bool = False,
    allow_tokenizer_mismatch: bool = False,
    allow_repeats: bool = False,
    allow_mixed_data: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> tuple[list[Dataset], Dataset]:
    """The datasets that were found, and what they were joined into."""
    prefix = storage.as_location(output_prefix)
    check_output_prefix(prefix)
    datasets = find_datasets(names)
    outputs = _outputs(datasets, prefix)
    for output, pairs in outputs.items():
        _check(pairs, output, multimodal)
    check_together(
        datasets,
        allow_tokenizer_mismatch=allow_tokenizer_mismatch,
        allow_repeats=allow_repeats,
        allow_mixed_data=allow_mixed_data,
    )

    done, total = 0, sum(pair.sections.tokens.end for pairs in outputs.values() for pair in pairs)
    with workspace_for(prefix) as workspace:
        workspace.clear()
        files: dict[str, Spool | None] = {}
        for number, (output, pairs) in enumerate(outputs.items()):
            writer = PairWriter(workspace, str(number), pairs[0].sections.tokens.dtype)
            for pair in pairs:
                writer.add_pair(pair)
                done += pair.sections.tokens.end
                if progress:
                    progress(Progress(done, total, writer.documents))
            files |= writer.finish(output, writer.joined_manifest())
        workspace.publish(files)
    return datasets, open_dataset(next(iter(outputs)))


def _outputs(datasets: Sequence[Dataset], prefix: str) -> dict[str, list[Pair]]:
    """The pairs that go into each output: the ids, and their masks if they have any."""
    contents = {each.content for each in datasets if each.manifest or each.masks}
    if len(contents) > 1:
        raise MismatchError(
            f"The inputs mix {' and '.join(sorted(contents))}. Merge each kind apart."
        )
    pairs = [pair for dataset in datasets for pair in dataset.pairs]
    masks = [mask for dataset in datasets for mask in dataset.masks or ()]
    if not masks:
        return {prefix: pairs}
    if bare := [each.name for each in datasets if not each.masks]:
        raise MismatchError(
            f"{bare[0]} has no loss mask beside it, and other inputs have. Put it there, or leave "
            "that input out."
        )
    for pair, mask in zip(pairs, masks, strict=True):
        check_mask(pair, mask)
    return dict(zip(paired_prefixes(prefix), (pairs, masks), strict=True))


def _check(pairs: Sequence[Pair], output: str, multimodal: bool) -> None:
    storage.overlapped(lambda pair: pair.sections, pairs, at=pairs[0].prefix)
    first, output_index = pairs[0], storage.identity(f"{output}.idx")
    for pair in pairs:
        sections = pair.sections
        if storage.identity(sections.lengths.file) == output_index:
            raise ConfigError(f"{output} is among the inputs. Move it, or write elsewhere.")
        if sections.tokens.dtype != first.sections.tokens.dtype:
            raise MismatchError(
                f"{first.prefix} holds {first.sections.tokens.dtype} and {pair.prefix} holds "
                f"{sections.tokens.dtype}. Merge only datasets of one tokenizer and kind."
            )
        if pair.sequences and multimodal != (sections.modes is not None):
            remedy = "has no modes. Drop" if multimodal else "has modes, which would be lost. Add"
            raise ConfigError(f"{pair.prefix} {remedy} --multimodal.")
    if not any(pair.tokens for pair in pairs):
        raise MismatchError("The inputs hold no tokens. Check what they were made from.")
    if (sequences := sum(pair.sequences for pair in pairs)) > indexed.MAX_SEQUENCES:
        raise ConfigError(
            f"Together these hold {sequences:,} sequences, and Megatron cannot sample from over "
            f"{indexed.MAX_SEQUENCES:,} in one dataset. Use 'megatok blend'."
        )
    check_replaceable(output)
