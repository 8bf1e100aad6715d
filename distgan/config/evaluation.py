"""Scoring during training."""

from pydantic import NonNegativeInt, PositiveInt

from distgan.config.base import Section


class EvalSettings(Section):
    every: NonNegativeInt = 0
    """Steps between scores; 0 is off. The last step is scored too."""
    count: PositiveInt = 50_000
    """Samples for each score."""
    metrics: tuple[str, ...] = ("fid",)
    """What to measure. The first one decides which snapshot is the best."""
    protocol: str = "clean"
    """The scoring protocol."""
    reference: str | None = None
    """Images or statistics to score against. By default the training data."""
