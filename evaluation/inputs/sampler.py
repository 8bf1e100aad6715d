"""How to call a generator that is not distgan's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sampler:
    """Any generator, for `score`. It returns NCHW or NHWC images, as uint8 or as floats with an `intensity_range`.

    The call is `function(z)`, or `function(count)` if there is no `z_dim`. With `classes` (their names or their
    number) int64 labels are a second argument.
    """

    function: Callable[..., Any]
    z_dim: int | Sequence[int] | None = None
    classes: int | Sequence[str] | None = None
    intensity_range: tuple[float, float] | None = None
