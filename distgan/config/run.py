"""The run folder, and what is written into it when."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from distgan.config.base import Section


class RunSettings(Section):
    dir: str | None = None
    """The run folder."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the data and all noise."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Of the convolutions. `auto` is the fastest that is safe on the device."""
    execution: Literal["auto", "eager", "compiled", "graph"] = "auto"
    """`auto` compiles a run that is long enough to gain, and on CUDA replays the step as a graph."""
    deterministic: bool = False
    """Use only repeatable GPU kernels. The CPU is always repeatable."""
    hang_minutes: NonNegativeFloat = 5
    """A step that takes this much longer than usual ends the job. 0 never does, so that a debugger can pause it."""


class CheckpointSettings(Section):
    every: NonNegativeInt = 2000
    """Steps between checkpoints; 0 leaves it to `minutes`."""
    minutes: NonNegativeFloat = 20
    """Longest time between checkpoints; 0 leaves it to `every`."""
    keep: PositiveInt = 3
    """Newest checkpoints to keep."""
    milestones: NonNegativeInt = 5
    """Older checkpoints to keep, spread evenly over the run. The best-scored one is kept besides."""


class SnapshotSettings(Section):
    every: NonNegativeInt = 2000
    """Steps between snapshots and their sample grids. Each score and the last step get one too."""
    keep: PositiveInt = 3
    """Newest snapshots to keep."""
    milestones: NonNegativeInt = 20
    """Older snapshots to keep, spread evenly over the run. The best-scored one is kept besides."""
    standing_batches: PositiveInt = 16
    """BN groups that the standing statistics are averaged over."""
    trainable: bool = False
    """Also store D and the raw generator, so that the snapshot alone serves for fine-tuning."""
    real_conditions: bool = False
    """Store up to 4,096 real rows of labels or vectors to sample with, not just averages over groups of images."""


class LogSettings(Section):
    every: PositiveInt = 50
    """Steps between lines of `metrics.jsonl`."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ("tensorboard",)
    """Where else the metrics go."""
