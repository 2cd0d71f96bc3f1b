"""Texts to ids through an engine where it is known to agree, and through the reference elsewhere.

Three guards stand around the engine: a probe at start-up, routing of the texts that it is known
to get wrong, and a sample that the reference encodes again during the run.
"""

import mmap
import random
import time
from collections import Counter
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatok.errors import MismatchError, first_line
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.choice import route_for
from megatok.tokenizer.engines.probe import PROBES
from megatok.tokenizer.engines.route import Encoded, NoRouteError, Route
from megatok.tokenizer.engines.suspects import CodePoints

CONTROL_NOTE = "texts that spell out a control token"
SAMPLE_SHARE = 0.04  # of the engine's CPU time
SAMPLE_CHARACTERS = 1 << 14
CACHE_BYTES = 256 << 20
_FIRST_SAMPLE_SECONDS = 0.02  # so that a small job is checked too


class EngineMismatchError(MismatchError):
    """An engine that had passed every other guard gave other ids than the reference."""


class ReferenceEncoder:
    """The tokenizer's own library, a text at a time."""

    name = "reference"

    def __init__(self, tokenizer: Tokenizer, reason: str) -> None:
        self.tokenizer, self.reason = tokenizer, reason
        self._controls = Spellings(tokenizer.control_tokens())

    def encode(self, texts: list[str], notes: Counter[str]) -> Encoded:
        """Ids without the tokenizer's prefix and suffix."""
        notes[CONTROL_NOTE] += len(self._controls.texts_with_any(texts))
        return self._reference(texts)

    def _reference(self, texts: list[str]) -> Encoded:
        return Encoded.of(self.tokenizer.tokenize_batch(texts, bos=False, eos=False))


class EngineEncoder(ReferenceEncoder):
    """Raises NoRouteError if no engine is recognised, loads and passes the probe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, "it is known to agree on this tokenizer, and passed the probe")
        description = tokenizer.describe()
        self.route = route_for(description)
        assert description
        self.name = self.route.name
        self._id_map = _id_map(description, self.route, tokenizer.vocab_size)
        routed = description.markers | self.route.spellings
        self._routed = Spellings(routed)
        self._noteworthy = Spellings(routed | tokenizer.control_tokens().keys())
        self._code_points = CodePoints(self.route.suspects)
        self._credit, self._memory_limit = _FIRST_SAMPLE_SECONDS, 0
        self._random = random.SystemRandom()  # forked workers must not draw alike
        try:
            self._engine = self.route.load()
            found = self._guarded(PROBES, Counter())
        except (KeyboardInterrupt, SystemExit, NoRouteError):
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            raise NoRouteError(f"{self.name} cannot take it: {first_line(error)[:-1]}") from error
        if not all(map(np.array_equal, found, self._reference(PROBES))):
            raise NoRouteError(f"{self.name} gave other ids than the reference on the probe")

    def encode(self, texts: list[str], notes: Counter[str]) -> Encoded:
        if not texts:
            return Encoded.of([])
        started = time.process_time()
        encoded = self._guarded(texts, notes)
        self._credit += SAMPLE_SHARE * (time.process_time() - started)
        self._check_sample(texts, encoded)
        self._bound_cache()
        return encoded

    def suspects(self, texts: list[str], notes: Counter[str]) -> set[int]:
        """The indices of the texts that the engine must not be asked about."""
        found = self._code_points.texts_with_any(texts)
        for index in self._noteworthy.texts_with_any(texts):  # one pass serves both questions
            notes[CONTROL_NOTE] += self._controls.occur_in(texts[index])
            if self._routed.occur_in(texts[index]):
                found.add(index)
        if self.route.is_suspect:
            found.update(compress(range(len(texts)), map(self.route.is_suspect, texts)))
        return found

    def _guarded(self, texts: list[str], notes: Counter[str]) -> Encoded:
        suspects = self.suspects(texts, notes)
        safe = list(texts)
        for index in suspects:
            safe[index] = ""
        try:
            ids, lengths = self._engine(safe)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:
            raise EngineMismatchError(f"{self.name} failed: {first_line(error)}") from error
        if len(lengths) != len(texts) or lengths.sum() != len(ids):
            raise EngineMismatchError(f"{self.name} answered for other texts than it was given.")
        if self._id_map is not None:
            ids = self._id_map.take(ids, mode="clip")
            unusable = np.flatnonzero(ids < 0)
            suspects.update(np.searchsorted(np.cumsum(lengths), unusable, "right").tolist())
        return self._with_reference(Encoded(ids, lengths), texts, sorted(suspects))

    def _with_reference(self, encoded: Encoded, texts: list[str], indices: list[int]) -> Encoded:
        if not indices:
            return encoded
        lengths, ends = encoded.lengths.copy(), np.cumsum(encoded.lengths)
        parts, position = [], 0
        for index in indices:
            right = self._reference([texts[index]]).ids
            parts += [encoded.ids[position : ends[index] - lengths[index]], right]
            lengths[index], position = len(right), ends[index]
        return Encoded(np.concatenate([*parts, encoded.ids[position:]]), lengths)

    def _check_sample(self, texts: list[str], encoded: Encoded) -> None:
        ends = np.cumsum(encoded.lengths)
        first = self._random.randrange(len(texts))
        for step in range(len(texts)):
            if self._credit <= 0:
                return
            started = time.process_time()
            index = (first + step) % len(texts)
            text, ids = (
                texts[index],
                encoded.ids[ends[index] - encoded.lengths[index] : ends[index]],
            )
            if len(text) > SAMPLE_CHARACTERS:  # one long text would use up the time of many
                start = self._random.randrange(len(text) - SAMPLE_CHARACTERS)
                text = text[start : start + SAMPLE_CHARACTERS]
                ids = self._guarded([text], Counter()).ids
            if not np.array_equal(ids, self._reference([text]).ids):
                raise EngineMismatchError(
                    f"{self.name} gave other ids than the reference for the text {text[:60]!r}."
                )
            self._credit -= time.process_time() - started

    def _bound_cache(self) -> None:
        """gigatoken remembers every word that it has seen, and only a new engine forgets."""
        resident = _resident_bytes()
        if self._memory_limit and resident > self._memory_limit:
            del self._engine
            self._engine = self.route.load()
            self._memory_limit, resident = 0, _resident_bytes()
        self._memory_limit = self._memory_limit or resident + CACHE_BYTES


def choose_encoder(tokenizer: Tokenizer, *, refusal: str | None) -> ReferenceEncoder:
    """`refusal` is a reason not to use an engine, if the caller has one."""
    if refusal is None:
        try:
            return EngineEncoder(tokenizer)
        except NoRouteError as error:
            refusal = str(error)
    return ReferenceEncoder(tokenizer, refusal)


def _id_map(description: Description, route: Route, size: int) -> NDArray[np.int32] | None:
    """From the engine's ids to the tokenizer's, with -1 for those that cannot be used."""
    if description.id_map is None and not route.distrusted_ids:
        return None
    given = range(size) if description.id_map is None else description.id_map
    table = np.append(given, -1).astype(np.int32)  # the last entry serves all higher ids
    table.put(list(route.distrusted_ids), -1, mode="clip")
    return table


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # macOS has only the peak, and counts it in bytes
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
