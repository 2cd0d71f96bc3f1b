"""Sharing out texts between an engine and the reference, a stretch at a time.

`referred` counts the bytes that the reference encodes, by the reason.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from unicodedata import is_normalized

import numpy as np

from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import within
from megatok.tokenizer.engines.cuts import Cuts, Stretch
from megatok.tokenizer.engines.encoded import (
    NO_ROOM,
    Array,
    Encoded,
    EncodedSpans,
    Room,
    SpansRow,
    batches,
    joined,
    lengths_of,
)
from megatok.tokenizer.engines.engine import Engine
from megatok.tokenizer.engines.texts import Texts

Literals = Sequence[Sequence[Span]]

TOKENS = "tokens that the engine cannot be trusted with"
UNBROKEN = "long text without a safe place to cut"
UNNORMALIZED = "conversations that normalising changes"
SPELLED_CONTROLS = "conversations that spell out a control token"

_BATCH = 1 << 23  # bytes
# Sizes in characters.
_LONG_FOR_ENGINE = 1 << 20
_LONG_FOR_REFERENCE = 1 << 16  # tokenizers takes 150 bytes for each
_AROUND_TOKEN = 1 << 6
_AROUND_SUSPECT_IN_SPANS = 1 << 10


class Reference:
    """The tokenizer's own library, which gets a long text in stretches if `cuts` gives any."""

    def __init__(self, codec: Codec, cuts: Callable[[], Cuts | None]) -> None:
        self.codec, self._cuts = codec, cuts

    def ids(self, text: str) -> Array:
        if len(text) > _LONG_FOR_REFERENCE and (cuts := self._cuts()):
            stretches = cuts.every(text, _LONG_FOR_REFERENCE)
            return joined([self.uncut_ids(each.text) for each in stretches])
        return self.uncut_ids(text)

    def uncut_ids(self, text: str) -> Array:
        return np.array(self.codec.tokenize(text, bos=False, eos=False), np.int32)

    def spans(self, text: str, literal: Sequence[Span]) -> SpansRow:
        if len(text) > _LONG_FOR_REFERENCE and (cuts := self._cuts()):
            stretches = cuts.every(text, _LONG_FOR_REFERENCE)
            return _spans_by_stretch(cuts, stretches, literal, partial(map, self.uncut_spans))
        return self.uncut_spans(text, literal)

    def uncut_spans(self, text: str, literal: Sequence[Span]) -> SpansRow:
        ids, spans = self.codec.encode_spans(text, literal=literal)
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        return np.array(ids, np.int32), starts, ends


