"""Parts that a researcher writes in a file of their own, and names as `file.py:Name` or `module:Name`."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from distgan.core.errors import UserError

_trusted: set[str] = set()


def trust(name: str) -> None:
    """Note that the user's own config names this part."""
    _trusted.add(name)


def require_trusted(name: str) -> str:
    """The user's own name for a part that a snapshot names, without its folders.

    A snapshot may come from anyone, so the code that it names runs only if the user has named it too.
    """
    if ":" not in name:
        return name
    for known in (*_trusted, *os.environ.get("DISTGAN_PLUGINS", "").split(",")):
        if Path(known).name == Path(name).name:
            return known
    raise UserError(f"This model runs the code in '{name}'. If you trust it, set DISTGAN_PLUGINS=path/to/{name}.")


def resolve(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The class or function that the setting `key` names."""
    if name in built_in:
        return built_in[name]
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"{key}={name} is unknown. Use one of {', '.join(built_in)}, or your own as file.py:Name.")
    try:
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise UserError(f"{key}={name} cannot be loaded: {error}. Paths start at the working directory.") from None
    if not hasattr(module, attribute):
        raise UserError(f"{key}={name}: {source} defines no '{attribute}'.")
    return getattr(module, attribute)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"distgan_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
