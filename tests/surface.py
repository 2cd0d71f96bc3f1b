"""The public signatures and flags as plain data. `python -m tests.surface` prints them.

Each release's output is kept as tests/fixtures/release-N/surface.json.
"""

import argparse
import importlib
import inspect
import json

import megatok
from megatok.tools import cli

MODULES = (
    "megatok",
    "megatok.tokenizer",
    "megatok.data",
    "megatok.model",
    "megatok.recipes.motion",
    "megatok.recipes.synthetic",
)
# Of the methods that all tokenizers share, the manual promises these, and the four hooks.
TOKENIZER_METHODS = {
    *("__init__", "tokenize", "tokenize_batch", "detokenize", "offsets", "stream"),
    *("apply_chat_template", "save_pretrained", "to_huggingface", "warnings"),
}
HOOKS = ("_encode_plain", "_piece", "_vocabulary", "_arguments")


def signatures():
    """For each public function, class and method: its parameters' names, kinds and defaults."""
    found = {
        f"megatok.Tokenizer.{hook}": _parameters(getattr(megatok.Tokenizer, hook)) for hook in HOOKS
    }
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                found |= {f"{path}.{each}": parameters for each, parameters in _methods(value)}
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                found[path] = _parameters(value)
    return dict(sorted(found.items()))


def _methods(cls):
    internal = set()
    if issubclass(cls, megatok.Tokenizer):
        internal = set(dir(megatok.Tokenizer)) - TOKENIZER_METHODS
    for name, member in inspect.getmembers(cls, inspect.isroutine):
        is_ours = str(getattr(member, "__module__", "")).startswith("megatok")
        is_public = not name.startswith("_") or name == "__call__"
        if is_ours and is_public and callable(member) and name not in internal:
            yield name, _parameters(member)


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags():
    """For each flag of each command, and of `add_tokenizer_args`: how it parses."""
    shared = _flags_of(megatok.add_tokenizer_args(argparse.ArgumentParser()))
    found = {"add_tokenizer_args": shared}
    for command in cli.COMMANDS:
        choices = cli._parser(chosen=command)._subparsers._group_actions[0].choices
        own = _flags_of(choices[command])
        found[command] = {flag: facts for flag, facts in own.items() if flag not in shared}
        found[command]["tokenizer flags"] = sorted(own.keys() & shared.keys())
    return found


def _flags_of(parser):
    return {
        flag: {
            "dest": action.dest,
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def _one_line_each(entries):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    signature_lines, flag_lines = _one_line_each(signatures()), _one_line_each(flags())
    print(f'{{"signatures": {signature_lines},\n"flags": {flag_lines}}}')
