"""Train and score conditional GANs with the projection discriminator."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from distgan.models.generator import Generator

__all__ = ["load_generator"]


def load_generator(path: str | PathLike[str]) -> Generator:
    """Load a run's newest snapshot, a snapshot folder or a Hub name, in eval mode.

    `generator(z, labels)` gives NCHW images in [-1, 1]; z has `generator.z_dim` columns.
    """
    from distgan.snapshots.snapshot import load_snapshot  # late, so that `import distgan` needs no torch

    return load_snapshot(path, freeze=False).generator
