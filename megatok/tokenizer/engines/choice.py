"""Which engine, if any, is known to agree with a tokenizer."""

import sys

import msgspec

from megatok.tokenizer.core.cache import Entry, installed_version
from megatok.tokenizer.core.description import (
    Description,
    RankTable,
    SentencePieceModel,
    TokenizersModel,
)
from megatok.tokenizer.engines.libraries import Bytes
from megatok.tokenizer.engines.route import REFERENCES, NoRouteError, Route
from megatok.tokenizer.engines.routes import byte_fallback, byte_level, tokie
from megatok.tokenizer.formats.tokenizer_json import Definition


def route_for(description: Description) -> Route:
    """Raises NoRouteError with the reason if there is none. No engine is loaded yet."""
    versions = list(map(installed_version, REFERENCES))  # their Unicode decides what is suspect
    entry = Entry[Route | str]("route", Route | str, description.model, versions)
    route = entry.get(lambda: _work_out(description))
    if isinstance(route, str):
        raise NoRouteError(route)
    return route


def _work_out(description: Description) -> Route | str:
    """The route with its mended copy of the vocabulary, or the reason why there is none."""
    try:
        match description.model:
            case RankTable() as table:
                return byte_level.for_ranks(table)
            case SentencePieceModel() as model:
                return byte_fallback.for_sentencepiece(model)
            case TokenizersModel(content):
                return _for_definition(msgspec.json.decode(content))
    except NoRouteError as error:
        return str(error)
    return Route(
        name="numpy",
        load=Bytes(),
        model_ids=list(range(256)),
        cuts=r"(?<=\S)\s",
        most_unbroken=sys.maxsize,
    )


def _for_definition(definition: Definition) -> Route:
    model = definition["model"]
    if "merges" not in model:
        return tokie.for_definition(definition)
    if any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        raise NoRouteError("no engine has BPE with dropout, or with marks for the ends of words")
    if model.get("byte_fallback"):
        return byte_fallback.for_definition(definition)
    return byte_level.for_definition(definition)
