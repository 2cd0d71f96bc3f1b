"""The calls to the engines. Each class is a vocabulary in the form that one of them loads.

They are plain data, so that the cache can keep them, and calling one loads the engine. Only the
engines' encoders are used: gigatoken's file readers stop at a bad line and report success.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np

from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition

GIGATOKEN, TOKIE = "gigatoken", "tokie"
DOUBT = 0
"""The first id of a unigram vocabulary that tokie is given. It stands for no token."""
_FEWEST_BYTES_FOR_AWKWARD = 1 << 17  # below, copying is faster than making and opening its array


class Library(NamedTuple):
    """An engine's library with a vocabulary loaded. Its ids are the engine's own."""

    encode: Callable[[Sequence[str]], Encoded]
    pieces: Callable[[], Mapping[int, bytes]] = dict


class Bytes(msgspec.Struct, tag=True):
    def __call__(self, markers: Mapping[str, int]) -> Library:
        def encode(strings: Sequence[str]) -> Encoded:
            texts = Texts.of(strings)
            return Encoded(np.frombuffer(texts.utf8, np.uint8), texts.sizes)

        return Library(encode)


class ByteLevel(msgspec.Struct, tag=True):
    model: bytes
    """That part of a `tokenizer.json`."""
    stages: Definition

    def __call__(self, markers: Mapping[str, int]) -> Library:
        return _in_batches(_gigatoken(self.model, self.stages, markers))


class ByteFallback(msgspec.Struct, tag=True):
    model: bytes
    stages: Definition

    def __call__(self, markers: Mapping[str, int]) -> Library:
        tokenizer = _gigatoken(self.model, self.stages, markers)
        # For this kind, a batch starts with an empty cache each time, and single texts share one.
        return Library(
            lambda texts: Encoded.of(list(map(tokenizer.encode, texts))),
            lambda: tokenizer.vocab,
        )


class Ranks(msgspec.Struct, tag=True):
    """gigatoken panics unless each token follows from two of lower rank."""

    rank_lines: bytes
    scheme: str

    def __call__(self, markers: Mapping[str, int]) -> Library:
        import gigatoken

        with _temporary_file(self.rank_lines) as path:
            return _in_batches(gigatoken.Tokenizer.from_tiktoken(path, self.scheme, dict(markers)))


class WordPiece(msgspec.Struct, tag=True):
    definition: bytes

    def __call__(self, markers: Mapping[str, int]) -> Library:
        return Library(_tokie(self.definition))


class Unigram(msgspec.Struct, tag=True):
    definition: bytes
    is_unknown: bytes
    """For each id, 1 if it stands for an unknown character."""
    space: int

    def __call__(self, markers: Mapping[str, int]) -> Library:
        encode = _tokie(self.definition)
        return Library(lambda texts: self._mended(encode(texts)))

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


def _in_batches(tokenizer: Any) -> Library:
    import awkward

    def as_documents(texts: Texts) -> Any:
        if len(texts.utf8) < _FEWEST_BYTES_FOR_AWKWARD:
            return list(map(bytes, texts.contents()))
        utf8 = awkward.contents.NumpyArray(np.frombuffer(texts.utf8, np.uint8))
        offsets = awkward.index.Index64(texts.offsets)
        return awkward.Array(awkward.contents.ListOffsetArray(offsets, utf8))

    def encode(strings: Sequence[str]) -> Encoded:
        layout = tokenizer.encode_batch(as_documents(Texts.of(strings)), parallel=False).layout
        return Encoded(layout.content.data, np.diff(layout.offsets.data))

    return Library(encode, lambda: tokenizer.vocab)


def _tokie(definition: bytes) -> Callable[[Sequence[str]], Encoded]:
    import tokie

    with _temporary_file(definition) as path:
        tokenizer: Any = tokie.Tokenizer.from_json(path)  # its stubs lack the method below
    # Only this call gives an array. With several texts, it would start a thread for every core.
    return lambda texts: Encoded.of(
        [tokenizer.encode_batch_flat([text], False)[0] for text in texts]
    )


@contextmanager
def _temporary_file(content: bytes) -> Iterator[str]:
    """For the loaders that take only a path."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name
