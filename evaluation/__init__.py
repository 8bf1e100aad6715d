"""Scores for generated images. Importing this package costs nothing: torch comes with the first call."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from distgan.evaluation.inputs.sampler import Sampler

if TYPE_CHECKING:
    from os import PathLike

    import torch

__all__ = ["Sampler", "save_statistics", "score"]


def score(generated: Any, real: Any, *, device: str | torch.device | None = None, **options: Any) -> dict[str, Any]:
    """What `distgan eval --json` writes. The keywords are the command's options, such as `metrics="fid,kid"`.

    Either side is anything that the command takes, a tensor or an array of images (NCHW or NHWC; floats need
    `intensity_range=(low, high)`), a pair of images and labels, or a `Sampler`. This process works alone.
    """
    from distgan.evaluation.devices import choose_runtime
    from distgan.evaluation.options import Options
    from distgan.evaluation.scorer import Scorer

    return Scorer(real, Options(**options), choose_runtime(device, join_ranks=False))(generated)


def save_statistics(
    source: Any, out: str | PathLike[str], *, device: str | torch.device | None = None, **options: Any
) -> None:
    """What `distgan-eval stats` does, for anything that `score` takes."""
    from distgan.evaluation.devices import choose_runtime
    from distgan.evaluation.options import Options
    from distgan.evaluation.statistics.storing import store_statistics

    store_statistics(source, Path(out), Options(**options), choose_runtime(device, join_ranks=False))
