"""Texts to ids through an engine where it is known to agree, and through the reference elsewhere.

Three guards stand around the engine: a probe when it is loaded, the routing of each stretch of
text that it may get wrong, and a sample that the reference encodes again during the run.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from unicodedata import is_normalized

import numpy as np

from megatok.checks import replace_surrogates
from megatok.errors import TokenizationError, library_failure
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import within
from megatok.tokenizer.engines import probe
from megatok.tokenizer.engines.choice import check_version, route_for
from megatok.tokenizer.engines.cuts import Cuts, Stretch
from megatok.tokenizer.engines.encoded import (
    Array,
    Encoded,
    EncodedSpans,
    batches,
    joined,
    lengths_of,
)
from megatok.tokenizer.engines.engine import Engine, EngineMismatchError, ProcessLock
from megatok.tokenizer.engines.route import NoRouteError, Route
from megatok.tokenizer.engines.suspects import Strings

__all__ = ["CONTROL_NOTE", "Encoder", "EngineMismatchError", "reference_share"]

CONTROL_NOTE = "texts that spell out a control token"
BY_ENGINE = "engine"
"""The key in a count of bytes for those that the engine encoded. The others are reasons."""
TOKENS = "tokens that the engine cannot be trusted with"
UNBROKEN = "long text without a safe place to cut"
UNNORMALIZED = "conversations that normalising changes"
SPELLED_CONTROLS = "conversations that spell out a control token"

SAMPLE_SHARE = 0.02  # of the engine's CPU time
_FIRST_SAMPLE_SECONDS = 0.02  # so that a small job is checked too
_NOTEWORTHY_SHARE = 0.01

# Sizes in characters.
_BATCH = 1 << 22
_LONG_FOR_ENGINE = 1 << 20
_LONG_FOR_REFERENCE = 1 << 16  # tokenizers takes 150 bytes for each
_AROUND_TOKEN = 1 << 6
_SAMPLE = 1 << 13


class Encoder:
    """Gives the ids of `reference`, faster. It loads nothing until it is used.

    Args:
        refusal: A reason not to use an engine, if the caller has one.
        sample: Whether the reference checks a sample. Tests of the other guards turn that off.
    """

    def __init__(
        self,
        description: Description | None,
        reference: Codec,
        *,
        refusal: str | None = None,
        sample: bool = True,
    ) -> None:
        if description:  # whatever markers it does not tell of are the reference's to find
            unknown = reference.all_markers().keys() - description.rules.keys()
            description = description.leaving_to_reference(sorted(unknown))
        self._description, self._reference, self._refusal = description, reference, refusal
        self._sampler = _Sampler(SAMPLE_SHARE if sample else 0.0)
        self._controls = Strings(reference.control_tokens())
        self._lock = ProcessLock()
        self._routing: tuple[Route, Cuts] | str | None = None
        self._engines: dict[bool, Engine | str] = {}  # by `spans`; a string says why there is none

    # Loading.

    def load(self, *, spans: bool = False) -> str:
        """Load what `encode` needs, or else `encode_spans`. Returns the name of what will run."""
        engine = self._engine(spans)
        return "reference" if isinstance(engine, str) else engine.route.name

    @property
    def name(self) -> str:
        return self.load(spans=next(iter(self._engines), False))

    @property
    def reason(self) -> str:
        engine = self._engine(next(iter(self._engines), False))
        if isinstance(engine, str):
            return engine
        return "it is known to agree on this tokenizer, and passed the probe"

    def _route(self) -> tuple[Route, Cuts] | str:
        if self._routing is None:
            try:
                route = route_for(self._description)
                assert self._description
                self._routing = route, Cuts(route, self._description)
            except NoRouteError as error:
                self._routing = str(error)
        return self._routing

    def _engine(self, spans: bool) -> Engine | str:
        with self._lock():
            if spans not in self._engines:
                self._engines[spans] = self._refusal or self._start(spans)
            return self._engines[spans]

    def _start(self, spans: bool) -> Engine | str:
        routing, description = self._route(), self._description
        if isinstance(routing, str):
            return routing
        assert description
        route = routing[0]
        if spans and not route.finds_markers:
            return "no engine tells which characters this tokenizer's ids cover"
        parsed = description.all_rules().keys() if spans else description.markers
        agrees = self._spans_agree if spans else self._ids_agree
        try:
            check_version(route.name)
            with library_failure(NoRouteError, f"{route.name} cannot take it"):
                engine = Engine(description, route, parsed, self._reference.all_markers())
            for text in probe.texts(description, parsed):
                with suppress(TokenizationError):  # a pruned vocabulary may refuse it
                    if not agrees(engine, text):
                        return f"{route.name} gave other ids than the reference on the probe"
        except (NoRouteError, EngineMismatchError) as error:
            return str(error).removesuffix(".")
        return engine

    def _ids_agree(self, engine: Engine, text: str) -> bool:
        return bool(self._guarded(engine, [text], Counter()).ids.tolist() == self._whole(text))

    def _spans_agree(self, engine: Engine, text: str) -> bool:
        [found] = self._guarded_spans(engine, [text], [()], Counter()).split()
        return all(map(np.array_equal, found, self._reference_spans(text, ())))

    # Ids.

    def encode(
        self,
        texts: Sequence[str],
        *,
        notes: Counter[str] | None = None,
        usage: Counter[str] | None = None,
    ) -> Encoded:
        """Each text's ids, without the tokenizer's prefix and suffix.

        `notes` counts the texts that spell a control token, and `usage` the bytes by route.
        """
        self._check_types(texts)
        if notes is not None:
            notes[CONTROL_NOTE] += len(self._controls.texts_with_any(texts))
        engine = self._engine(False)
        if isinstance(engine, str):
            return Encoded.of_arrays(list(map(self._reference_ids, texts)))
        started, referred = time.thread_time(), Counter[str]()
        try:
            encoded = self._guarded(engine, texts, referred)
        except UnicodeEncodeError:
            return self.encode(list(map(replace_surrogates, texts)), usage=usage)
        check = partial(self._check_ids, engine, texts, encoded, encoded.bounds())
        self._sampler.spend(time.thread_time() - started, len(texts), check)
        _count_bytes(usage, texts, referred)
        return encoded

    def _guarded(self, engine: Engine, texts: Sequence[str], referred: Counter[str]) -> Encoded:
        lengths = lengths_of(texts)
        parts = [
            self._batch(engine, list(texts[batch]), lengths[batch], referred)
            for batch in batches(lengths, _BATCH)
        ]
        return Encoded(joined([part.ids for part in parts]), joined([p.lengths for p in parts]))

    def _batch(
        self, engine: Engine, texts: list[str], lengths: Array, referred: Counter[str]
    ) -> Encoded:
        """Texts that must be cut are taken out of `texts`, and their stretches encoded apart."""
        cuts, longest = self._cuts(), engine.route.longest
        assert cuts
        cut: dict[int, list[Stretch]] = {}
        size = min(_LONG_FOR_ENGINE, longest // 2)
        for index in (lengths > size).nonzero()[0].tolist():
            if len(stretches := cuts.every(texts[index], size)) > 1:
                cut[index], texts[index] = stretches, ""
            elif lengths[index] > longest:
                cut[index], texts[index] = [Stretch(texts[index], UNBROKEN)], ""
        for index, suspects in engine.suspects(texts).items():
            cut[index], texts[index] = cuts.around(texts[index], suspects), ""

        encoded, unusable = engine.encode(texts)
        for index in unusable:  # where in the text the token lies is found by encoding less
            stretches = cuts.every(texts[index], _AROUND_TOKEN)
            cut[index] = stretches if len(stretches) > 1 else [Stretch(texts[index], TOKENS)]
        if not cut:
            return encoded

        safe = [each.text for stretches in cut.values() for each in stretches if not each.reason]
        by_engine = iter(self._guarded(engine, safe, referred).split())

        def ids_of(stretch: Stretch) -> Array:
            if stretch.reason is None:
                return next(by_engine)
            referred[stretch.reason] += len(stretch.text.encode())
            return self._reference_ids(stretch.text)

        rows = {index: joined(list(map(ids_of, stretches))) for index, stretches in cut.items()}
        return encoded.replace_rows(rows)

    def _cuts(self) -> Cuts | None:
        routing = self._route()
        return None if isinstance(routing, str) else routing[1]

    def _reference_ids(self, text: str) -> Array:
        if len(text) > _LONG_FOR_REFERENCE and (cuts := self._cuts()):
            stretches = cuts.every(text, _LONG_FOR_REFERENCE)
            return joined([np.array(self._whole(each.text), np.int32) for each in stretches])
        return np.array(self._whole(text), np.int32)

    def _whole(self, text: str) -> list[int]:
        return self._reference.tokenize(text, bos=False, eos=False)

    def _check_types(self, texts: Sequence[str]) -> None:
        if set(map(type, texts)) - {str}:
            for text in texts:
                if not isinstance(text, str):
                    self._whole(text)  # for its error

    def _check_ids(
        self, engine: Engine, texts: Sequence[str], encoded: Encoded, bounds: Array, index: int
    ) -> None:
        text = texts[index]
        if len(text) > _SAMPLE:  # one long text would use up the time of many
            text = text[self._sampler.draw(len(text) - _SAMPLE) :][:_SAMPLE]
            agree = self._ids_agree(engine, text)
        else:
            agree = encoded.ids[bounds[index] : bounds[index + 1]].tolist() == self._whole(text)
        if not agree:
            raise _mismatch(engine, text)

    # Ids with their spans.

    def encode_spans(
        self,
        texts: Sequence[str],
        literals: Sequence[Sequence[Span]],
        *,
        usage: Counter[str] | None = None,
    ) -> EncodedSpans:
        """What the reference's `encode_spans` gives for each text with its `literal` spans."""
        self._check_types(texts)
        engine = self._engine(True)
        if isinstance(engine, str):
            rows = list(map(self._reference_spans, texts, literals))
            ids, starts, ends = (joined([row[place] for row in rows]) for place in range(3))
            return EncodedSpans(ids, lengths_of([row[0] for row in rows]), starts, ends)
        started, referred = time.thread_time(), Counter[str]()
        try:
            encoded = self._guarded_spans(engine, texts, literals, referred)
        except UnicodeEncodeError:
            return self.encode_spans(list(map(replace_surrogates, texts)), literals, usage=usage)
        bounds = Encoded(encoded.ids, encoded.lengths).bounds()

        def check(index: int) -> None:
            row = slice(bounds[index], bounds[index + 1])
            found = encoded.ids[row], encoded.starts[row], encoded.ends[row]
            right = self._reference_spans(texts[index], literals[index])
            if not all(map(np.array_equal, found, right)):
                raise _mismatch(engine, texts[index])

        self._sampler.spend(time.thread_time() - started, len(texts), check)
        _count_bytes(usage, texts, referred)
        return encoded

    def _guarded_spans(
        self,
        engine: Engine,
        texts: Sequence[str],
        literals: Sequence[Sequence[Span]],
        referred: Counter[str],
    ) -> EncodedSpans:
        """A text with anything suspect goes to the reference whole."""
        reasons = {index: found[0].reason for index, found in engine.suspects(texts).items()}
        too_long = (lengths_of(texts) > engine.route.longest).nonzero()[0]
        reasons |= dict.fromkeys(too_long.tolist(), UNBROKEN)
        if engine.route.normalizes:  # the pieces would spell another text
            changed = (n for n, text in enumerate(texts) if not is_normalized("NFC", text))
            reasons |= dict.fromkeys(changed, UNNORMALIZED)
        safe = ["" if index in reasons else text for index, text in enumerate(texts)]
        encoded, unusable = engine.encode_spans(safe)
        reasons |= dict.fromkeys(self._hiding_controls(encoded, literals), SPELLED_CONTROLS)
        reasons |= dict.fromkeys(unusable, TOKENS)
        rows = {}
        for index, reason in reasons.items():
            referred[reason] += len(texts[index].encode())
            rows[index] = self._reference_spans(texts[index], literals[index])
        return encoded.replace_rows(rows)

    def _hiding_controls(
        self, encoded: EncodedSpans, literals: Sequence[Sequence[Span]]
    ) -> Collection[int]:
        """The texts in which the engine parsed a control token that is to stay text."""
        if not any(literals):
            return ()
        controls = list(self._reference.control_tokens().values())
        places = np.isin(encoded.ids, controls).nonzero()[0]
        owners = encoded.lengths.cumsum().searchsorted(places, "right")
        columns = (
            column.tolist() for column in (owners, encoded.starts[places], encoded.ends[places])
        )
        return {
            index
            for index, start, end in zip(*columns, strict=True)
            if literals[index] and within(literals[index], start, end)
        }

    def _reference_spans(self, text: str, literal: Sequence[Span]) -> tuple[Array, Array, Array]:
        ids, spans = self._reference.encode_spans(text, literal=literal)
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        return np.array(ids, np.int32), starts, ends