class Router:
    """Gives the reference's results, with as much as it can from the engine."""

    def __init__(self, engine: Engine, reference: Reference, cuts: Cuts) -> None:
        self.name = engine.route.name
        self._engine, self._reference, self._cuts = engine, reference, cuts
        self._control_ids = np.array(list(reference.codec.control_tokens().values()), np.int32)

    def ids(self, texts: Texts, referred: Counter[str], room: Room = NO_ROOM) -> Encoded:
        some = batches(texts.sizes, _BATCH)
        parts = [self._batch_ids(texts[batch], referred, room) for batch in some]
        return Encoded(
            joined([each.ids for each in parts]), joined([each.lengths for each in parts])
        )

    def _batch_ids(self, texts: Texts, referred: Counter[str], room: Room) -> Encoded:
        """A text that must be cut is left blank, and its stretches are encoded apart."""
        cuts, longest = self._cuts, self._engine.route.longest
        cut: dict[int, list[Stretch]] = {}
        size = min(_LONG_FOR_ENGINE, longest // 2)
        for index in np.flatnonzero(texts.sizes > size).tolist():
            if len(stretches := cuts.every(texts[index], size)) > 1:
                cut[index] = stretches
            elif len(texts[index]) > longest:
                cut[index] = [Stretch(texts[index], UNBROKEN)]
        for index, suspects in self._engine.suspects(texts.blanked(list(cut))).items():
            cut[index] = cuts.around(texts[index], suspects)

        encoded, unusable = self._engine.encode(texts.blanked(list(cut)), room)
        for index in unusable:  # where in the text the token lies is found by encoding less
            stretches = cuts.every(texts[index], _AROUND_TOKEN)
            cut[index] = stretches if len(stretches) > 1 else [Stretch(texts[index], TOKENS)]
        rows = self._stretch_ids(cut, referred) if cut else {}
        return encoded.replace_rows({index: room.around(ids) for index, ids in rows.items()})

    def _stretch_ids(
        self, cut: dict[int, list[Stretch]], referred: Counter[str]
    ) -> dict[int, Array]:
        safe = [each.text for stretches in cut.values() for each in stretches if not each.reason]
        by_engine = iter(self.ids(Texts.of(safe), referred).split())

        def ids_of(stretch: Stretch) -> Array:
            if stretch.reason is None:
                return next(by_engine)
            referred[stretch.reason] += len(stretch.text.encode())
            return self._reference.ids(stretch.text)

        return {index: joined(list(map(ids_of, stretches))) for index, stretches in cut.items()}

    def spans(self, texts: Texts, literals: Literals, referred: Counter[str]) -> EncodedSpans:
        route = self._engine.route
        reasons = {index: found[0].reason for index, found in self._engine.suspects(texts).items()}
        large = np.flatnonzero(texts.sizes > route.longest).tolist()
        reasons |= {index: UNBROKEN for index in large if len(texts[index]) > route.longest}
        if route.normalizes:  # the pieces would spell another text
            changed = (n for n, text in enumerate(texts) if not is_normalized("NFC", text))
            reasons |= dict.fromkeys(changed, UNNORMALIZED)
        encoded, unusable = self._engine.encode_spans(texts.blanked(list(reasons)))
        reasons |= dict.fromkeys(self._with_literal_controls(encoded, literals), SPELLED_CONTROLS)
        reasons |= dict.fromkeys(unusable, TOKENS)

        def rows_of(stretches: list[str], literals: Literals) -> list[SpansRow]:
            return self.spans(Texts.of(stretches), literals, referred).split()

        def spans_of(text: str, literal: Sequence[Span], reason: str) -> SpansRow:
            stretches = self._cuts.every(text, _AROUND_SUSPECT_IN_SPANS)
            if len(stretches) == 1:
                referred[reason] += len(text.encode())
                return self._reference.uncut_spans(text, literal)
            return _spans_by_stretch(self._cuts, stretches, literal, rows_of)

        rows = {n: spans_of(texts[n], literals[n], reason) for n, reason in reasons.items()}
        return encoded.replace_rows(rows)

    def _with_literal_controls(self, encoded: EncodedSpans, literals: Literals) -> Collection[int]:
        """The texts in which the engine parsed a control token that is to stay text."""
        if not any(literals):
            return ()
        places = np.isin(encoded.ids, self._control_ids).nonzero()[0]
        owners = encoded.lengths.cumsum().searchsorted(places, "right")
        columns = owners.tolist(), encoded.starts[places].tolist(), encoded.ends[places].tolist()
        return {
            index
            for index, start, end in zip(*columns, strict=True)
            if literals[index] and within(literals[index], start, end)
        }


def _spans_by_stretch(
    cuts: Cuts,
    stretches: list[Stretch],
    literal: Sequence[Span],
    encode: Callable[[list[str], Literals], Iterable[SpansRow]],
) -> SpansRow:
    """One text's ids and spans, from those of its stretches."""
    texts = [each.text for each in stretches]
    steps = lengths_of(texts) + cuts.gap
    firsts = (steps.cumsum() - steps).tolist()
    literals = [
        within(literal, n, n + len(text)) or () for n, text in zip(firsts, texts, strict=True)
    ]
    rows = []
    for first, (ids, starts, ends) in zip(firsts, encode(texts, literals), strict=True):
        starts, ends = starts + first, ends + first
        if first and cuts.gap:  # the dummy prefix stands for the space before the stretch
            starts[0] -= 1
            if len(starts) > 1 and starts[1] == first:  # it is a token of its own
                ends[0] = first
        rows.append((ids, starts, ends))
    ids, _, starts, ends = EncodedSpans.of(rows)
    return ids, starts, ends
