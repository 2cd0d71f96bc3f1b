"""What a Megatron checkpoint says about its tokenizer, and writing ours into one."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatok.builders.config import TokenizerConfig
from megatok.io import storage
from megatok.io.downloads import local_copy
from megatok.io.urls import is_remote
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats import saved_folder
from megatok.tools.megatron.patching import Function, wrapped

CHECKPOINTING = "megatron.training.checkpointing"

# megatok adds these to the arguments that Megatron stores with the weights. They are a format.
FINGERPRINT = "megatok_fingerprint"
COMPAT = "megatok_compat"
FIRST_NEW_ID = "megatok_first_new_id"
DATA = "megatok_data"
DATA_SIZE = "megatok_data_size"  # in place of DATA, in the checkpoints of megatok 0.1

_FOLDER = "tokenizer"
_TRACKER = "latest_checkpointed_iteration.txt"
# The names under which stock Megatron copies a tokenizer's files into that folder.
_COPIES = {
    "vocab.txt": "vocab_file",
    "vocab.json": "vocab_file",
    "merges.txt": "merge_file",
    "tokenizer.model": "tokenizer_model",
    "tokenizer.json": "tokenizer_model",
}


@dataclass(frozen=True)
class Checkpoint:
    location: str
    """The folder of one iteration."""
    args: Namespace
    """The arguments of the job that wrote it. Empty if it holds none."""
    is_resizable: bool = True
    """Whether Megatron can load it into an embedding of another size."""

    @property
    def is_stock(self) -> bool:
        return not hasattr(self.args, "megatron_compat")

    @property
    def has_saved_folder(self) -> bool:
        return saved_folder.is_saved_folder(self._files)

    @property
    def tokenizer_type(self) -> str | None:
        return getattr(self.args, "tokenizer_type", None)

    @property
    def padded_size(self) -> int | None:
        return getattr(self.args, "padded_vocab_size", None)

    def compat(self) -> Any:
        """Which of Megatron's tokenizer systems made it: "legacy", "core", or None if unknown."""
        args = self.args
        if self.has_saved_folder:
            return saved_folder.read_index(self._files).megatron_compat
        if self.tokenizer_type is None:
            return None
        if getattr(args, "legacy_tokenizer", False):
            return "legacy"
        if not self.is_stock:
            return getattr(args, COMPAT, args.megatron_compat)
        # Arguments hold no version, but each version has its own flags.
        if self.tokenizer_type == "NullTokenizer":
            return "core" if hasattr(args, "null_tokenizer_eod_id") else "legacy"
        if hasattr(args, "legacy_tokenizer"):  # 0.15 and 0.16 mix both systems
            return None
        has_new_system = hasattr(args, "metadata_path") or hasattr(args, "tokenizer_metadata")
        return "core" if has_new_system else "legacy"

    def tokenizer_config(self) -> TokenizerConfig | None:
        """The options that build its tokenizer, from its own files where it has them."""
        files = self._files
        if self.has_saved_folder:
            return TokenizerConfig(
                tokenizer_type=saved_folder.saved_type(files), tokenizer_model=str(files)
            )
        copies: dict[str, Any]
        if (files / "tokenizer_config.json").exists():  # transformers wrote the folder
            copies = {"tokenizer_model": str(files)}
            copies["tokenizer_type"] = self.tokenizer_type or "HuggingFaceTokenizer"
        elif self.tokenizer_type is None:
            return None
        else:
            found = [name for name in _COPIES if (files / name).exists()]
            copies = {_COPIES[name]: str(files / name) for name in found}
        return replace(
            TokenizerConfig.of(self.args),
            megatron_compat=self.compat(),
            trust_remote_code=False,  # only whoever runs the job can give that
            padded_vocab_size=None,
            **copies,
        )

    @cached_property
    def _files(self) -> Path:
        """Its tokenizer folder, or a local copy of that. There may be none."""
        folder = f"{self.location}/{_FOLDER}"
        return local_copy(folder) if is_remote(folder) and storage.entries(folder) else Path(folder)


def find_checkpoint(args: Namespace) -> Checkpoint | None:
    """The checkpoint that a job is going to load. A first run's `--load` holds none yet."""
    for option in ("load", "pretrained_checkpoint"):
        root = getattr(args, option, None)
        if root and storage.exists(f"{root}/{_TRACKER}"):
            latest = storage.read(f"{root}/{_TRACKER}").decode().strip()
            iteration = str(getattr(args, "ckpt_step", None) or latest)
            name = f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration
            return Checkpoint(f"{root}/{name}", _saved_arguments(f"{root}/{name}"))
    return None


@contextmanager
def watching_loads(examine: Callable[[Checkpoint], None]) -> Iterator[None]:
    """A block that calls `examine` once, as soon as Megatron has found a checkpoint to load."""
    is_examined = False

    def read(stock: Function, *a: Any, **kw: Any) -> Any:
        nonlocal is_examined
        state, name, *_ = result = stock(*a, **kw)
        if state is not None and not is_examined:
            is_examined = True
            args = state.get("args") or Namespace()
            if str(name).endswith(".pt"):  # the format "torch": ITERATION/RANK/FILE
                examine(Checkpoint(str(name).rsplit("/", 2)[0], args, is_resizable=False))
            else:
                examine(Checkpoint(str(name), args))
        return result

    with wrapped(CHECKPOINTING, "_load_base_checkpoint", read):
        yield


def write_tokenizer(tokenizer: Tokenizer, checkpoint: str) -> None:
    for name, content in tokenizer.to_files(for_other_tools=True).items():
        storage.write(f"{checkpoint}/{_FOLDER}/{name}", content)


def _saved_arguments(checkpoint: str) -> Namespace:
    import torch
    from megatron.core import dist_checkpointing

    state = {}
    if dist_checkpointing.check_is_distributed_checkpoint(checkpoint):
        state = dist_checkpointing.load_common_state_dict(checkpoint)
    elif file := min(Path(checkpoint).glob("mp_rank_00*/model_optim_rng.pt"), default=None):
        state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    return state.get("args") or Namespace()
