"""The networks and their layers."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """The classes of `distgan.nn`. They load late, so that `families` can be read without torch."""
    if name[0].isupper():
        return getattr(import_module("distgan.nn"), name)
    raise AttributeError(f"module 'distgan.models' has no attribute '{name}'")
