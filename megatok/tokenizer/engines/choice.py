"""Which engine, if any, is known to agree with a tokenizer."""

import importlib.metadata
from collections.abc import Sequence

import msgspec
import numpy as np

from megatok.tokenizer.core.description import (
    Description,
    RankTable,
    SentencePieceModel,
    TokenizersModel,
)
from megatok.tokenizer.engines import byte_fallback_routes, byte_level_routes, tokie_routes
from megatok.tokenizer.engines.encoded import Encoded
from megatok.tokenizer.engines.route import Library, NoRouteError, Route
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import Definition

# An engine is trusted only at the version that was swept against the references.
SWEPT_VERSIONS = {"gigatoken": "0.10.0", "tokie": "0.1.4"}


def route_for(description: Description) -> Route:
    """Raises NoRouteError with the reason if there is none. No engine is loaded yet."""
    match description.model:
        case RankTable() as table:
            return byte_level_routes.for_ranks(table)
        case SentencePieceModel() as model:
            return byte_fallback_routes.for_sentencepiece(model)
        case TokenizersModel(content):
            return _for_definition(msgspec.json.decode(content))
    library = Library(_encode_bytes)
    return Route(name="numpy", load=lambda _: library, model_ids=range(256), cuts=r"(?<=\S)\s")


def _for_definition(definition: Definition) -> Route:
    model = definition["model"]
    if "merges" not in model:
        return tokie_routes.for_definition(definition)
    if any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        raise NoRouteError("no engine has BPE with dropout, or with marks for the ends of words")
    if model.get("byte_fallback"):
        return byte_fallback_routes.for_definition(definition)
    return byte_level_routes.for_definition(definition)


def check_version(library: str) -> None:
    wanted = SWEPT_VERSIONS.get(library)
    if wanted is None:
        return
    try:
        installed = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        raise NoRouteError(f"{library} {wanted} is not installed") from None
    if installed != wanted:
        raise NoRouteError(f"{library} is at {installed}, and only {wanted} has been checked")


def _encode_bytes(strings: Sequence[str]) -> Encoded:
    texts = Texts.of(strings)
    return Encoded(np.frombuffer(texts.utf8, np.uint8), texts.sizes)