class _Sampler:
    """Spends a share of the engine's time on checking texts that it draws."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._credit = _FIRST_SAMPLE_SECONDS if share else 0.0
        self.draw = random.SystemRandom().randrange  # forked workers must not draw alike

    def spend(self, seconds: float, count: int, check: Callable[[int], None]) -> None:
        self._credit += self._share * seconds
        if self._credit <= 0 or not count:
            return
        first = self.draw(count)
        for step in range(count):
            started = time.thread_time()
            check((first + step) % count)
            self._credit -= time.thread_time() - started
            if self._credit <= 0:
                return


def _count_bytes(usage: Counter[str] | None, texts: Sequence[str], referred: Counter[str]) -> None:
    """`referred` has the bytes that the reference encoded, by reason."""
    if usage is not None:
        # The engine has left its UTF-8 in each string, so this only copies.
        size = sum([len(text) if text.isascii() else len(text.encode()) for text in texts])
        usage.update(referred)
        usage[BY_ENGINE] += size - referred.total()


def _mismatch(engine: Engine, text: str) -> EngineMismatchError:
    return EngineMismatchError(
        f"{engine.route.name} gave other ids than the reference for the text {text[:60]!r}."
    )


def reference_share(usage: Mapping[str, int]) -> str | None:
    """A sentence on what the reference encoded in the engine's place, if that is much."""
    total = sum(usage.values())
    reasons = Counter({reason: size for reason, size in usage.items() if reason != BY_ENGINE})
    if reasons.total() <= _NOTEWORTHY_SHARE * total:
        return None
    shares = ", ".join(f"{size / total:.1%} for {reason}" for reason, size in reasons.most_common())
    return f"The reference encoded {reasons.total() / total:.1%} of the text: {shares}."
