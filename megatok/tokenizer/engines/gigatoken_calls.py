"""The calls to gigatoken, and what its loader assumes about a list of merges.

Only its encoder is used. Its file readers stop at a bad line and report success.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.route import Library, temporary_file
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.rank_files import write_rank_lines
from megatok.tokenizer.formats.tokenizer_json import Definition

NAME = "gigatoken"


def merges_among(model: Definition, tokens: Collection[str]) -> list[tuple[str, str]]:
    """The model's merges of those tokens, each once.

    Of a merge that is listed twice, tokenizers takes the last and gigatoken the first.
    """
    pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
    kept = [(left, right) for left, right in pairs if left in tokens and right in tokens]
    return list(dict.fromkeys(reversed(kept)))[::-1]


def byte_level(model: bytes, stages: Definition, markers: Mapping[str, int]) -> Library:
    """`model` is that part of a `tokenizer.json`."""
    return _in_batches(_from_json(model, stages, markers))


def byte_fallback(model: bytes, stages: Definition, markers: Mapping[str, int]) -> Library:
    tokenizer = _from_json(model, stages, markers)
    # For this kind, a batch starts with an empty cache each time, and single texts share one.
    return Library(
        lambda texts: Encoded.of(list(map(tokenizer.encode, texts))),
        lambda: tokenizer.vocab,
    )


def ranks(tokens: Sequence[bytes], scheme: str, markers: Mapping[str, int]) -> Library:
    """It panics unless each token follows from two of lower rank."""
    import gigatoken

    with temporary_file(write_rank_lines(tokens)) as path:
        return _in_batches(gigatoken.Tokenizer.from_tiktoken(path, scheme, dict(markers)))


def _from_json(model: bytes, stages: Definition, markers: Mapping[str, int]) -> Any:
    import gigatoken

    definition = tokenizer_json.define({}, specials=markers, **stages)
    return gigatoken.Tokenizer.from_json(
        msgspec.json.encode(definition | {"model": msgspec.Raw(model)})
    )


def _in_batches(tokenizer: Any) -> Library:
    import awkward

    def encode(strings: Sequence[str]) -> Encoded:
        texts = Texts.of(strings)
        utf8 = awkward.contents.NumpyArray(np.frombuffer(texts.utf8, np.uint8))
        rows = awkward.contents.ListOffsetArray(awkward.index.Index64(texts.offsets), utf8)
        layout = tokenizer.encode_batch(awkward.Array(rows), parallel=False).layout
        return Encoded(layout.content.data, np.diff(layout.offsets.data))

    return Library(encode, lambda: tokenizer.vocab)
