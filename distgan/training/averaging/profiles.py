"""Power-function averages (Karras et al., 2024). One weights step t by tᵍ, so its window grows with the run.

It is named by its width: the standard deviation of those weights over time, as a share of the steps so far.
"""

import math
from collections.abc import Sequence

import numpy as np

from distgan.config.settings import Settings
from distgan.objectives.schedules import average_decay

DEFAULT_WIDTHS = (0.05, 0.1)
RIDGE = 1e-3  # nearly equal profiles would get huge opposite shares, which magnify their rounding to float16

Profile = tuple[int, float]
"""The step at which it ends, and its width."""


def kept_averages(settings: Settings) -> dict[str, float | None]:
    """The width of each, by its name in a checkpoint; None for the exponential one. Snapshots take the first."""
    train = settings.train
    exponential = train.ema_decay is not None or train.ema_half_life is not None
    widths = train.ema_widths or (() if exponential else DEFAULT_WIDTHS)
    return {**({"average": None} if exponential else {}), **{name_of(width): width for width in widths}}


def name_of(width: float) -> str:
    return f"average@{width}"


def newest_shares(settings: Settings, step: int) -> list[float]:
    """The share in each average of the weights that follow `step` finished steps."""
    return [
        1 - (average_decay(settings, step) if width is None else (step / (step + 1)) ** (exponent(width) + 1))
        for width in kept_averages(settings).values()
    ]


def exponent(width: float) -> float:
    """The g for which width² = (g + 1) / ((g + 2)²(g + 3)). With u = g + 2 that is a cubic, and this its top root."""
    slope = 1 / width**2 + 1 / 3
    offset = 4 / (3 * width**2) + 2 / 27
    radius = 2 * math.sqrt(slope / 3)
    return radius * math.cos(math.acos(-3 * offset / (slope * radius)) / 3) - 1 / 3 - 2


def mixture(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """The shares of the stored profiles whose sum comes closest to the wanted one, and its relative error."""
    if wanted in stored:
        return [float(each == wanted) for each in stored], 0.0
    ends, powers = np.array([(step / wanted[0], exponent(width)) for step, width in (*stored, wanted)]).T
    later = np.maximum(ends[:, None], ends)
    overlap = np.minimum(ends[:, None], ends) / later
    of_later = np.where(ends[:, None] > ends, powers[:, None], powers)
    products = np.outer(powers + 1, powers + 1) * overlap**of_later / ((powers[:, None] + powers + 1) * later)
    among, against = products[:-1, :-1], products[:-1, -1]
    shares = np.linalg.solve(among + RIDGE * np.diag(among.diagonal()), against)
    residual = np.append(shares / shares.sum(), -1)
    return residual[:-1].tolist(), math.sqrt(max(0, residual @ products @ residual / products[-1, -1]))
