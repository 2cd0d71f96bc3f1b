"""Putting a hook around a function. A hook takes that function, then the function's arguments."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from typing import Any

from megatok.errors import MissingDependencyError

Function = Callable[..., Any]


def wrap(owner: Any, name: str, hook: Function) -> None:
    """Put `hook` around a method of a class or an object."""
    setattr(owner, name, _around(getattr(owner, name), hook))


def wrap_static(owner: type, name: str, hook: Function) -> None:
    """Put `hook` around a static method."""
    setattr(owner, name, staticmethod(_around(getattr(owner, name), hook)))


def wrap_everywhere(module: str, name: str, hook: Function) -> None:
    """Put `hook` around a function of Megatron's, also where it has been imported by name."""
    stock = getattr(importlib.import_module(module), name, None)
    if stock is None:
        raise unknown_megatron(f"{module}.{name}")
    wrapped = _around(stock, hook)
    for module_name, loaded in list(sys.modules.items()):
        is_megatrons = module_name.startswith("megatron.")
        if is_megatrons and getattr(loaded, "__dict__", {}).get(name) is stock:
            setattr(loaded, name, wrapped)


@contextmanager
def wrapped(module: str, name: str, hook: Function) -> Iterator[None]:
    """A block in which `hook` is around a function, for the calls that its own module makes."""
    owner = importlib.import_module(module)
    stock = getattr(owner, name, None)
    if stock is None:
        raise unknown_megatron(f"{module}.{name}")
    setattr(owner, name, _around(stock, hook))
    try:
        yield
    finally:
        setattr(owner, name, stock)


def named_arguments(function: Function, *a: Any, **kw: Any) -> dict[str, Any]:
    """The arguments of a call, by the names of the function's parameters."""
    return inspect.signature(function).bind(*a, **kw).arguments


def exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # one of its parents
        return False


def unknown_megatron(missing: str) -> MissingDependencyError:
    return MissingDependencyError(
        f"This Megatron has no {missing}, so megatok cannot take its tokenizer's place. Upgrade "
        "megatok, or pass a saved folder with --tokenizer-metadata and run the script directly."
    )


def _around(stock: Function, hook: Function) -> Function:
    return wraps(stock)(lambda *a, **kw: hook(stock, *a, **kw))
