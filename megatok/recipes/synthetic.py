"""Seven tasks of copying, recall and addition, under the names that research scripts use.

Call `force_args`, then `get_tokenizer`, then `get_train_dataset` and `get_eval_dataset`.
The output at position i is scored against label i: the labels are not next tokens.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.random import Generator

from megatok.checks import whole_number
from megatok.data.synthetic.batches import Arrays, Batches, Split
from megatok.data.synthetic.ragged import Ragged
from megatok.data.synthetic.scores import Accuracy, score
from megatok.data.synthetic.spelling import borrowed_ids, short_forms
from megatok.data.synthetic.tasks import TASKS, VarCopy, VarCopyRep, task_named
from megatok.errors import ConfigError, TokenizationError, import_extra
from megatok.tokenizer.core.decoding import as_id
from megatok.tokenizer.core.layout import IGNORE_INDEX
from megatok.tokenizer.formats.transformers_folder import load_transformers
from megatok.tokenizer.symbolic import BOS, EOS, NULL, SymbolicTokenizer

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", extra="torch")

logger = logging.getLogger("megatok")

__all__ = [
    "Accuracy",
    "Dataset",
    "EvalDataset",
    "Tokenizer",
    "accuracy",
    "force_args",
    "generate_seq_and_mask",
    "get_eval_dataset",
    "get_tokenizer",
    "get_train_dataset",
    "rand_seq",
    "rand_seq_special",
    "task_choices",
]

task_choices = list(TASKS)

_LENGTHS = ("min_train_length", "max_train_length", "min_eval_length", "max_eval_length")
_WATCHED_BATCHES = 4096


class _UnknownTokenError(TokenizationError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class Tokenizer:
    """Lists of symbols to tensors and back.

    `symbolic` is the SymbolicTokenizer of the same symbols. Where the ids are borrowed from a
    transformers tokenizer, that is `pretrained`.
    """

    null = NULL

    def __init__(
        self,
        TO_TOKEN: Mapping[str, int],
        vocab_tokens: Sequence[str],
        number_tokens: Sequence[str],
        *,
        pretrained: Any = None,
    ) -> None:
        self.vocab_tokens, self.number_tokens = list(vocab_tokens), list(number_tokens)
        self.num_vocab, self.num_numbers = len(vocab_tokens), len(number_tokens)
        self.pretrained = pretrained
        self.symbolic = _symbols_of(self.num_vocab, self.number_tokens)
        self.TO_TOKEN = dict(TO_TOKEN)
        self.TO_STR = {each: token for token, each in TO_TOKEN.items()}
        self.vocab = np.array(list(TO_TOKEN))
        # Both are indexed by the ids of `symbolic`, in which the tasks work.
        self._tokens = np.array([*vocab_tokens, *number_tokens, BOS, EOS, NULL], dtype=object)
        ids = self._ids_of(self._tokens)
        if len(set(ids)) < len(ids):
            raise ConfigError("Two symbols share an id in TO_TOKEN. Give each its own.")
        self._ids = None if ids == list(range(len(ids))) else np.array(ids)
        self.TO_STRING = dict(zip(ids, short_forms(self.symbolic), strict=True))
        self.bos_token, self.eos_token = TO_TOKEN[BOS], TO_TOKEN[EOS]

    def __call__(self, tokens: Iterable[str]) -> "torch.Tensor":
        return torch.tensor(self._ids_of(tokens), dtype=torch.int64)

    def decode(self, ids: Any) -> list[Any]:
        """The tokens of a list, array or tensor, row for row. An unknown id gives its digits."""
        return [
            self.decode(each) if np.ndim(each) else self.TO_STR.get(as_id(each), str(as_id(each)))
            for each in (ids.tolist() if hasattr(ids, "tolist") else ids)
        ]

    def to_string(self, x: Any, pytorch: bool = True) -> str:
        """One row of ids, or with `pytorch=False` of tokens, in short forms."""
        ids = map(as_id, x) if pytorch else self._ids_of(x)
        return "".join(self.TO_STRING.get(each) or f"[?{each}]" for each in ids)

    def __len__(self) -> int:
        """The number of rows that an embedding needs."""
        return max(self.TO_STR) + 1 if self.pretrained is None else len(self.pretrained)

    def _ids_of(self, tokens: Iterable[str]) -> list[int]:
        try:
            return [self.TO_TOKEN[token] for token in tokens]
        except KeyError as error:
            raise _UnknownTokenError(
                f"{error.args[0]!r:.60} is not among the tokens of TO_TOKEN. Give a list of those."
            ) from None

    def _present(self, batch: Arrays, *, strings: bool) -> dict[str, Any]:
        """A batch of `symbolic`'s ids as tensors of this tokenizer's."""
        names = ("input", "output") if strings else ()
        spelled = {name: self._tokens.take(batch[f"{name}_ids"]).tolist() for name in names}
        if self._ids is not None:
            batch |= {name: self._ids.take(batch[name]) for name in ("input_ids", "output_ids")}
            batch["labels"] = np.where(batch["mask"], batch["output_ids"], IGNORE_INDEX)
        return spelled | {name: torch.from_numpy(values) for name, values in batch.items()}


def _symbols_of(num_vocab: int, numbers: list[str]) -> SymbolicTokenizer:
    first = int(numbers[0][1:]) if numbers and numbers[0][1:].isdecimal() else 0
    if numbers != [f"#{first + place}" for place in range(len(numbers))]:
        raise ConfigError(f"number_tokens is {numbers!r:.60}. Give a run such as #5, #6, #7.")
    return SymbolicTokenizer(num_vocab=num_vocab, num_numbers=len(numbers), first_number=first)


def _as_tokenizer(tokenizer: Tokenizer | SymbolicTokenizer, pretrained: Any = None) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if not isinstance(tokenizer, SymbolicTokenizer):
        raise ConfigError(
            f"The tasks cannot use a {type(tokenizer).__name__}. Give what get_tokenizer returns, "
            "or a SymbolicTokenizer."
        )
    ids, tokens = tokenizer.vocab, list(tokenizer.vocab)
    if pretrained is not None:
        reserved = {*pretrained.all_special_ids, *pretrained.added_tokens_decoder}
        borrowed = borrowed_ids(tokenizer, pretrained.get_vocab(), reserved=reserved)
        ids = dict(zip(tokens, borrowed, strict=True))
    words, numbers = tokens[: tokenizer.num_vocab], tokens[tokenizer.num_vocab : -3]
    return Tokenizer(ids, words, numbers, pretrained=pretrained)


def _read(args: Any, name: str) -> Any:
    if getattr(args, name, None) is None:
        raise ConfigError(f"The arguments have no {name}. Set args.{name}.")
    return getattr(args, name)


def force_args(args: Any) -> None:
    """Set the sizes and lengths in `args` to those that `args.train_task` takes in their place.

    What was changed is noted in `args.forced`, so that a second call changes nothing.
    """
    task = task_named(_read(args, "train_task"))
    given = {name: _read(args, name) for name in ("num_vocab", "num_numbers")}
    given |= {name: getattr(args, name) for name in _LENGTHS if getattr(args, name, None)}
    for name, (before, after) in getattr(args, "forced", {}).items():
        if given.get(name) == after:
            given[name] = before
    given = {name: whole_number(name, value) for name, value in given.items()}
    whole_number("num_vocab", given["num_vocab"], least=1)

    forced = {name: task.forced_length(given[name]) for name in _LENGTHS if name in given}
    sizes = task.forced_sizes(given["num_vocab"], given["num_numbers"])
    forced["num_vocab"], forced["num_numbers"] = sizes
    for name, value in forced.items():
        setattr(args, name, value)
    changes = {name: [given[name], forced[name]] for name in given if given[name] != forced[name]}
    if changes or hasattr(args, "forced"):
        args.forced = changes


def get_tokenizer(args: Any) -> Tokenizer:
    """If `args.model` is "pretrained", each symbol gets one id of `args.pretrained_model`."""
    symbols = SymbolicTokenizer(
        num_vocab=_read(args, "num_vocab"),
        num_numbers=_read(args, "num_numbers"),
        first_number=task_named(_read(args, "train_task")).first_number,
    )
    if getattr(args, "model", None) != "pretrained":
        return _as_tokenizer(symbols)
    return _as_tokenizer(symbols, load_transformers(str(_read(args, "pretrained_model"))))


def generate_seq_and_mask(
    tokenizer: Tokenizer | SymbolicTokenizer,
    length: int,
    task: str,
    p: float = 0.2,
    *,
    force_answer: bool = False,
) -> tuple[list[str], list[str], list[int]]:
    """One sample's input tokens, label tokens and mask. They follow `np.random.seed`."""
    tokenizer, kind = _as_tokenizer(tokenizer), task_named(task)
    batches = Batches(
        task=kind(tokenizer.symbolic, p, force_answer),
        split="eval",
        min_length=length,
        max_length=length,
        sequence_length=whole_number("length", length) + (2 if kind.marked else 0),
        batch_size=1,
    )
    sample = tokenizer._present(batches.draw(_generator()), strings=True)
    return sample["input"][0], sample["output"][0], sample["mask"][0].tolist()


