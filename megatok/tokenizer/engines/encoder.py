"""Texts to ids through an engine where it is known to agree, and through the reference elsewhere.

Three guards stand around the engine: a probe when it is loaded, the routing of each stretch of
text that it may get wrong, and a sample that the reference encodes again during the run.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from megatok.errors import TokenizationError, library_failure
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import within
from megatok.tokenizer.engines import probe, sweep
from megatok.tokenizer.engines.choice import route_for
from megatok.tokenizer.engines.cuts import Cuts
from megatok.tokenizer.engines.encoded import NO_ROOM, Encoded, EncodedSpans, Room
from megatok.tokenizer.engines.engine import Engine, EngineMismatchError, ProcessLock
from megatok.tokenizer.engines.route import MOST_UNBROKEN_FOR_TOKENIZERS, NoRouteError, Route
from megatok.tokenizer.engines.routing import Literals, Reference, Router
from megatok.tokenizer.engines.suspects import Strings
from megatok.tokenizer.engines.texts import Texts

CONTROL_NOTE = "texts that spell out a control token"
BY_ENGINE = "engine"
"""The key in a count of bytes for those that the engine encoded. The others are reasons."""

_SAMPLE_SHARE = 0.02  # of the engine's CPU time
_FIRST_SAMPLE_SECONDS = 0.02  # so that a small job is checked too
_SAMPLE_CHARACTERS = 1 << 13  # one long text would use up the time of many
_NOTEWORTHY_SHARE = 0.01
_STEP_TO_UNBROKEN = 1 << 12  # characters: a run is measured to within so many
_draw = random.SystemRandom().randrange  # forked workers must not draw alike


class Encoder:
    """Gives the ids of `reference`, faster. It loads nothing until it is used.

    Args:
        refusal: A reason not to use an engine, if the caller has one.
    """

    def __init__(
        self,
        description: Description | None,
        reference: Codec,
        *,
        refusal: str | None = None,
    ) -> None:
        if description:  # whatever markers it does not tell of are the reference's to find
            unknown = reference.all_markers().keys() - description.rules.keys()
            description = description.leaving_to_reference(sorted(unknown))
        self._description, self._refusal = description, refusal
        self._reference = Reference(reference, self._cuts)
        self._controls = Strings(reference.control_tokens())
        self._sample_seconds = _FIRST_SAMPLE_SECONDS
        self._lock = ProcessLock()
        # In both, a string says why there is none.
        self._known: tuple[Route, Cuts] | str | None = None
        self._routers: dict[bool, Router | str] = {}  # by whether it is for spans

    def load(self, *, spans: bool = False) -> str:
        """Load what `encode` needs, or else `encode_spans`. Returns the name of what will run."""
        router = self._router(spans)
        return "reference" if isinstance(router, str) else router.name

    @property
    def name(self) -> str:
        """What runs, for the kind of call that was loaded first."""
        return self.load(spans=next(iter(self._routers), False))

    @property
    def reason(self) -> str:
        router = self._router(next(iter(self._routers), False))
        if isinstance(router, str):
            return router
        if release := sweep.unswept_release(router.name):
            return f"its release {release} passed a sweep on this tokenizer, and the probe"
        return "it is known to agree on this tokenizer, and passed the probe"

    def encode(
        self,
        texts: Sequence[str],
        *,
        room: Room = NO_ROOM,
        notes: Counter[str] | None = None,
        usage: Counter[str] | None = None,
    ) -> Encoded:
        """Each text's ids, without the tokenizer's prefix and suffix.

        `notes` counts the texts that spell a control token, and `usage` the bytes by route.
        """
        texts = self._as_texts(texts)
        if notes is not None:
            notes[CONTROL_NOTE] += len(self._controls.texts_with_any(texts))
        router = self._router(spans=False)
        if isinstance(router, str):
            return Encoded.of(list(map(self._reference.ids, texts))).with_room(room)
        started, referred = time.thread_time(), Counter[str]()
        encoded = router.ids(texts, referred, room)

        def agrees(index: int, window: slice | None) -> bool:
            if window:
                return self._ids_agree(router, texts[index][window])
            found = room.within(encoded.row(index))
            return np.array_equal(found, self._reference.uncut_ids(texts[index]))

        self._check_sample(router, texts, agrees, time.thread_time() - started)
        _count_bytes(usage, texts, referred)
        return encoded

    def encode_spans(
        self, texts: Sequence[str], literals: Literals, *, usage: Counter[str] | None = None
    ) -> EncodedSpans:
        """What the reference's `encode_spans` gives for each text with its `literal` spans."""
        texts = self._as_texts(texts)
        router = self._router(spans=True)
        if isinstance(router, str):
            return EncodedSpans.of(list(map(self._reference.spans, texts, literals)))
        started, referred = time.thread_time(), Counter[str]()
        encoded = router.spans(texts, literals, referred)

        def agrees(index: int, window: slice | None) -> bool:
            if window:
                literal = within(literals[index], window.start, window.stop) or ()
                return self._spans_agree(router, texts[index][window], literal)
            right = self._reference.uncut_spans(texts[index], literals[index])
            return all(map(np.array_equal, encoded.row(index), right))

        self._check_sample(router, texts, agrees, time.thread_time() - started)
        _count_bytes(usage, texts, referred)
        return encoded

    def check_breakable(self, texts: Texts) -> None:
        """Refuse what would take more memory than a worker may, whichever library is to run."""
        largest = texts.sizes.max(initial=0)
        if largest <= MOST_UNBROKEN_FOR_TOKENIZERS or isinstance(known := self._route(), str):
            return
        route, cuts = known
        for index in np.flatnonzero(texts.sizes > route.most_unbroken).tolist():
            for stretch in cuts.every(texts[index], _STEP_TO_UNBROKEN):
                if (size := len(stretch.text.encode())) > route.most_unbroken:
                    raise TokenizationError(
                        f"It has {size:,} bytes in a row with no space or other place to cut them, "
                        f"and over {route.most_unbroken:,} would take too much memory with this "
                        "tokenizer. Split it, or leave it out."
                    )

    def _as_texts(self, strings: Sequence[str]) -> Texts:
        try:
            return Texts.of(strings)
        except TypeError:
            for text in strings:
                if not isinstance(text, str):
                    self._reference.codec.encode_spans(text)  # for its error
            raise

    # Loading and probing.

    def _route(self) -> tuple[Route, Cuts] | str:
        if self._description is None:
            return "no engine knows this kind of tokenizer"
        if self._known is None:
            try:
                route = route_for(self._description)
                self._known = route, Cuts(route, self._description)
            except NoRouteError as error:
                self._known = str(error)
        return self._known

    def _cuts(self) -> Cuts | None:
        known = self._route()
        return None if isinstance(known, str) else known[1]

    def _router(self, spans: bool) -> Router | str:
        with self._lock():
            if spans not in self._routers:
                self._routers[spans] = self._refusal or self._probed_router(spans)
            return self._routers[spans]

    def _probed_router(self, spans: bool) -> Router | str:
        known, description = self._route(), self._description
        if isinstance(known, str):
            return known
        assert description
        route, cuts = known
        if spans and not route.finds_markers:
            return "no engine tells which characters this tokenizer's ids cover"
        parsed = description.all_rules().keys() if spans else description.markers
        agrees: Callable[[Router, str], bool] = self._spans_agree if spans else self._ids_agree
        try:
            sweep.check_installed(route.name)
            with library_failure(NoRouteError, f"{route.name} cannot take it"):
                engine = Engine(description, route, parsed, self._reference.codec.all_markers())
            router = Router(engine, self._reference, cuts)
            for text in probe.texts(description, parsed):
                with suppress(TokenizationError):  # a pruned vocabulary may refuse it
                    if not agrees(router, text):
                        return f"{route.name} gave other ids than the reference on the probe"
            sweep.check_release(route, self._reference.codec.innermost)
        except (NoRouteError, EngineMismatchError) as error:
            return str(error).removesuffix(".")
        return router

    def _ids_agree(self, router: Router, text: str) -> bool:
        found = router.ids(Texts.of([text]), Counter()).ids
        return np.array_equal(found, self._reference.uncut_ids(text))

    def _spans_agree(self, router: Router, text: str, literal: Sequence[Span] = ()) -> bool:
        found = router.spans(Texts.of([text]), [literal], Counter()).row(0)
        return all(map(np.array_equal, found, self._reference.uncut_spans(text, literal)))

    def _check_sample(
        self,
        router: Router,
        texts: Sequence[str],
        agrees: Callable[[int, slice | None], bool],
        engine_seconds: float,
    ) -> None:
        """Spend a share of the engine's time on checking texts, or windows of long ones."""
        if not texts:
            return
        self._sample_seconds += _SAMPLE_SHARE * engine_seconds
        first = _draw(len(texts))
        for step in range(len(texts)):
            if self._sample_seconds <= 0:
                return
            started, index, window = time.thread_time(), (first + step) % len(texts), None
            if (excess := len(texts[index]) - _SAMPLE_CHARACTERS) > 0:
                start = _draw(excess)
                window = slice(start, start + _SAMPLE_CHARACTERS)
            with suppress(TokenizationError):  # a window may hold what a pruned vocabulary refuses
                if not agrees(index, window):
                    shown = texts[index][window or slice(None)][:60]
                    raise EngineMismatchError(
                        f"{router.name} gave other ids than the reference for the text {shown!r}."
                    )
            self._sample_seconds -= time.thread_time() - started


def _count_bytes(usage: Counter[str] | None, texts: Texts, referred: Counter[str]) -> None:
    if usage is not None:
        usage.update(referred)
        usage[BY_ENGINE] += len(texts.utf8) - referred.total()


def reference_share(usage: Mapping[str, int]) -> str | None:
    """A sentence on what the reference encoded in the engine's place, if that is much."""
    total = sum(usage.values())
    reasons = Counter({reason: size for reason, size in usage.items() if reason != BY_ENGINE})
    if reasons.total() <= _NOTEWORTHY_SHARE * total:
        return None
    shares = ", ".join(f"{size / total:.1%} for {reason}" for reason, size in reasons.most_common())
    return f"The reference encoded {reasons.total() / total:.1%} of the text: {shares}."
