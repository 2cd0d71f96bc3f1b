"""Joining datasets into one, with the bytes of Megatron's tools/merge_datasets.py."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from megatok.data.run.outputs import dataset_files, skipped_file
from megatok.data.run.walk import Progress
from megatok.data.run.workspace import workspace_for
from megatok.data.store import manifest
from megatok.data.store.datasets import Dataset, check_one_tokenizer, find_datasets
from megatok.data.store.indexed import MAX_SEQUENCES, IndexedWriter, file_of
from megatok.data.store.manifest import Counts, Manifest
from megatok.data.store.verify import check_checksums, check_structure
from megatok.errors import ConfigError, MismatchError


def merge(
    names: Sequence[str],
    output_prefix: str,
    *,
    multimodal: bool = False,
    allow_tokenizer_mismatch: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> tuple[list[Dataset], Dataset]:
    """The parts, and what they were joined into."""
    parts = find_datasets(names)
    _check(parts, output_prefix, multimodal)
    if not allow_tokenizer_mismatch:
        check_one_tokenizer(parts)
    total = sum(part.sections.tokens.end for part in parts)
    with workspace_for(output_prefix) as workspace:
        manifest.check_replaceable(output_prefix)
        workspace.start("merge")
        writer = workspace.writer("0", parts[0].sections.tokens.dtype)
        skipped = workspace.spool("skipped.part")
        for part in parts:
            check_structure(part.sections)  # or the result would hide a damaged part
            check_checksums(part)
            writer.add_dataset(part.sections)
            if skipped_file(part.prefix).exists():
                with skipped_file(part.prefix).open("rb") as lines:
                    for line in lines:
                        skipped.append(line)
            if progress:
                progress(Progress(writer.bin.size, total, writer.documents))
        writer.write_index()
        files = dataset_files(output_prefix, writer, _manifest(parts, writer), workspace)
        workspace.publish({skipped_file(output_prefix): skipped if skipped.size else None} | files)
    return parts, Dataset.at(output_prefix)


def _check(parts: Sequence[Dataset], output_prefix: str, multimodal: bool) -> None:
    first, output = parts[0], file_of(output_prefix, ".idx").resolve()
    for part in parts:
        sections = part.sections
        if Path(sections.lengths.path).resolve() == output:
            raise ConfigError(f"{output_prefix} is among the inputs. Move it, or write elsewhere.")
        if sections.tokens.dtype != first.sections.tokens.dtype:
            raise MismatchError(
                f"{first.prefix} holds {first.sections.tokens.dtype} and {part.prefix} holds "
                f"{sections.tokens.dtype}. Merge only datasets of one tokenizer and kind."
            )
        if sections.lengths.size and multimodal != (sections.modes is not None):
            remedy = "has no modes. Drop" if multimodal else "has modes, which would be lost. Add"
            raise ConfigError(f"{part.prefix} {remedy} --multimodal.")
    if len(contents := {part.manifest.content for part in parts if part.manifest}) > 1:
        raise MismatchError(
            f"The inputs mix {' and '.join(sorted(contents))}. Merge each kind apart."
        )
    if (sequences := sum(part.sections.lengths.size for part in parts)) > MAX_SEQUENCES:
        raise ConfigError(
            f"Together these hold {sequences:,} sequences, and Megatron cannot sample from over "
            f"{MAX_SEQUENCES:,} in one dataset. Use 'megatok blend'."
        )


def _manifest(parts: Sequence[Dataset], writer: IndexedWriter) -> Manifest | None:
    """None unless the parts' manifests can vouch for all of the result."""
    known = [part.manifest for part in parts if part.manifest]
    if len(known) < len(parts) or any(
        manifest.differences(known[0].tokenizer, each.tokenizer) for each in known
    ):
        return None
    counted = ("records", "empty", "skipped")
    sums = {name: sum(getattr(each.counts, name) for each in known) for name in counted}
    inputs = {(source.location, source.bytes): source for each in known for source in each.inputs}
    is_uniform = all(each.policy == known[0].policy for each in known)
    return msgspec.structs.replace(
        known[0],
        format=manifest.FORMAT,
        counts=Counts.of(writer, **sums),
        notes=dict(sum((Counter(each.notes) for each in known), Counter[str]())),
        policy=known[0].policy if is_uniform else None,
        xxh3_128=manifest.checksums(writer),
        shard=None,
        engine=", ".join(sorted({each.engine for each in known})),
        inputs=list(inputs.values()),
    )