def rand_seq(
    tokenizer: Tokenizer, length: int, num_vocab: int, num_numbers: int, p_numbers: float = -1
) -> list[str]:
    """Independent draws from the first `num_vocab` words and the first `num_numbers` numbers."""
    return _draw(VarCopy, tokenizer, length, num_vocab, num_numbers, p_numbers)


def rand_seq_special(
    tokenizer: Tokenizer,
    length: int,
    num_vocab: int,
    num_numbers: int,
    p_numbers: float = -1,
    special_type: str = "repetitive_vocab",
) -> list[str]:
    """Three words in turn, with numbers written over them."""
    if special_type != "repetitive_vocab":
        raise ConfigError(f"special_type is {special_type!r}. Give 'repetitive_vocab'.")
    return _draw(VarCopyRep, tokenizer, length, num_vocab, num_numbers, p_numbers)


def _draw(
    kind: type[VarCopy], tokenizer: Tokenizer, length: int, words: int, numbers: int, p: float
) -> list[str]:
    symbols = SymbolicTokenizer(
        num_vocab=whole_number("num_vocab", words, least=1, most=tokenizer.num_vocab),
        num_numbers=whole_number("num_numbers", numbers, most=tokenizer.num_numbers),
    )
    tokens = [*tokenizer.vocab_tokens[:words], *tokenizer.number_tokens[:numbers]]
    sample = Ragged(np.array([whole_number("length", length)]))
    return [tokens[each] for each in kind(symbols, p).draw(_generator(), sample)]


