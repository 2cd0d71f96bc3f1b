"""Which engine, if any, is known to agree with a tokenizer."""

import importlib.metadata

import msgspec
import numpy as np

from megatok.tokenizer.core.description import (
    Description,
    RankTable,
    SentencePieceModel,
    TokenizersModel,
)
from megatok.tokenizer.engines import gigatoken_routes, tokie_routes
from megatok.tokenizer.engines.route import Encoded, NoRouteError, Route

# An engine is trusted only at the version that was swept against the references.
SWEPT_VERSIONS = {"gigatoken": "0.10.0", "tokie": "0.1.4"}


def route_for(description: Description | None) -> Route:
    """Raises NoRouteError with the reason if there is none."""
    if description is None:
        raise NoRouteError("no engine knows this kind of tokenizer")
    match description.model:
        case RankTable() as table:
            route = gigatoken_routes.for_ranks(table)
        case SentencePieceModel() as model:
            route = gigatoken_routes.for_sentencepiece(model)
        case TokenizersModel(content):
            definition = msgspec.json.decode(content)
            is_bpe = definition["model"].get("type") == "BPE"
            find = gigatoken_routes.for_byte_level_bpe if is_bpe else tokie_routes.for_definition
            route = find(definition)
        case _:
            return Route(name="numpy", load=lambda: _encode_bytes)
    _check_version(route.name)
    return route


def _check_version(library: str) -> None:
    wanted = SWEPT_VERSIONS[library]
    try:
        installed = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        raise NoRouteError(f"{library} {wanted} is not installed") from None
    if installed != wanted:
        raise NoRouteError(f"{library} is at {installed}, and only {wanted} has been checked")


def _encode_bytes(texts: list[str]) -> Encoded:
    rows = list(map(str.encode, texts))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Encoded(np.frombuffer(b"".join(rows), np.uint8), lengths)
