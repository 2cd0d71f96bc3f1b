from megatok.data.engines.route import NoRouteError, Route
from megatok.tokenizer.tokenizer_json import Definition


def for_definition(definition: Definition) -> Route:
    raise NoRouteError("no engine is known to agree on this model")