def _generator() -> Generator:
    return np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))


class _Epochs:
    """Which pass over a dataset is under way, and which batches it has read.

    It lives in shared memory, because a DataLoader's workers each hold a copy of the dataset.
    """

    def __init__(self) -> None:
        shared = torch.zeros(2 + _WATCHED_BATCHES, dtype=torch.int64)
        shared.share_memory_()  # type: ignore[no-untyped-call]
        self._epoch, self._warned, self._reads = shared[0], shared[1], shared[2:]

    @property
    def current(self) -> int:
        return int(self._epoch)

    def start(self, epoch: int) -> None:
        if epoch != self.current:
            self._epoch.fill_(epoch)
            self._reads.zero_()

    def note_read(self, index: int) -> None:
        """Warn, once, if this batch was read before in this epoch."""
        if index >= _WATCHED_BATCHES or self._warned:
            return
        reads = self._reads.numpy()
        reads[index] += 1
        allowed = 2 if index == 0 else 1  # a look at the first batch is no epoch
        if reads[index] > allowed:
            self._warned.fill_(1)
            logger.warning(
                "Training batch %d is read again, and holds the same samples as before. For new "
                "ones, call dataset.set_epoch(epoch) before each epoch, or use dataset.stream().",
                index,
            )


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """`num_examples` batches whose rows are packed with samples. One item is a whole batch.

    Args:
        seed: A batch depends on this, the class, the epoch and its index, and on nothing else.
        separators: End each sample with `<eos>`, in the tasks that have no markers.
        force_answer: Give every sample of decode-recall-last a label.
        strings: Whether a batch also holds its tokens as strings, which take most of the time.
    """

    _split: ClassVar[Split] = "train"

    def __init__(
        self,
        tokenizer: Tokenizer | SymbolicTokenizer,
        train_task: str = "var-copy",
        sequence_length: int = 220,
        min_subseq_length: int = 20,
        max_subseq_length: int = 50,
        num_examples: int = 1000,
        batch_size: int = 8,
        p: float = 0.2,
        *,
        seed: int = 0,
        separators: bool = False,
        force_answer: bool = False,
        strings: bool = True,
    ) -> None:
        self.tokenizer = _as_tokenizer(tokenizer)
        self._count, self._strings = whole_number("num_examples", num_examples), strings
        self._epochs = _Epochs()
        self._batches = Batches(
            task=task_named(train_task)(self.tokenizer.symbolic, p, force_answer),
            split=self._split,
            min_length=min_subseq_length,
            max_length=max_subseq_length,
            sequence_length=sequence_length,
            batch_size=batch_size,
            seed=seed,
            separators=separators,
        )

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -self._count <= index < self._count:
            raise IndexError(f"There is no batch {index} among {self._count}. stream() is endless.")
        index = range(self._count)[index]
        if self._split == "train":
            self._epochs.note_read(index)
        return self._batch(self._epochs.current * self._count + index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._count))

    def set_epoch(self, epoch: int) -> None:
        """Give each epoch, counted from 0, new batches: the next `num_examples` of the stream."""
        self._epochs.start(whole_number("epoch", epoch))

    def _batch(self, index: int) -> dict[str, Any]:
        return self.tokenizer._present(self._batches.at(index), strings=self._strings)

    def stream(
        self, *, start: int = 0, rank: int | None = None, world_size: int | None = None
    ) -> "torch.utils.data.IterableDataset[dict[str, Any]]":
        """This rank's batches from its step `start` on, without end, for any number of workers.

        `rank` and `world_size` default to those of torch.distributed, if that is running.
        """
        if rank is None and world_size is None:
            group = torch.distributed
            running = group.is_available() and group.is_initialized()
            rank, world_size = (group.get_rank(), group.get_world_size()) if running else (0, 1)
        world_size = whole_number("world_size", world_size, least=1)
        rank = whole_number("rank", rank, most=world_size - 1)
        return _Stream(self, whole_number("start", start) * world_size + rank, world_size)


