"""Accelerators that leave alone the one that a user's script may have.

Accelerate keeps its precision and accumulation in singletons, which refuse a second precision in one process and let
a second Accelerator overwrite the first one's accumulation. Ours have their own, and share only `PartialState`: the
device and the process group.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accelerate import Accelerator

_singletons = threading.RLock()
# Cached casts would go stale inside a CUDA graph. Accelerate's `AutocastKwargs` takes 0.2 ms for each use.
_NO_CAST_CACHE = SimpleNamespace(to_kwargs=lambda: {"cache_enabled": False})


def new_accelerator(precision: str = "fp32", **options: Any) -> Accelerator:
    """The first one joins the other ranks."""
    from accelerate import Accelerator, InitProcessGroupKwargs, state
    from accelerate.utils import environment

    group = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=6))  # ranks wait out scoring
    with (
        _replaced(state.AcceleratorState, "_shared_state", {}),
        _replaced(state.GradientState, "_shared_state", {}),
        _replaced(environment, "clear_environment", nullcontext),  # it would empty os.environ under other threads
        _replaced(logging.getLogger("accelerate.utils.other"), "disabled", True),  # each would warn of an old kernel
    ):
        mixed = "no" if precision == "fp32" else precision
        accelerator = Accelerator(mixed_precision=mixed, dynamo_backend="no", kwargs_handlers=[group], **options)
    accelerator.native_amp = precision != "fp32"  # on a CPU, Accelerate would take fp16 for fp32 in silence
    return accelerator


@contextmanager
def autocast_of(accelerator: Accelerator) -> Iterator[None]:
    with ExitStack() as entered:
        with _replaced(type(accelerator.state), "_shared_state", vars(accelerator.state)):
            entered.enter_context(accelerator.autocast(_NO_CAST_CACHE))
        yield


def scripts_precision() -> str:
    """That of the user's own Accelerator; `no` if there is none."""
    from accelerate.state import AcceleratorState, is_initialized

    with _singletons:
        return AcceleratorState().mixed_precision if is_initialized() else "no"


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    with _singletons:
        usual = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, usual)
