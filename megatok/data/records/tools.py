"""A record's tool definitions and calls, as they were before a table or a dialect changed them."""

import re
from collections import Counter
from typing import Any

from megatok.data.records.stored_values import as_list, at, first_of, parsed, without_nulls
from megatok.errors import RecordError
from megatok.tokenizer.templates.calls import Call, with_function, wrapped_tool
from megatok.tokenizer.templates.messages import Message

NULL_ARGUMENTS = "tool calls with a null argument, which is kept"

_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def take_tools(fields: dict[str, Any]) -> list[Any] | None:
    name = first_of(fields, ("tools", "functions"))
    if name is None:
        return None
    tools = [_with_schema(parsed(tool)) for tool in as_list(fields.pop(name), name)]
    return (list(map(wrapped_tool, tools)) if name == "functions" else tools) or None


def _with_schema(tool: Any) -> Any:
    """Tables often hold the part of a definition that varies as JSON text."""
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _with_schema(parsed(tool["function"]))}
    if "input_schema" in tool:  # Anthropic's name
        rest = {key: value for key, value in tool.items() if key != "input_schema"}
        return wrapped_tool(rest | {"parameters": parsed(tool["input_schema"])})
    if "parameters" not in tool:
        return tool
    parameters = parsed(tool["parameters"])
    if isinstance(parameters, dict) and _lists_python_types(parameters):
        return wrapped_tool(tool | {"parameters": _as_schema(parameters)})
    return tool | {"parameters": parameters}


def _lists_python_types(parameters: dict[str, Any]) -> bool:
    """As xLAM's do, in place of the JSON Schema in which templates look for parameters."""
    types = [at(each, "type") for each in parameters.values()]
    return bool(types) and all(isinstance(each, str) for each in types)


def _as_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    properties, required = {}, []
    for name, described in parameters.items():
        python_type = described["type"]  # such as "List[int], optional"
        first_word = re.split(r"\W", python_type.lower())[0]
        properties[name] = described | {"type": _JSON_TYPES.get(first_word, python_type)}
        if not re.search("optional|default", python_type, re.IGNORECASE):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def restored_calls(
    tools: list[Any] | None, messages: list[Message], notes: Counter[str]
) -> tuple[list[Any] | None, list[Message]]:
    """Without the nulls and the fractions that a table gives one row for the sake of others."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if not tools and not calls:
        return tools, messages
    declared = {}
    for tool in tools or ():
        function = at(tool, "function") or tool
        if isinstance(properties := at(function, "parameters", "properties"), dict):
            declared[str(function.get("name"))] = properties
    is_padded = _is_padded(declared, calls, notes)

    def restored(call: Call) -> Call:
        function = call["function"]
        schema = {"properties": declared.get(function["name"])}
        call = with_function(call, arguments=_with_integers(function["arguments"], schema))
        return without_nulls(call) if is_padded else call

    try:
        return without_nulls(tools) if is_padded else tools, [
            each | {"tool_calls": list(map(restored, each["tool_calls"]))}
            if "tool_calls" in each
            else each
            for each in messages
        ]
    except RecursionError:
        raise RecordError("The conversation is nested too deeply. Flatten it.") from None


def _is_padded(declared: dict[str, dict[str, Any]], calls: list[Call], notes: Counter[str]) -> bool:
    """JSON Lines exported from a table has a null for every field of any other row's calls.

    A null may also be meant. We drop them only where one cannot be: as the schema of a parameter,
    or as an argument that the tool does not have.
    """
    if any(None in properties.values() for properties in declared.values()):
        return True
    count = 0
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, dict) and None in arguments.values():
            count += 1
            nulls = {key for key, value in arguments.items() if value is None}
            if not nulls.issubset(declared.get(name, nulls)):
                return True
    if count:
        notes[NULL_ARGUMENTS] = count
    return False


def _with_integers(value: Any, schema: Any) -> Any:
    if schema is None:
        return value
    if isinstance(value, dict):
        return {k: _with_integers(v, at(schema, "properties", k)) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_integers(each, at(schema, "items")) for each in value]
    if isinstance(value, float) and value.is_integer():
        kind = at(schema, "type")
        kinds = kind if isinstance(kind, list) else [kind]
        return int(value) if "integer" in kinds and "number" not in kinds else value
    return value
