"""Importing the Megatron that a script belongs to, and asking which one it is."""

import importlib
import platform
import sys
from argparse import Namespace
from pathlib import Path

from megatok.errors import MissingDependencyError, first_line


def import_megatron(script: Path) -> None:
    """Import `megatron.training` from the checkout that holds `script`, or else from the wheel."""
    folders = script.resolve().parents
    checkout = next((each for each in folders if (each / "megatron" / "training").is_dir()), None)
    # The script's folder is first, as under `python SCRIPT`. Were the checkout last, where deeper
    # scripts put it, its `megatron.training` would meet the `megatron.core` of an installed wheel.
    sys.path[:0] = [str(each) for each in (folders[0], checkout) if each]
    try:
        importlib.import_module("megatron.training")
    except (ImportError, SyntaxError) as error:
        raise MissingDependencyError(
            f"Cannot import megatron.training: {first_line(error)} {_remedy(error, checkout)}"
        ) from error


def megatron_version() -> tuple[int, int]:
    from megatron.core.package_info import MAJOR, MINOR

    return MAJOR, MINOR


def running_arguments() -> Namespace | None:
    """The arguments that a Megatron job has registered. Its tools and core alone register none."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def _remedy(error: ImportError | SyntaxError, checkout: Path | None) -> str:
    library = (getattr(error, "name", None) or "").partition(".")[0]
    if isinstance(error, SyntaxError) or library in sys.stdlib_module_names:
        return (
            f"Python {platform.python_version()} is too old for this Megatron. From 0.17, it "
            "needs Python 3.12."
        )
    if library != "megatron":
        return f"Megatron needs {library or 'that library'}: install it, or a newer version of it."
    if checkout is None:
        return (
            "Launch a script that lies in a Megatron-LM checkout, or install megatron-core 0.19 or "
            "later."
        )
    for folder in getattr(sys.modules.get("megatron"), "__path__", [])[:1]:
        if not Path(folder).is_relative_to(checkout):
            return f"The Megatron in {folder} hides the one in {checkout}. Uninstall it."
    return f"The checkout {checkout} is incomplete. Check it out again."