class EvalDataset(Dataset):
    """Other batches than `Dataset`'s, with one sample in each row and `<null>` after it."""

    _split = "eval"


class _Stream(torch.utils.data.IterableDataset[dict[str, Any]]):
    def __init__(self, dataset: Dataset, first: int, stride: int) -> None:
        self._dataset, self._first, self._stride = dataset, first, stride

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        indices = itertools.count(self._first + place * self._stride, workers * self._stride)
        return map(self._dataset._batch, indices)


def get_train_dataset(
    args: Any, tokenizer: Tokenizer | SymbolicTokenizer, **options: Any
) -> Dataset:
    """`options` are the keywords of `Dataset`. The seed is `args.seed`, if there is one."""
    return Dataset(
        tokenizer,
        min_subseq_length=_read(args, "min_train_length"),
        max_subseq_length=_read(args, "max_train_length"),
        batch_size=_read(args, "train_batch_size"),
        **_options(args, options),
    )


def get_eval_dataset(
    args: Any,
    tokenizer: Tokenizer | SymbolicTokenizer,
    min_length: int,
    max_length: int,
    **options: Any,
) -> EvalDataset:
    return EvalDataset(
        tokenizer,
        min_subseq_length=min_length,
        max_subseq_length=max_length,
        batch_size=_read(args, "eval_batch_size"),
        **_options(args, options),
    )


def _options(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    optional = [name for name in ("num_examples", "seed") if getattr(args, name, None) is not None]
    names = ("train_task", "sequence_length", "p", *optional)
    options = {name: _read(args, name) for name in names} | given
    if "seed" not in options:
        logger.warning(
            "The arguments have no seed, so every run gets the batches of seed 0, whatever "
            "np.random.seed says. Set args.seed."
        )
    return options


def accuracy(predictions: Any, batch: Mapping[str, Any]) -> Accuracy:
    """Score a batch's predicted ids, or its logits with the vocabulary last."""
    predictions = torch.as_tensor(predictions)
    ids = predictions.argmax(-1) if predictions.ndim == 3 else predictions
    needed = ("output_ids", "mask", "segment_ids")
    return score(ids.numpy(force=True), **{name: batch[name].numpy(force=True) for name in needed})
