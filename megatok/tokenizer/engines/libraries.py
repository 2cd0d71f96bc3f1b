"""The calls to the engines. Each class is a vocabulary in the form that one of them loads.

They are plain data, so that the cache can keep them, and calling one loads the engine. Only the
engines' encoders are used: gigatoken's file readers stop at a bad line and report success.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from megatok.tokenizer.engines.digits import cut_before_digits
from megatok.tokenizer.engines.encoded import (
    NO_ROOM,
    SPARE,
    Array,
    Encoded,
    Room,
    deleted,
    joined,
    lengths_of,
)
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition

GIGATOKEN, TOKIE = "gigatoken", "tokie"
DOUBT = 0
"""The first id of a unigram vocabulary that tokie is given. It stands for no token."""
JOINT = "\x01\U0010ffff"
"""What gigatoken gets between texts, so it must get no text that holds the last character.

Its search for markers can take three times as long if one starts beyond ASCII.
"""


class Library(NamedTuple):
    """An engine's library with a vocabulary loaded. Its ids are the engine's own, as int32."""

    encode: Callable[[Sequence[str], Room], Encoded]
    pieces: Callable[[], Mapping[int, bytes]] = dict


class Bytes(msgspec.Struct, tag=True):
    def __call__(self, markers: Mapping[str, int]) -> Library:
        def encode(strings: Sequence[str], room: Room) -> Encoded:
            texts = Texts.of(strings)
            ids = np.frombuffer(texts.utf8, np.uint8).astype(np.int32)
            return Encoded(ids, texts.sizes).with_room(room)

        return Library(encode)


class ByteLevel(msgspec.Struct, tag=True):
    model: bytes
    """That part of a `tokenizer.json`."""
    stages: Definition
    size: int
    """One more than its largest id."""
    splits_digits: bool = False

    def __call__(self, markers: Mapping[str, int]) -> Library:
        markers = _with_joint(markers, self.size)
        library = _as_one_text(_gigatoken(self.model, self.stages, markers), markers[JOINT])
        return _splitting_digits(library) if self.splits_digits else library


class ByteFallback(msgspec.Struct, tag=True):
    model: bytes
    stages: Definition

    def __call__(self, markers: Mapping[str, int]) -> Library:
        tokenizer = _gigatoken(self.model, self.stages, markers)
        # For this kind, a batch starts with an empty cache each time, and single texts share one.
        return Library(
            lambda texts, room: _one_by_one(tokenizer.encode, texts).with_room(room),
            lambda: tokenizer.vocab,
        )


class Ranks(msgspec.Struct, tag=True):
    """gigatoken panics unless each token follows from two of lower rank."""

    rank_lines: bytes
    scheme: str

    def __call__(self, markers: Mapping[str, int]) -> Library:
        import gigatoken

        markers = _with_joint(markers, self.rank_lines.count(b"\n"))
        with _temporary_file(self.rank_lines) as path:
            tokenizer = gigatoken.Tokenizer.from_tiktoken(path, self.scheme, markers)
        return _as_one_text(tokenizer, markers[JOINT])


class WordPiece(msgspec.Struct, tag=True):
    definition: bytes

    def __call__(self, markers: Mapping[str, int]) -> Library:
        encode = _tokie(self.definition)
        return Library(lambda texts, room: encode(texts).with_room(room))


class Unigram(msgspec.Struct, tag=True):
    definition: bytes
    is_unknown: bytes
    """For each id, 1 if it stands for an unknown character."""
    space: int

    def __call__(self, markers: Mapping[str, int]) -> Library:
        encode = _tokie(self.definition)
        return Library(lambda texts, room: self._mended(encode(texts)).with_room(room))

    def _mended(self, encoded: Encoded) -> Encoded:
        ids, bounds = encoded.ids, encoded.bounds()
        # For a text that normalises to nothing, tokie gives a lone space.
        alone = bounds[:-1][encoded.lengths == 1]
        ids[alone[ids[alone] == self.space]] = DOUBT
        # A run of unknown characters is one token. Every text starts with a known one, the space.
        unknown = np.frombuffer(self.is_unknown, bool).take(ids)
        repeats = (unknown[1:] & unknown[:-1]).nonzero()[0] + 1
        return Encoded(np.delete(ids, repeats), np.diff(bounds - repeats.searchsorted(bounds)))


Loader = Bytes | ByteLevel | ByteFallback | Ranks | WordPiece | Unigram


def _gigatoken(model: bytes, stages: Definition, markers: Mapping[str, int]) -> Any:
    import gigatoken

    definition = tokenizer_json.define({}, specials=markers, **stages)
    return gigatoken.Tokenizer.from_json(
        msgspec.json.encode(definition | {"model": msgspec.Raw(model)})
    )


def _with_joint(markers: Mapping[str, int], size: int) -> dict[str, int]:
    return {**markers, JOINT: max([size - 1, *markers.values()]) + 1}


def _as_one_text(tokenizer: Any, joint_id: int) -> Library:
    """A marker between two texts parts them, and its id leaves the room that is asked for.

    gigatoken's own batches go through awkward arrays, which cost a millisecond a call.
    """

    def encode(strings: Sequence[str], room: Room) -> Encoded:
        texts = Texts.of(strings)
        if len(texts) < 2:
            return _one_by_one(tokenizer.encode, map(bytes, texts.contents())).with_room(room)
        before, after = room if any(room) else (0, 1)
        content = texts.framed(JOINT.encode() * before, JOINT.encode() * after)
        ids = tokenizer.encode(content).view(np.int32)
        joints = np.flatnonzero(ids == joint_id).reshape(len(texts), before + after)
        bounds = np.append(joints[:, 0], len(ids)) if before else np.append(0, joints[:, -1] + 1)
        if not any(room):
            return Encoded(deleted(ids, joints[:, 0]), np.diff(bounds) - 1)
        ids[joints] = SPARE
        return Encoded(ids, np.diff(bounds))

    return Library(encode, lambda: tokenizer.vocab)


def _splitting_digits(library: Library) -> Library:
    def encode(strings: Sequence[str], room: Room) -> Encoded:
        stretches = cut_before_digits(texts := Texts.of(strings))
        encoded = library.encode(stretches, NO_ROOM)
        bounds = encoded.bounds()[stretches.offsets.searchsorted(texts.offsets)]
        return Encoded(encoded.ids, np.diff(bounds)).with_room(room)

    return library._replace(encode=encode)


def _one_by_one(encode: Callable[[Any], Array], texts: Iterable[Any]) -> Encoded:
    rows = list(map(encode, texts))
    return Encoded(joined(rows).view(np.int32), lengths_of(rows))


def _tokie(definition: bytes) -> Callable[[Sequence[str]], Encoded]:
    import tokie

    with _temporary_file(definition) as path:
        tokenizer: Any = tokie.Tokenizer.from_json(path)  # its stubs lack the method below
    # Only this call gives an array. With several texts, it would start a thread for every core.
    return partial(_one_by_one, lambda text: tokenizer.encode_batch_flat([text], False)[0])


@contextmanager
def _temporary_file(content: bytes) -> Iterator[str]:
    """For the loaders that take only a path."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name
