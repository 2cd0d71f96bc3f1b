"""A loaded engine: it says what in a text is suspect, and encodes the texts in which nothing is."""

import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from megatok.errors import MismatchError, library_failure
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.engines.encoded import (
    NO_ROOM,
    Array,
    Encoded,
    EncodedSpans,
    Room,
    lengths_of,
)
from megatok.tokenizer.engines.libraries import Library
from megatok.tokenizer.engines.markers import Markers
from megatok.tokenizer.engines.route import DISTRUSTED, DummyPrefix, Route
from megatok.tokenizer.engines.suspects import CodePoints, Suspect, matches
from megatok.tokenizer.engines.texts import Texts

CACHE_BYTES = 256 << 20
_STATM = Path("/proc/self/statm")

CHARACTERS = "characters that the engine reads otherwise"
MARKERS = "added tokens that the engine finds otherwise"
SPLITS = "words that the engine splits otherwise"


class EngineMismatchError(MismatchError):
    """An engine that had passed every other guard gave other ids than the reference."""


class ProcessLock:
    """A lock that is free in a forked child, whichever thread of the parent held it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class Engine:
    """A route's library, loaded with a tokenizer's markers. Threads and forks may share it.

    Args:
        parsed: The markers that get their ids.
        marker_ids: Those ids. A pruned vocabulary may lack some.
    """

    def __init__(
        self,
        description: Description,
        route: Route,
        parsed: Collection[str],
        marker_ids: Mapping[str, int],
    ) -> None:
        self.route = route
        self._markers = markers = Markers(description, route, parsed)
        sets, characters = markers.changed_by_nfc()
        characters += route.suspect_characters
        self._code_points = CodePoints([*route.suspect_sets, *sets], characters)

        # The engine numbers markers after the model's tokens, and one table maps all its ids.
        found, size = markers.found_by_engine, len(route.model_ids)
        self._to_find = {**route.own_markers, **{name: size + n for n, name in enumerate(found)}}
        model_ids = np.array(route.model_ids, np.int32)
        if description.id_map is not None:
            # The last entry serves the ids past the map's end, and DISTRUSTED, which is -1.
            id_map = np.array([*description.id_map, DISTRUSTED], np.int32)
            model_ids = id_map[np.minimum(model_ids, len(id_map) - 1)]
        added = np.array([marker_ids.get(name, DISTRUSTED) for name in found], np.int32)
        self._ids = np.concatenate([model_ids, added])
        self._first_moved = int(np.append(self._ids != np.arange(len(self._ids)), True).argmax())

        self._lock = ProcessLock()
        self._library: Library | None = route.load(self._to_find)
        self._ceiling, self._growth = _resident_bytes() + CACHE_BYTES, 0
        self._piece_lengths: tuple[Array, Array] | None = None

    def suspects(self, texts: Texts) -> dict[int, list[Suspect]]:
        """For the index of each text that has any, its suspects in order."""
        finds = {CHARACTERS: self._code_points.find(texts), MARKERS: self._markers.suspects(texts)}
        if self.route.suspect_pattern:
            finds[SPLITS] = matches(self.route.suspect_pattern, texts, self._markers.find(texts))
        found = defaultdict(list)
        for reason, places in finds.items():
            for index, start, end in places:
                found[index].append(Suspect(start, end, reason))
        return {index: sorted(suspects) for index, suspects in found.items()}

    def encode(self, texts: Texts, room: Room) -> tuple[Encoded, list[int]]:
        """The ids, and the indices of the texts whose ids must not be used."""
        encoded, _ = self._run(texts, room)
        return encoded, self._map_ids(encoded)

    def encode_spans(self, texts: Texts) -> tuple[EncodedSpans, list[int]]:
        """The same, with spans that follow from the lengths of the pieces."""
        encoded, prefixes = self._run(texts, NO_ROOM)
        characters, starts_inside = self._lengths()
        # In all the texts joined, dummy prefixes and all.
        counts = characters.take(encoded.ids)
        ends = counts.cumsum(dtype=np.int64)
        starts = ends - counts - starts_inside.take(encoded.ids)
        if any(prefixes):
            spaces = _joined_places(texts, prefixes)
            starts -= spaces.searchsorted(starts)
            ends = np.maximum(ends - spaces.searchsorted(ends), starts + 1)
        before = np.append(0, ends)[encoded.bounds()[:-1]].repeat(encoded.lengths)
        unusable = self._map_ids(encoded)
        return EncodedSpans(*encoded, starts - before, ends - before), unusable

    def _run(self, texts: Texts, room: Room) -> tuple[Encoded, list[list[int]]]:
        """The engine's own ids, and the places of the dummy prefixes."""
        prefixes = []
        prefixed: Sequence[str] = texts
        if self.route.dummy_prefix is not DummyPrefix.NEVER:
            prefixes = self._markers.prefix_places(texts)
            prefixed = list(map(_with_spaces, texts, prefixes))
        with self._lock():
            encoded = self._call(prefixed, room)
        if len(encoded.lengths) != len(texts) or encoded.lengths.sum() != len(encoded.ids):
            raise EngineMismatchError(f"{self.route.name} answered for other texts than it got.")
        return encoded, prefixes

    def _call(self, texts: Sequence[str], room: Room) -> Encoded:
        # It is put back only after the call, so a child that is forked meanwhile loads its own.
        library, self._library = self._loaded(), None
        before = _resident_bytes()
        with library_failure(EngineMismatchError, f"{self.route.name} failed"):
            encoded = library.encode(texts, room)
        # An engine remembers every word that it has seen, and only a new one forgets. Growth
        # between our calls is the caller's, and no reason for a new one.
        after = _resident_bytes()
        self._growth += after - before
        if after > self._ceiling and self._growth > CACHE_BYTES:
            self._growth = 0
        else:
            self._library = library
        return encoded

    def _loaded(self) -> Library:
        if self._library is None:
            self._library = self.route.load(self._to_find)
        return self._library

    def _map_ids(self, encoded: Encoded) -> list[int]:
        """Make the ids the tokenizer's, in place. Returns the texts that have a distrusted one."""
        if encoded.ids.max(initial=-1) < self._first_moved:
            return []
        moved = (encoded.ids >= self._first_moved).nonzero()[0]
        encoded.ids[moved] = ids = self._ids.take(encoded.ids.take(moved))
        return encoded.texts_at(moved[ids < 0])

    def _lengths(self) -> tuple[Array, Array]:
        """For each id, the characters that start in it, and 1 if it starts inside another."""
        with self._lock():
            if self._piece_lengths is None:
                spelled = self._loaded().pieces()
                pieces = [spelled.get(each) or b"?" for each in range(len(self._ids))]
                is_first = np.frombuffer(b"".join(pieces), np.uint8) & 0xC0 != 0x80
                sizes = lengths_of(pieces)
                starts = sizes.cumsum() - sizes
                counts = np.add.reduceat(is_first, starts, dtype=np.int32)
                self._piece_lengths = counts, (~is_first[starts]).astype(np.int32)
            return self._piece_lengths


def _with_spaces(text: str, places: list[int]) -> str:
    if places == [0]:
        return " " + text
    return " ".join(text[start:end] for start, end in pairwise(chain([0], places, [len(text)])))


def _joined_places(texts: Texts, places: list[list[int]]) -> Array:
    """Where the spaces that were put at each text's `places` lie, once all texts are joined."""
    lengths = lengths_of(texts)
    firsts = (lengths.cumsum() - lengths).repeat(lengths_of(places))
    spaces: Array = firsts + list(chain.from_iterable(places)) + np.arange(len(firsts))
    return spaces


def _resident_bytes() -> int:
    try:
        with _STATM.open("rb", buffering=0) as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:  # macOS has only the peak, and counts it in bytes
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
