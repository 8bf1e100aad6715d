"""Train and score conditional GANs with the projection discriminator."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from distgan.core.errors import UserError
from distgan.core.hub import cap_timeouts

if TYPE_CHECKING:
    from distgan.api import Run, average, load_discriminator, load_generator, train
    from distgan.objectives.terms import Pass, Term

__all__ = ["Pass", "Run", "Term", "UserError", "average", "load_discriminator", "load_generator", "train"]

cap_timeouts()


def __getattr__(name: str) -> Any:
    """Late, so that `import distgan` needs no torch."""
    if name in ("nn", "evaluation"):
        return importlib.import_module(f"distgan.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'distgan' has no attribute '{name}'")
    return getattr(
        importlib.import_module("distgan.objectives.terms" if name in ("Pass", "Term") else "distgan.api"), name
    )
