"""How a release of an engine that we have not swept earns trust: on the tokenizer at hand, once.

The guards know the faults of the swept release. Another must have no further ones, on any code
point or any token of the vocabulary.
"""

import logging
import random
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from megatok.errors import TokenizationError
from megatok.tokenizer.core.cache import Entry, installed_version
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.engines import probe
from megatok.tokenizer.engines.cuts import Cuts
from megatok.tokenizer.engines.engine import Engine, EngineMismatchError
from megatok.tokenizer.engines.libraries import GIGATOKEN, TOKIE
from megatok.tokenizer.engines.route import REFERENCES, NoRouteError, Route
from megatok.tokenizer.engines.routing import Reference, Router
from megatok.tokenizer.engines.texts import Texts

logger = logging.getLogger("megatok")

SWEPT_VERSIONS = {GIGATOKEN: "0.10.0", TOKIE: "0.1.4"}
"""The releases for which suspects.json was written."""

CODE_POINTS = (range(0xD800), range(0xE000, sys.maxunicode + 1))
_FIRST_WITHOUT_SCRIPT = 0x40000
_TEXTS_AT_ONCE = 1 << 10
_TOKENS_IN_A_TEXT = 8
_MIXTURES = 1 << 12


def check_installed(library: str) -> None:
    if library in SWEPT_VERSIONS and installed_version(library) is None:
        raise NoRouteError(f"{library} is not installed")


def unswept_release(library: str) -> str | None:
    """The installed release, if it is not the one that we have swept."""
    if library not in SWEPT_VERSIONS:
        return None
    installed = installed_version(library)
    return None if installed == SWEPT_VERSIONS[library] else installed


def check_release(route: Route, codec: Codec) -> None:
    """Raise NoRouteError if this release of the engine fails its sweep. `codec` wraps no other."""
    release, description = unswept_release(route.name), codec.describe()
    if release is None:
        return
    assert description
    versions = list(map(installed_version, (route.name, *REFERENCES)))
    entry = Entry[str]("verdict", str, description.model, sorted(description.markers), versions)
    if (fault := entry.read()) is None:
        with entry.locked():
            if (fault := entry.read()) is None:
                logger.warning(
                    "Checking %s %s on this tokenizer, once. That takes up to a minute.",
                    route.name,
                    release,
                )
                engine = Engine(description, route, description.markers, codec.all_markers())
                fault = _first_fault(engine, Cuts(route, description), codec)
                entry.write(fault)
    if fault:
        raise NoRouteError(
            f"{route.name} {release} failed its sweep on this tokenizer: {fault}. For the release "
            f"that megatok has swept, pip install {route.name}=={SWEPT_VERSIONS[route.name]}"
        )


def among_classes(code: int) -> str:
    """The character beside one of each class that a pattern tells apart."""
    c = chr(code)
    if code >= _FIRST_WITHOUT_SCRIPT and unicodedata.category(c) in ("Cn", "Co"):
        return f"a{c}1 .{c}"
    return f"a{c}a B{c}B 11{c}11 .{c}.  {c}\n猫{c}猫"


def among_accents(code: int) -> str:
    """The character whole and in parts, and between accents that it could change places with."""
    c = chr(code)
    if code >= _FIRST_WITHOUT_SCRIPT:
        return f"a{c}\u0334"
    return f"{c}{c} {unicodedata.normalize('NFD', c)} a\u0345{c} a{c}\u0334"


def _first_fault(engine: Engine, cuts: Cuts, codec: Codec) -> str:
    """What the engine gets wrong in spite of the guards, or an empty string."""
    reference = Reference(codec, lambda: cuts)
    router = Router(engine, reference, cuts)

    def differs(text: str) -> bool:
        with suppress(TokenizationError):  # the reference has no ids for it
            found = router.ids(Texts.of([text]), Counter()).ids
            return not np.array_equal(found, reference.uncut_ids(text))
        return False

    try:
        for texts in _batches(codec, normalizes=engine.route.normalizes):
            # Joined, which is faster. A suspect would take its neighbours to the reference.
            suspects = engine.suspects(Texts.of(texts))
            joined = " ".join(text for index, text in enumerate(texts) if index not in suspects)
            if differs(joined):
                text = next(filter(differs, texts), joined)
                return f"it gave other ids than the reference for the text {text[:60]!r}"
    except EngineMismatchError as error:
        return str(error).removesuffix(".")
    return ""


def _batches(codec: Codec, *, normalizes: bool) -> Iterator[list[str]]:
    """The likeliest faults first: mixtures of hard texts, all tokens, and all code points."""
    draw = random.Random(0)
    parts = [text[n : n + 3] for text in probe.TEXTS for n in range(min(len(text), 100))]
    parts += list(codec.all_markers())[:_TOKENS_IN_A_TEXT]
    yield from _written(range(_MIXTURES), lambda _: "".join(draw.choices(parts, k=8)))

    ids = [each for each in codec.inv_vocab if each not in codec.special_ids]
    draw.shuffle(ids)
    starts = range(0, len(ids), _TOKENS_IN_A_TEXT)
    yield from _written(starts, lambda n: codec.detokenize(ids[n : n + _TOKENS_IN_A_TEXT]))

    for codes in CODE_POINTS:
        yield from _written(codes, among_classes)
        if normalizes:
            yield from _written(codes, among_accents)


def _written(numbers: Sequence[int], text_of: Callable[[int], str]) -> Iterator[list[str]]:
    for first in range(0, len(numbers), _TEXTS_AT_ONCE):
        yield list(map(text_of, numbers[first : first + _TEXTS_AT_ONCE]))
