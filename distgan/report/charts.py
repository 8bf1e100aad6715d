"""Line charts as coordinates for an SVG. Their size does not grow with the log."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 52, 424, 10, 204
BUCKETS = RIGHT - LEFT
MOST_DOTS = 60

Scale = Literal["linear", "from zero", "log if wide"]


class Series(NamedTuple):
    label: str
    colour: int
    x: np.ndarray
    y: np.ndarray
    dashed: bool = False
    restarts: np.ndarray = np.empty(0)


class Axis(NamedTuple):
    place: Callable[[Any], np.ndarray]
    ticks: list[tuple[float, str]]


def chart(title: str, x_title: str, series: Sequence[Series], scale: Scale = "linear") -> dict[str, Any] | None:
    """All that the template needs to draw one. None if there is nothing to show."""
    series = [line for line in series if len(line.x) and np.isfinite(line.x).all()]
    if not series:
        return None
    x_axis = _axis(0, max(max(line.x[-1], *line.restarts, 0) for line in series), LEFT, RIGHT)
    summaries = [_summary(line, x_axis) for line in series]
    low, high = min(line.y.min() for line in series), max(line.y.max() for line in series)
    log = scale == "log if wide" and low > 0 and high / low > 10
    if not log:
        # One spike must not flatten the rest: the bands may leave the plot, the means never do.
        least, most = min(mean.min() for _, mean, _, _ in summaries), max(mean.max() for _, mean, _, _ in summaries)
        reach = most - least or math.inf
        low, high = max(low, least - reach), min(high, most + reach)
    y_axis = _axis(min(low, 0) if scale == "from zero" else low, high, BOTTOM, TOP, log)

    lines = []
    for line, (x, mean, lowest, highest) in zip(series, summaries, strict=True):
        across, down = x_axis.place(x), y_axis.place(mean)
        outline = np.r_[across, across[::-1]], y_axis.place(np.r_[lowest, highest[::-1]]).clip(TOP, BOTTOM)
        drawn = {
            "points": _points(across, down),
            "band": _points(*outline) if len(x) < len(line.x) else None,
            "dots": list(zip(across.round(1), down.round(1), strict=True)) if len(line.x) <= MOST_DOTS else [],
            "restarts": np.unique(x_axis.place(line.restarts).round()).tolist(),
            "readings": " ".join(f"{a:.7g},{b:.4g}" for a, b in zip(x, mean, strict=True)),
        }
        lines.append(line._asdict() | drawn)
    return {"title": title, "log": log, "x_title": x_title, "x": x_axis.ticks, "y": y_axis.ticks, "lines": lines}


def _summary(line: Series, x_axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each pixel column: x, and the mean, least and greatest y."""
    if len(line.x) <= BUCKETS:
        return line.x, line.y, line.y, line.y
    starts = np.flatnonzero(np.diff(x_axis.place(line.x).astype(int), prepend=-1))
    counts = np.diff(starts, append=len(line.x))
    mean = np.add.reduceat(line.y, starts) / counts
    return line.x[starts + counts // 2], mean, np.minimum.reduceat(line.y, starts), np.maximum.reduceat(line.y, starts)


def _axis(low: float, high: float, start: int, end: int, log: bool = False) -> Axis:
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = (low - margin if low else 0), high + margin
    if log:
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if high / low < 500 else (1,)
        values = [factor * 10.0**power for power in decades[:: len(decades) // 7 + 1] for factor in factors]
    else:
        rough = (high - low) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
        values = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        if start > end:
            low, high = values[0], values[-1]
    scale: Callable[[Any], Any] = np.log if log else np.asarray

    def place(value: Any) -> np.ndarray:
        return start + (end - start) * (scale(value) - scale(low)) / (scale(high) - scale(low))

    return Axis(place, [(round(float(place(value)), 1), short(value)) for value in values if low <= value <= high])


def short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.5g}{letter}"
    return f"{value:.5g}"


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
