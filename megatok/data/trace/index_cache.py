"""The files of Megatron's index cache.

For each GPTDataset, the cache has a description and three arrays:

    document_index   the data's sequences in the order of training, epoch after epoch
    sample_index     where each sample starts: a place in document_index, and an offset in tokens
    shuffle_index    the order in which the samples are given out

For the packed rows of an --sft job, `sequence_index` has the data's sequences row after row, and
`row_index` where each row starts in that.

For a blend, it has a description that holds those of its datasets, and two arrays that give each
of its samples a dataset and a sample of that.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatok.errors import FileError, library_failure
from megatok.io.files import read_json

DEFAULT_CACHE = "cache/{}_indices"
"""Without `--data-cache-path`: under a pair's prefix or in a folder, by Megatron's class."""
DESCRIPTION_FILE = re.compile(r"(?P<stem>[0-9a-f]{32}-\w+-(?P<split>\w+))-description\.txt")


class IndexDescription(NamedTuple):
    """A dataset's identifiers as Megatron spells them, and the hash that names its index."""

    text: str
    hash: str

    @classmethod
    def of(cls, identifiers: dict[str, Any]) -> "IndexDescription":
        text = json.dumps(identifiers, indent=4, default=lambda each: each.unique_identifiers)
        return cls(text, hashlib.md5(text.encode(), usedforsecurity=False).hexdigest())


@dataclass(frozen=True)
class CachedIndex:
    """That of a dataset or of a blend."""

    stem: Path
    """How the names of its files begin."""
    description: dict[str, Any]

    @classmethod
    def described(cls, cache: Path, description: dict[str, Any]) -> "CachedIndex":
        split = description["split" if "datasets" in description else "index_split"]
        name = f"{IndexDescription.of(description).hash}-{description['class']}-{split}"
        return cls(cache / name, description)

    @classmethod
    def at(cls, stem: Path) -> "CachedIndex":
        file = cls(stem, {}).description_file
        return cls(stem, read_json(file, dict[str, Any]))

    @property
    def description_file(self) -> Path:
        return Path(f"{self.stem}-description.txt")

    @property
    def is_blend(self) -> bool:
        return "datasets" in self.description

    def array_file(self, name: str) -> Path:
        return Path(f"{self.stem}-{name}.npy")

    def array(self, name: str) -> NDArray[Any]:
        file = self.array_file(name)
        with library_failure(FileError, f"Cannot read {file}", "Give the job's whole cache."):
            array: NDArray[Any] = np.load(file, mmap_mode="r", allow_pickle=False)
        return array

    def members(self) -> list["CachedIndex"]:
        """A blend's datasets, or else itself."""
        if not self.is_blend:
            return [self]
        return [
            CachedIndex.described(self.stem.parent, each) for each in self.description["datasets"]
        ]
