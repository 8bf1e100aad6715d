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

from distgan.config.python_objects import PYTHON, provided
from distgan.core.errors import UserError

_trusted: set[str] = set()


def trust(name: str) -> None:
    """Note that the user's own config names this part."""
    if not name.startswith(PYTHON):
        _trusted.add(name)


def require_trusted(name: str, code: str | None = None) -> str:
    """The user's own name for a part that a snapshot names, without its folders.

    A snapshot may come from anyone, so the code that it names runs only if the user has named it too. An
    object that this process has trained serves again, if it has the digest `code`.
    """
    if ":" not in name or (name in provided and code in (None, provided[name].digest)):
        return name
    attribute = name.removeprefix(PYTHON)
    for known in (*_trusted, *os.environ.get("DISTGAN_PLUGINS", "").split(",")):
        if Path(known).name == Path(name).name or (name.startswith(PYTHON) and known.endswith(f":{attribute}")):
            return known
    if name.startswith(PYTHON):
        raise UserError(
            f"This model's {attribute} was passed to distgan.train, and only its weights are stored. In Python, pass "
            f"a new {attribute} to the function that loads it. For a command, name the file that defines it: "
            f"DISTGAN_PLUGINS=path/to/file.py:{attribute}."
        )
    raise UserError(f"This model runs the code in '{name}'. If you trust it, set DISTGAN_PLUGINS=path/to/{name}.")


def resolve(key: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The class or function that the setting `key` names."""
    if name in built_in:
        return built_in[name]
    if name.startswith(PYTHON):
        if name not in provided:
            raise UserError(f"{key} was passed to distgan.train as an object. Go on from Python, and pass it again.")
        return provided[name].value
    source, _, attribute = name.rpartition(":")
    if not source:
        choices = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise UserError(f"{key}={name} is unknown. Use {choices}your own as file.py:Name.")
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
