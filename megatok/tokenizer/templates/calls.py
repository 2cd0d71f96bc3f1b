"""Tool calls and tool definitions, in the one form that OpenAI gave them."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from megatok.errors import TokenizationError

Call = dict[str, Any]
"""{"type": "function", "function": {"name": ..., "arguments": ...}}, and perhaps an "id"."""

_JSON_CONSTANTS: dict[str, bool | None] = {"true": True, "false": False, "null": None}


def calls_in(value: Any) -> list[Call]:
    """Copies of one call or of a list, given as such, as JSON text or as `add(a=1)`."""
    found = _parsed(value) if isinstance(value, str) else value
    calls = [_nested(each) for each in (found if isinstance(found, list | tuple) else [found])]
    if None in calls:
        raise TokenizationError(
            f"The tool_calls are {value!r:.80}. Give a list such as "
            "[{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}]."
        )
    return [call for call in calls if call]


def function_of(call: Mapping[str, Any]) -> Any:
    """What holds a call's name and arguments, in the nested form or the flat one."""
    return call.get("function") or call


def with_function(call: Mapping[str, Any], **fields: Any) -> Call:
    """A copy of `call` with another name or other arguments."""
    changed = {**function_of(call), **fields}
    return {**call, "function": changed} if call.get("function") else changed


def wrapped_tool(tool: Any) -> Any:
    """A bare definition of a function, as a tool. Anything else is left as it is."""
    is_bare = isinstance(tool, Mapping) and "name" in tool and not tool.get("function")
    if not is_bare or tool.get("type") not in (None, "function"):
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _nested(call: Any) -> Call | None:
    call = _parsed(call) if isinstance(call, str) else call
    if not isinstance(call, dict | Mapping):
        return None
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**outer, "function": call}
    function = _parsed(call["function"]) if isinstance(call["function"], str) else call["function"]
    if not isinstance(function, dict | Mapping) or not isinstance(function.get("name"), str):
        return None
    function = {key: value for key, value in function.items() if value is not None}
    if "arguments" not in function:  # Llama's calls have `parameters`
        function["arguments"] = function.pop("parameters", {})
    function["arguments"] = _encoded_once(function["arguments"])
    call["function"] = function
    return call if "type" in call else {"type": "function", **call}


def _encoded_once(arguments: Any) -> Any:
    """Exporters often turn arguments that are JSON text already into JSON text again."""
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            break
    return arguments


def _parsed(text: str) -> Any:
    for parse in (json.loads, _python_calls):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue  # Python's parser reports deep nesting as a MemoryError
    return None


def _python_calls(text: str) -> list[dict[str, Any]]:
    """One call to a line, with literal keyword arguments, as OLMo's data has them."""
    calls = []
    for statement in _JsonConstants().visit(ast.parse(text.strip())).body:
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError("not a call with keyword arguments")
        name = ast.unparse(call.func)
        if not all(map(str.isidentifier, name.split("."))):
            raise ValueError("not the name of a function")
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        calls.append({"name": name, "arguments": arguments})
    if not calls:
        raise ValueError("no call")
    return calls


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, name: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[name.id]) if name.id in _JSON_CONSTANTS else name
