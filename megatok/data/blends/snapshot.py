"""A dataset as it was at one moment: its parts in order, with their sizes and checksums.

Ranks pass snapshots to each other, and checkpoints and index caches store them.
"""

from collections import defaultdict

import msgspec
import xxhash

from megatok.data.store import names
from megatok.data.store.datasets import Dataset
from megatok.data.store.pairs import Listing, Pair
from megatok.errors import MismatchError
from megatok.io import storage
from megatok.io.urls import without_secrets


class ListedPart(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    ids: Listing
    mask: Listing | None = None

    def matches(self, other: "ListedPart") -> bool:
        masks = [part.mask.content if part.mask else None for part in (self, other)]
        return self.ids.matches(other.ids) and masks[0] == masks[1]


class Snapshot(msgspec.Struct, frozen=True):
    name: str
    folder: str
    """Where the parts' files lie."""
    parts: list[ListedPart]

    @classmethod
    def of(cls, dataset: Dataset) -> "Snapshot":
        def listed(number: int) -> ListedPart:
            pair, mask = dataset.pairs[number], dataset.masks and dataset.masks[number]
            name = storage.split(pair.prefix)[1]
            return ListedPart(name, pair.listed(), mask.listed() if mask else None)

        parts = storage.overlapped(listed, range(len(dataset.pairs)), at=dataset.name)
        return cls(dataset.name, storage.split(dataset.pairs[0].prefix)[0], parts)

    @property
    def documents(self) -> int:
        return sum(part.ids.documents for part in self.parts)

    @property
    def sequences(self) -> int:
        return sum(part.ids.sequences for part in self.parts)

    @property
    def tokens(self) -> int:
        return sum(part.ids.tokens for part in self.parts)

    def dataset(self) -> Dataset:
        """No file is read until it is needed."""
        pairs, masks = [], []
        for part in self.parts:
            prefix = storage.join(self.folder, part.name)
            pairs.append(Pair(prefix, part.ids))
            if part.mask and (mask_prefix := names.mask_prefix(prefix)):
                masks.append(Pair(mask_prefix, part.mask))
        return Dataset(self.name, pairs, masks or None)

    def checksum(self) -> str:
        """Equal for the same data under any name."""
        contents = [(part.ids, part.mask) for part in self.parts]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(contents))

    def for_storing(self) -> "Snapshot":
        name, folder = (without_secrets(storage.absolute(at)) for at in (self.name, self.folder))
        return Snapshot(name, folder, self.parts)

    def within(self, today: "Snapshot") -> "Snapshot":
        """These same parts, where they lie today. Raises if one is no longer among today's."""
        unused = defaultdict(list)
        for part in reversed(today.parts):
            unused[part.ids.content].append(part)
        found, lost = [], []
        for part in self.parts:
            candidates = unused[part.ids.content]
            if match := next(filter(part.matches, reversed(candidates)), None):
                candidates.remove(match)
                found.append(ListedPart(match.name, part.ids, part.mask))
            elif not part.ids.tokens:  # a blend file leaves it out, and nothing is read from it
                found.append(part)
            else:
                lost.append(part)
        if lost:
            raise MismatchError(self._loss(lost, today))
        return Snapshot(today.name, today.folder, found)

    def _loss(self, lost: list[ListedPart], today: "Snapshot") -> str:
        name = without_secrets(today.name)
        if len(lost) == len(self.parts):
            return f"{name} holds other data: {today._size()}, in place of {self._size()}"
        return (
            f"{len(lost):,} of the {len(self.parts):,} parts of {name} have been withdrawn or "
            f"rebuilt, the first of them {lost[0].name}"
        )

    def _size(self) -> str:
        checksum = self.checksum()[:8]
        return f"{self.tokens:,} tokens in {self.documents:,} documents (checksum {checksum})"
