"""The steps of a job that concern its data: checking it, resuming on it, and building datasets."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from megatok.builders.collectives import Ranks
from megatok.errors import MismatchError
from megatok.io import storage
from megatok.io.files import parse_json
from megatok.tokenizer.base import Tokenizer
from megatok.tools.megatron import packed
from megatok.tools.megatron.checkpoints import DATA, DATA_SIZE, Checkpoint
from megatok.tools.megatron.data import Blend, blends_in, check_data, named_blends, open_blends
from megatok.tools.megatron.datasets import blends, low_level, order
from megatok.tools.megatron.datasets.loaders import record_loader
from megatok.tools.megatron.datasets.packed_dataset import MegatronPackedSFTDataset
from megatok.tools.megatron.job_data import JobData, JobDataset

logger = logging.getLogger("megatok")

_FORMAT = 1


class _StoredData(msgspec.Struct, kw_only=True):
    format: int = _FORMAT
    builds: list[JobData]
    """Nearly every script builds one set of datasets."""


class DataHooks:
    """Every rank makes the same calls. The first alone looks at the files, and tells the others."""

    def __init__(self, args: Namespace, tokenizer: Tokenizer | None) -> None:
        self._args, self._tokenizer = args, tokenizer
        self._opened: dict[str, JobData] = {}
        self._trained: dict[str, JobData] = {}
        self._resumed: Checkpoint | None = None
        self._iteration = 0
        self._sizes: Sequence[int | None] = ()
        low_level.install()

    def check(self) -> None:
        """Before the model is built, so that wrong data stops the job early."""
        given = blends_in(self._args)
        if given and self._open(given).has_masks:
            packed.check_support(self._args)

    def resume(self, checkpoint: Checkpoint, iteration: int) -> None:
        """A job that trains nothing, or begins a new phase, has no order to keep."""
        args, self._iteration = self._args, iteration
        begins_phase = iteration in (getattr(args, "phase_transition_iterations", None) or ())
        if not (begins_phase or getattr(args, "skip_train", False)):
            self._resumed = checkpoint

    def configure(self, kind: type, sizes: Sequence[int | None], config: Any) -> tuple[type, Any]:
        """The class and the config that Megatron's builder is to use in place of the script's."""
        self._sizes = sizes
        given = named_blends(config.blend, config.blend_per_split)
        if not given:
            return kind, config
        key = repr((given, config.split))
        if key not in self._trained:
            settings = order.settings_of(config, sizes[0])
            today = msgspec.structs.replace(
                self._open(given), split=config.split_matrix, ordered_by=settings
            )
            blends.check_present(today, kind)
            self._trained[key] = self._as_before(today, kind, config)
        return self._reading(self._trained[key], kind, config)

    def build(self, build: Any, builder: Any) -> Any:
        with blends.explaining_a_missing_cache(builder.config):
            splits = build(builder)
        for dataset in _mid_level(splits):
            if isinstance(getattr(dataset, "dataset", None), low_level.LowLevelDataset):
                dataset.indices = None  # a number for each document, needed only for the index
        train, wanted = splits[0], builder.sizes[0]
        if train is not None and wanted and len(train) < wanted:
            _warn_on_first_rank(
                f"The data runs out after {len(train)} of the job's {wanted} samples: Megatron "
                "reads several datasets without weights only once. Give weights for more epochs."
            )
        return splits

    def note_loader(self, dataset: Any, consumed: int) -> None:
        if dataset is not None and Ranks().is_first:
            record_loader(dataset, consumed, self._sizes, self._iteration, self._args)

    def store(self) -> None:
        """Among the arguments, which Megatron saves with the weights."""
        if self._trained:
            stored = _StoredData(builds=[each.for_storing() for each in self._trained.values()])
            setattr(self._args, DATA, msgspec.json.encode(stored).decode())
        elif self._resumed:  # saved again before any data was read, as in a conversion
            for name in {DATA, DATA_SIZE} & vars(self._resumed.args).keys():
                setattr(self._args, name, getattr(self._resumed.args, name))

    def _open(self, given: dict[str, Blend]) -> JobData:
        def checked() -> JobData:
            opened = open_blends(given)
            members = [member for blend in opened.values() for member in blend]
            has_masks = check_data(members, self._tokenizer, self._args)
            entries = {
                name: storage.overlapped(JobDataset.of, blend, at=blend[0].paths[0])
                for name, blend in opened.items()
            }
            return JobData(entries, has_masks)

        key = repr(given)
        if key not in self._opened:
            self._opened[key] = msgspec.convert(Ranks().from_first(checked), JobData)
        return self._opened[key]

    def _reading(self, data: JobData, kind: type, config: Any) -> tuple[type, Any]:
        kind = MegatronPackedSFTDataset if data.has_masks else kind
        return kind, blends.configured(config, data, kind, self._sizes)

    def _as_before(self, today: JobData, kind: type, config: Any) -> JobData:
        """Megatron skips as many samples as the checkpoint had seen, so their order must hold."""
        checkpoint = self._resumed
        if checkpoint is None:
            return today
        allows_change = getattr(self._args, "allow_data_change", False)
        try:
            then = _data_of(checkpoint, today, len(self._trained), self._args)
            kept = then.within(today)
            if then.ordered_by != today.ordered_by:
                self._check_order(then, today, *self._reading(kept, kind, config))
        except MismatchError as error:
            changed = f"This job's data is not read as in {checkpoint.location}: {error}."
            if not allows_change:
                raise MismatchError(
                    f"{changed} Resuming would repeat some samples and miss others. Go back to "
                    "what that job ran with, or add --allow-data-change to go on all the same."
                ) from error
            return _as_it_is_now(today, changed)
        grown = "; ".join(kept.growth(today))
        if grown and allows_change:
            return _as_it_is_now(today, f"The data has new parts: {grown}.")
        if grown:
            _warn_on_first_rank(
                "To keep its order, this job reads only the parts that it had at "
                f"{checkpoint.location}: {grown}. --allow-data-change takes in the new ones."
            )
        return kept

    def _check_order(self, then: JobData, today: JobData, kind: type, config: Any) -> None:
        def check() -> None:
            found = order.reorderings(then.ordered_by, today.ordered_by, kind, config, self._args)
            if worst := min(found, key=lambda each: each.is_harmless, default=None):
                if not worst.is_harmless:
                    raise MismatchError(worst.cause)
                logger.warning(
                    "Since the checkpoint, %s. Its epochs were mixed before.", worst.cause
                )

        Ranks().from_first(check)


def _as_it_is_now(today: JobData, change: str) -> JobData:
    _warn_on_first_rank(
        f"{change} Going on with the data as it is now, as --allow-data-change says."
    )
    if sum(map(bool, today.split or ())) > 1:
        _warn_on_first_rank(
            "Where a dataset has changed, --split now divides the data at other places, so "
            "documents that were trained on may be validated on, and the reverse. Only data of its "
            "own for each split, as from 'megatok preprocess --holdout', stays apart."
        )
    return today


def _data_of(checkpoint: Checkpoint, today: JobData, build: int, args: Namespace) -> JobData:
    if stored := getattr(checkpoint.args, DATA, None):
        source = f"the record of the data in {checkpoint.location}"
        builds = parse_json(stored.encode(), _StoredData, newest=_FORMAT, source=source).builds
        return builds[build] if build < len(builds) else today
    # Stock Megatron records nothing, and megatok 0.1 only a size. Both read each pair by itself.
    if whole := next((entry for entry in today.entries if not entry.is_pair), None):
        raise MismatchError(
            f"that checkpoint does not record its parts, and {whole.path} is now one dataset, "
            "where stock Megatron and megatok 0.1 read each part by itself"
        )
    snapshots = {entry.path: entry.snapshot for entry in today.entries if entry.snapshot}
    pairs = [snapshot.parts[0].ids for snapshot in snapshots.values()]
    size = [len(pairs), sum(ids.documents if today.has_masks else ids.sequences for ids in pairs)]
    if (earlier := getattr(checkpoint.args, DATA_SIZE, size)) != size:
        raise MismatchError(
            f"it had {earlier[1]:,} texts in {earlier[0]:,} pair(s), and now has {size[1]:,} in "
            f"{size[0]:,}"
        )
    settings = order.unrecorded_settings(checkpoint.args, args, today.ordered_by)
    return msgspec.structs.replace(today, ordered_by=settings)


def _mid_level(datasets: Any) -> Iterator[Any]:
    """The datasets within a builder's result, which holds lists, blends and None."""
    members = datasets if isinstance(datasets, list) else getattr(datasets, "datasets", None)
    if members is None:
        yield datasets
    else:
        for member in members:
            yield from _mid_level(member)


def _warn_on_first_rank(message: str) -> None:
    if Ranks().is_first:
        logger.warning("%s", message)
