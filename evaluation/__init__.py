"""Scores for generated images. Importing this package costs nothing: torch comes with the first call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

__all__ = ["Sampler", "save_statistics", "score"]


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


def score(generated: Any, real: Any, *, device: str | torch.device | None = None, **options: Any) -> dict[str, Any]:
    """What `distgan eval --json` writes. The keywords are the command's options, such as `metrics="fid,kid"`.

    Either side is anything that the command takes, a tensor or an array of images (NCHW or NHWC; floats need
    `intensity_range=(low, high)`), a pair of images and labels, or a `Sampler`. This process works alone.
    """
    from distgan.evaluation.scorer import Options, Scorer, runtime_on

    return Scorer(real, Options(**options), runtime_on(device))(generated)


def save_statistics(source: Any, out: str | Path, *, device: str | torch.device | None = None, **options: Any) -> None:
    """What `distgan-eval stats` does, for anything that `score` takes."""
    from distgan.evaluation.scorer import Options, runtime_on, store_statistics

    store_statistics(source, Path(out), Options(**options), runtime_on(device))
