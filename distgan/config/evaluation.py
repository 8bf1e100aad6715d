"""Scoring during training."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from distgan.config.base import Section

MAX_COUNT = 10_000_000


class EvalSettings(Section):
    every: NonNegativeInt = 0
    """Steps between scores; 0 is off. The last step is scored too."""
    count: int = Field(50_000, ge=2, le=MAX_COUNT)
    """Samples for each score."""
    metrics: tuple[str, ...] = Field(("fid",), min_length=1)
    """What to measure; your own as `file.py:function`. The first one decides which snapshot is the best."""
    protocol: str | None = None
    """The scoring protocol. By default `clean`; statistics that name no protocol need it set."""
    reference: str | None = None
    """Images or statistics to score against. By default the training data."""
    real_count: int | None = Field(None, ge=2, le=MAX_COUNT)
    """Score against a random subset of the reference. By default all of it."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Of the samples. Every score of a run uses the same noise, so that steps compare closely."""
    precision: Literal["fp32", "tf32", "fp16", "bf16"] = "fp32"
    """Of the extractor. The faster ones move FID a little."""
