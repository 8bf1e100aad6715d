"""Calling a metric's function, which may be the user's."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distgan.config.metrics import Metric
from distgan.config.plugin_code import running_code
from distgan.config.plugins import resolve
from distgan.core.errors import UserError, first_line

# What a result and a line of the training log hold beside the scores.
_TAKEN = """all arithmetic asked best_step classes closest count d_loss device earlier g_loss generated identity method
metrics notes protocol real_count reference scoring seconds seed size step teachers truncation user_metrics version"""


class Features(Tensor):
    """A tensor that NumPy's functions take as an array, and that has an array's methods where it lacks them."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("min", "max", "std", "var") and {"axis", "ddof"} & set(kwargs or ()):  # torch's mean another thing
            return torch.as_tensor(getattr(np, name)(*args, **kwargs)).as_subclass(cls)
        return super().__torch_function__(function, types, args, kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), (args, kwargs))
        return function(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        of_arrays = not name.startswith("_") and hasattr(np.ndarray, name)
        return getattr(self.numpy(force=True), name) if of_arrays else object.__getattribute__(self, name)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)


def function_of(metric: Metric) -> Callable[..., Any]:
    return resolve("metrics", metric.function, {}) if isinstance(metric.function, str) else metric.function


def describe_users(metrics: Mapping[str, Metric]) -> dict[str, dict[str, Any]]:
    """What a result records of the user's own metrics. One that cannot be called is refused here, before the work."""
    described = {}
    for name, metric in metrics.items():
        if not metric.is_users:
            continue
        if name in _TAKEN.split():
            raise UserError(f"A metric cannot be called '{name}', which results use already. Rename the function.")
        code = running_code(metric.function) if isinstance(metric.function, str) else None
        with _blaming(name):
            function = function_of(metric)
        try:
            inspect.signature(function).bind("generated", "real")
        except TypeError as error:
            raise UserError(
                f"The metric '{name}' must be a function f(generated, real) of features: {error}."
            ) from None
        except ValueError:  # one that is written in C may have no signature
            pass
        described[name] = {"code": code, "higher_is_better": bool(getattr(function, "higher_is_better", False))}
    return described


def scores_by(name: str, metric: Metric, generated: Any, real: Any) -> dict[str, float | None]:
    """A dict's first number is the score, and each of them is also kept as NAME_KEY. One that is not finite is None."""
    with _blaming(name):
        returned = function_of(metric)(generated, real)
    parts = returned if isinstance(returned, Mapping) and returned else {name: returned}
    scores = {name if key == name else f"{name}_{key}": _number(value, name) for key, value in parts.items()}
    return {name: next(iter(scores.values()))} | scores


def _number(value: Any, name: str) -> float | None:
    number = value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value
    if not isinstance(number, int | float):
        found = f"{tuple(value.shape)} values" if hasattr(value, "shape") else type(value).__name__
        raise UserError(f"The metric '{name}' returned {found}. Return a scalar, or a dict of named scalars.")
    return float(number) if math.isfinite(number) else None


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """As a UserError, a fault of the function also reaches the ranks that wait for it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames[2:] if not {"site-packages", "distgan"} & set(Path(frame.filename).parts)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise UserError(f"The metric '{name}' failed{place}: {type(error).__name__}: {first_line(error)}") from error
